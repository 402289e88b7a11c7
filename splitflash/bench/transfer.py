"""Measures how fast a prompt's pages cross between two Ray actors, for `bench transfer`.

The actors hold caches but no model. Each NIXL read is timed beside a copy of the same size
within the reader's memory.
"""

import math
import random
import statistics
import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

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
from splitflash.engine.cache.memory import allocate, cache_dtype, cache_shapes
from splitflash.engine.cache.spec import pages_for
from splitflash.errors import SetupError
from splitflash.kernels.driver import explain_missing_gpu
from splitflash.messages import PROTOCOL_VERSION, PeerMetadata
from splitflash.transfer.nixl_agent import open_transport
from splitflash.transfer.tcp import TcpMeter
from splitflash.transfer.transport import PageRead, RankCaches, TransferError
from splitflash.transfer.ucx import ucx_advice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_NUM_REPEATS = 9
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


class CacheShape(NamedTuple):
    """Describes the cache that both actors allocate for one measurement."""

    page_size: int
    num_pages: int  # in each cache group, without the scratch page
    page_bytes: dict[str, int]  # by cache group


class _CacheActor:
    """Holds one end of the transfer. Every page is filled with its own id, to check the reads."""

    def __init__(self, device: str) -> None:
        self._device = device

    def open(self, shape: CacheShape) -> PeerMetadata:
        """Allocate a new cache, and return what the other end needs to read it."""
        if self._device == "cuda" and not torch.cuda.is_available():
            raise SetupError(f"torch sees no GPU in a Ray actor. {explain_missing_gpu()}")
        self._shape = shape
        self._caches = {}
        for group, page_bytes in shape.page_bytes.items():
            # Page 0 is the scratch page, as in a worker's cache.
            size = (1 + shape.num_pages, page_bytes // torch.int32.itemsize)
            cache = allocate(size, torch.int32, self._device)
            cache.copy_(torch.arange(len(cache), device=self._device)[:, None])
            self._caches[group] = cache
        if self._device == "cuda":
            torch.cuda.synchronize()  # UCX reads on streams of its own
        name = uuid.uuid4().hex
        self._transport = open_transport(name, RankCaches(self._caches))
        for group, cache in self._caches.items():
            self._transport.stage_pages(group, list(range(len(cache))))
        return PeerMetadata(
            name=name,
            incarnation=name,
            protocol_version=PROTOCOL_VERSION,
            groups={},
            agents=self._transport.agents,
        )

    def measure(self, source: PeerMetadata, prompt_lens: list[int]) -> list[Run]:
        """Time reads from `source`, and return a run for each prompt length."""
        try:
            return [self._measure_prompt(source, prompt_len) for prompt_len in prompt_lens]
        except TransferError as error:
            raise SetupError(f"a read failed ({error}). {ucx_advice()}") from None

    def _measure_prompt(self, source: PeerMetadata, prompt_len: int) -> Run:
        # The pages are scattered at both ends, as in a cache that has served for a while.
        rng = random.Random(prompt_len)
        page_ids = range(1, 1 + self._shape.num_pages)
        num_pages = pages_for(prompt_len, self._shape.page_size)
        page_reads = [
            PageRead(
                group=group,
                remote_page_ids=rng.sample(page_ids, num_pages),
                local_page_ids=rng.sample(page_ids, num_pages),
            )
            for group in self._caches
        ]
        num_bytes = num_pages * sum(self._shape.page_bytes.values())
        copy_source = torch.ones(num_bytes, dtype=torch.uint8, device=self._device)
        copy_target = torch.ones(num_bytes, dtype=torch.uint8, device=self._device)

        read_times_s = []
        copy_times_s = []
        tcp_meter = TcpMeter()
        for _ in range(_NUM_REPEATS):
            started_at = time.perf_counter()
            self._read(source, page_reads)
            read_times_s.append(time.perf_counter() - started_at)

            started_at = time.perf_counter()
            _copy(copy_source, copy_target)
            copy_times_s.append(time.perf_counter() - started_at)

        for page_read in page_reads:
            received = self._caches[page_read.group][page_read.local_page_ids].cpu()
            if not (received == torch.tensor(page_read.remote_page_ids)[:, None]).all():
                raise TransferError("the wrong bytes arrived")

        read_s = statistics.median(read_times_s)
        copy_s = statistics.median(copy_times_s)
        return {
            "tokens": prompt_len,
            "page_size": self._shape.page_size,
            "mib": num_bytes / 2**20,
            "latency_ms": read_s * 1e3,
            "gib_per_s": num_bytes / 2**30 / read_s,
            "copy_gib_per_s": num_bytes / 2**30 / copy_s,
            "ratio": copy_s / read_s,
            "over_tcp": tcp_meter.has_received(_NUM_REPEATS * num_bytes),
            "staged": self._transport.needs_staging,
        }

    def _read(self, source: PeerMetadata, page_reads: list[PageRead]) -> None:
        read = self._transport.read(source, page_reads)
        deadline = time.monotonic() + _READ_TIMEOUT_S
        while not read.done():
            if time.monotonic() > deadline:
                raise TransferError("it timed out")


def _copy(source: torch.Tensor, target: torch.Tensor) -> None:
    if source.is_cuda:
        target.copy_(source)
        torch.cuda.synchronize()
    else:
        target.numpy()[...] = source.numpy()  # numpy copies on one core, where torch would use all


def bench_transfer(
    config: Config, prompt_lens: list[int], page_sizes: list[int], report: Report
) -> None:
    """Measure every prompt length at every page size, with the configured model's page shapes."""
    device = "cuda" if config.device == "cuda" else "cpu"
    num_cache_tokens = 2 * max(*prompt_lens, 512)
    shapes = _cache_shapes(config, page_sizes, num_cache_tokens)

    runs = []
    with ray_instance(config.cluster.ray_address):
        measurements = measure_transfers(shapes, prompt_lens, device)
        for runs_of_one_size in track(
            measurements, "Page sizes", total=len(shapes), console=Console(stderr=True)
        ):
            runs += runs_of_one_size
    runs.sort(key=lambda run: run["tokens"])
    report.show(runs, _COLUMNS, {"model": config.model}, partial(_draw, runs))


def measure_rate(device: str) -> Run:
    """Return the run for one prompt of 45 MiB. This process must be connected to Ray."""
    # These are the pages of SmolLM2-135M in bfloat16.
    shape = CacheShape(page_size=16, num_pages=256, page_bytes={"target": 360 * 1024})
    (runs,) = measure_transfers([shape], prompt_lens=[2048], device=device)
    return runs[0]


def measure_transfers(
    shapes: list[CacheShape], prompt_lens: list[int], device: str
) -> Iterator[list[Run]]:
    """Yield the runs for each cache shape. This process must be connected to Ray.

    If the cluster has several hosts, the two ends are on different ones.
    """
    num_gpus = _gpus_per_actor() if device == "cuda" else 0
    as_actor = ray.remote(num_cpus=0.1, num_gpus=num_gpus, scheduling_strategy="SPREAD")
    actor_class: Any = as_actor(_CacheActor)
    source = actor_class.remote(device)
    reader = actor_class.remote(device)
    for shape in shapes:
        source_metadata, _ = gather([source.open.remote(shape), reader.open.remote(shape)])
        (runs,) = gather([reader.measure.remote(source_metadata, prompt_lens)])
        yield runs


def _gpus_per_actor() -> float:
    """Give each end a GPU of its own if two are free. Otherwise they share one, as workers do."""
    num_free = ray.available_resources().get("GPU", 0)
    if num_free < 1:
        raise SetupError("Ray has no free GPU. Stop the jobs that hold them, or use --device cpu.")
    return 1 if num_free >= 2 else 0.5


def _cache_shapes(config: Config, page_sizes: list[int], num_tokens: int) -> list[CacheShape]:
    """Return the shape of a prefill worker's cache at each page size."""
    settings = {
        "prefill.replicas": 1,
        "prefill.tensor_parallel": 1,  # whole pages are read, however many ranks would share them
        "speculative.page_size": None,  # the drafter's pages then have the size under test too
        "kv_cache.max_tokens": num_tokens,
    }
    configs = [override(config, settings | {"kv_cache.page_size": size}) for size in page_sizes]
    models = find_models(configs[0])
    shapes = []
    for sized_config in configs:
        spec = resolve(sized_config, models).engines["prefill"]
        page_size = spec.cache.pools[0].page_size
        page_bytes = {}
        for group, (_, *page_shape) in cache_shapes(spec).items():
            page_bytes[group] = math.prod(page_shape) * cache_dtype(spec, group).itemsize
        shapes.append(CacheShape(page_size, pages_for(num_tokens, page_size), page_bytes))
    return shapes


def _draw(runs: list[Run], figure: "Figure") -> None:
    """Draw the rate and the latency against the prompt's length, with a line for each page size."""
    rate_axes, latency_axes = figure.subplots(1, 2)
    page_sizes = sorted({run["page_size"] for run in runs})
    for page_size in page_sizes:
        line = [run for run in runs if run["page_size"] == page_size]
        prompt_lens = [run["tokens"] for run in line]
        label = f"pages of {page_size}"
        rate_axes.plot(prompt_lens, [run["gib_per_s"] for run in line], "o-", label=label)
        latency_axes.plot(prompt_lens, [run["latency_ms"] for run in line], "o-", label=label)
        if page_size == page_sizes[-1]:
            rate_axes.plot(prompt_lens, [run["copy_gib_per_s"] for run in line], "k--")
    rate_axes.set(title="GiB/s (dashed: a memory copy)", xlabel="Prompt tokens", ylim=(0, None))
    latency_axes.set(title="Latency, ms", xlabel="Prompt tokens", ylim=(0, None))
    latency_axes.legend()
