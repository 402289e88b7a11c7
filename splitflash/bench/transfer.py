"""How fast do a prompt's pages cross? NIXL between two actors, beside one core's memory copy."""

import math
import random
import statistics
import time
import uuid
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import ray
import torch
from rich.console import Console
from rich.progress import track

from splitflash.assembly.deployment import resolve
from splitflash.assembly.models import find_models
from splitflash.bench.report import Report, Run
from splitflash.cluster.ray_calls import gather
from splitflash.cluster.ray_instance import ray_instance
from splitflash.config.load import override
from splitflash.config.schema import Config
from splitflash.engine.cache.memory import allocate, cache_shapes
from splitflash.engine.cache.spec import pages_for
from splitflash.engine.spec import EngineSpec
from splitflash.errors import SetupError
from splitflash.messages import PROTOCOL_VERSION, PeerMetadata
from splitflash.transfer import transport
from splitflash.transfer.nixl_agent import NixlTransport, ucx_advice
from splitflash.transfer.transport import PageRead, TransferError

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_REPEATS = 9
_READ_TIMEOUT_S = 30
_COLUMNS = {
    "Tokens": "{tokens}",
    "Page size": "{page_size}",
    "MiB": "{mib:.1f}",
    "Latency, ms": "{latency_ms:.2f}",
    "GiB/s": "{gib_per_s:.2f}",
    "Copy, GiB/s": "{copy_gib_per_s:.2f}",
    "Ratio": "{ratio:.0%}",
}


RankCaches = tuple[int, dict[str, tuple[int, int]]]
"""A page size, and by group the number of pages and of 32-bit words in each."""


class _Pool:
    """One end: caches with no model. Each page holds its own number."""

    def open(self, pools: RankCaches) -> PeerMetadata:
        self._page_size, shapes = pools
        self._caches = {group: allocate(shapes[group], torch.int32, "cpu") for group in shapes}
        for cache in self._caches.values():
            cache.copy_(torch.arange(len(cache))[:, None])
        name = uuid.uuid4().hex
        self._transport = NixlTransport(name, transport.RankCaches(self._caches))
        return PeerMetadata(name, name, PROTOCOL_VERSION, {}, self._transport.agents)

    def measure(self, source: PeerMetadata, lengths: list[int]) -> list[Run]:
        try:
            return [self._measure(source, tokens) for tokens in lengths]
        except TransferError as error:
            raise SetupError(f"a read failed ({error}). {ucx_advice()}") from None

    def _measure(self, source: PeerMetadata, tokens: int) -> Run:
        """Pages are scattered at both ends, as in a pool that has served for a while."""
        rng, copies = random.Random(tokens), []
        for group, cache in self._caches.items():
            count = pages_for(tokens, self._page_size)
            theirs, ours = (rng.sample(range(1, len(cache)), count) for _ in range(2))
            copies.append(PageRead(group, theirs, ours))
        size = sum(len(copy.local_page_ids) * self._caches[copy.group][0].nbytes for copy in copies)
        a, b = (torch.ones(size, dtype=torch.uint8).numpy() for _ in range(2))

        def read() -> None:
            pending = self._transport.read(source, copies)
            deadline = time.monotonic() + _READ_TIMEOUT_S
            while not pending.done():
                if time.monotonic() > deadline:
                    raise TransferError("it timed out")

        turns = [
            (_seconds(read), _seconds(partial(a.__setitem__, ..., b))) for _ in range(_REPEATS)
        ]
        for group, theirs, ours in copies:
            if not (self._caches[group][ours] == torch.tensor(theirs)[:, None]).all():
                raise TransferError("the wrong bytes arrived")
        read_s, copy_s = (statistics.median(times) for times in zip(*turns, strict=True))
        return {
            "tokens": tokens,
            "page_size": self._page_size,
            "mib": size / 2**20,
            "latency_ms": read_s * 1e3,
            "gib_per_s": size / 2**30 / read_s,
            "copy_gib_per_s": size / 2**30 / copy_s,
            "ratio": copy_s / read_s,
        }


def bench_transfer(
    config: Config, lengths: list[int], page_sizes: list[int], report: Report
) -> None:
    if config.device == "cuda":
        raise SetupError("bench transfer measures host memory. Use --device cpu.")
    # Both groups have the page size under test, and pools have room for the longest prompt twice.
    fixed = {
        "prefill.replicas": 1,
        "prefill.tensor_parallel": 1,  # whole pages, however many ranks would share them
        "speculative.page_size": None,
        "kv_cache.max_tokens": 2 * max(*lengths, 512),
    }
    cases = [override(config, fixed | {"kv_cache.page_size": size}) for size in page_sizes]
    models = find_models(cases[0])
    pools = [_pools(resolve(case, models).engines["prefill"]) for case in cases]
    with ray_instance(config.cluster.ray_address):
        by_size = track(
            measure_transfers(pools, lengths),
            "Page sizes",
            len(pools),
            console=Console(stderr=True),
        )
        runs = sorted((run for runs in by_size for run in runs), key=lambda run: run["tokens"])
    report.show(runs, _COLUMNS, {"model": config.model}, partial(_draw, runs))


def measure_transfers(cases: list[RankCaches], lengths: list[int]) -> Iterator[list[Run]]:
    """Needs a Ray instance. The two ends are on different hosts, if it has several."""
    pool: Any = ray.remote(num_cpus=0.1, scheduling_strategy="SPREAD")(_Pool)
    source, reader = pool.remote(), pool.remote()
    for pools in cases:
        peer_metadata, _ = gather([source.open.remote(pools), reader.open.remote(pools)])
        yield gather([reader.measure.remote(peer_metadata, lengths)])[0]


def _pools(spec: EngineSpec) -> RankCaches:
    pool, itemsize = spec.cache.pools[0], spec.torch_dtype.itemsize
    pages = pool.num_pages + 1
    words = {
        group: math.prod(shape[1:]) * itemsize // 4 for group, shape in cache_shapes(spec).items()
    }
    return pool.page_size, {group: (pages, count) for group, count in words.items()}


def _seconds(action: Callable[[], None]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def _draw(runs: list[Run], figure: "Figure") -> None:
    panels = {"gib_per_s": "GiB/s (dashed: a memory copy)", "latency_ms": "Latency, ms"}
    for axes, (key, title) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for size in sorted({run["page_size"] for run in runs}):
            line = [run for run in runs if run["page_size"] == size]
            tokens = [run["tokens"] for run in line]
            axes.plot(tokens, [run[key] for run in line], "o-", label=f"pages of {size}")
        if key == "gib_per_s":
            axes.plot(tokens, [run["copy_gib_per_s"] for run in line], "k--")
        axes.set(title=title, xlabel="Prompt tokens", ylim=(0, None))
    axes.legend()
