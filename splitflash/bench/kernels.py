"""Each op of a model and its whole step, beside the floors that this machine sets."""

import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, NamedTuple

import torch
from rich.console import Console
from rich.progress import track

from splitflash.assembly.deployment import resolve_dtype
from splitflash.assembly.models import Models
from splitflash.bench.report import Report, Run
from splitflash.config.schema import Config
from splitflash.engine.cache.memory import allocate
from splitflash.engine.cache.spec import pages_for
from splitflash.errors import SetupError
from splitflash.kernels.base import AttentionMetadata, CacheView, Matrix
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.select import select_kernels
from splitflash.models.cache_groups import target_groups
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.models.spec import ModelSpec
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PROBE_BYTES, _PROBE_OPERATIONS = 1 << 30, 1 << 31  # more than any cache holds
_LARGEST_BLOCK = 64  # more rows are a prompt, which needs logits for its last alone
_PRODUCTS = {"qkv": "qkv", "out": "out", "gate_up": "mlp.gate_up", "down": "mlp.down"}
_COLUMNS = {
    "Op": "{name}",
    "Rows": "{rows}",
    "Time, ms": "{ms:.3f}",
    "Floor, ms": "{floor_ms:.3f}",
    "Set by": "{bound}",
    "Share of its speed": "{share:.0%}",
}


class _Op(NamedTuple):
    """In every layer."""

    name: str
    run: Callable[[], object]
    bytes: int  # that must be read from memory
    operations: int


def bench_kernels(
    config: Config, row_counts: list[int], context: int, repeats: int, report: Report
) -> None:
    threads = config.decode.threads or min(len(os.sched_getaffinity(0)), 16)
    models = Models(describe_model(Checkpoint.find(config.model, config.revision)), {})
    dtype = getattr(torch, resolve_dtype(config, models))
    kernels = select_kernels(config.kernels.backend, "cpu", dtype, threads)
    if config.device == "cuda" or not isinstance(kernels, CpuKernels):
        raise SetupError("bench kernels measures the native CPU kernels. Use --device cpu.")
    if models.target.architecture.mixture:
        raise SetupError("bench kernels measures dense models. Use bench serve for this one.")
    bench = _Bench(models.target, kernels, dtype, context + max(row_counts), config)
    memory = allocate((_PROBE_BYTES,), torch.uint8, "cpu").fill_(1)
    probes = (
        partial(kernels.read_through, memory),
        partial(kernels.multiply_through, _PROBE_OPERATIONS, dtype),
    )

    runs = []
    for rows in track(row_counts, "Rows", console=Console(stderr=True), auto_refresh=False):
        ops = list(bench.ops(rows, context))
        # In turns with the probes, which also push the weights out of the caches.
        # The step is timed when it follows another, as it does in a server.
        work: list[Callable[[], object]] = [*probes, *(op.run for op in ops), ops[-1].run]
        turns = [[_seconds(run) for run in work] for _ in range(repeats)]
        read_s, multiply_s, *times = map(min, zip(*turns, strict=True))
        del times[-2]
        rates = _PROBE_BYTES / read_s, _PROBE_OPERATIONS / multiply_s
        runs += [_figures(op, rows, took, *rates) for op, took in zip(ops, times, strict=True)]
    rate, peak = (max(run[key] for run in runs) for key in ("gb_per_s", "peak_gflop_per_s"))
    Console().print(
        f"{kernels.level} kernels on {threads} threads, which read up to {rate:.1f} GB/s and "
        f"reach {peak:.0f} GFLOP/s"
    )
    method = {"model": config.model, "level": kernels.level, "threads": threads, "context": context}
    report.show(runs, _COLUMNS, method, partial(_draw, runs))


class _Bench:
    def __init__(
        self, spec: ModelSpec, kernels: CpuKernels, dtype: torch.dtype, length: int, config: Config
    ) -> None:
        self.arch, self.kernels, self.dtype = spec.architecture, kernels, dtype
        self.groups = target_groups(self.arch)
        weights = Weights(spec.checkpoint, kernels, dtype, "cpu")
        self.model = Transformer(spec, weights, length, self.groups)
        self.page_size = size = config.role("decode").kv_cache.page_size
        page = (self.arch.num_kv_heads, len(self.arch.layers), 2, size, self.arch.head_dim)
        self.cache = allocate((pages_for(length, size), *page), dtype, "cpu").normal_()
        self.table = torch.randperm(len(self.cache))[None]

    def ops(self, rows: int, context: int) -> Iterator[_Op]:
        model, layers, ops, arch = self.model, self.model.layers, self.kernels, self.arch
        batch, head_rows = self._batch(rows, context), rows if rows <= _LARGEST_BLOCK else 1
        parts = [
            self._products(name, [*map(attrgetter(path), layers)], rows)
            for name, path in _PRODUCTS.items()
        ]
        parts.append(self._products("head", [model.head.matrix], head_rows))

        qkv, q = (
            self._random(rows, layers[0].qkv.outputs),
            self._random(rows, arch.num_heads, arch.head_dim),
        )
        row_bytes = self.cache[0].nbytes // self.page_size
        pairs = rows * context + rows * (rows + 1) // 2  # of a query and a key that it sees

        def store() -> None:
            for layer in layers:
                ops.rope_store(qkv, layer.rotary, self.cache, layer.index, batch)

        def attend() -> None:
            for layer in layers:
                ops.attention(q, self.cache, layer.index, batch, True, None)

        def step() -> None:
            caches = {group.name: CacheView(self.cache, batch) for group in self.groups}
            model.logits(model(batch.positions % arch.vocab_size, caches)[0][:head_rows])

        mixing = 4 * pairs * arch.num_heads * arch.head_dim * len(layers)
        parts.append(_Op("rope_store", store, rows * row_bytes, 0))
        parts.append(_Op("attention", attend, (context + rows) * row_bytes, mixing))
        yield from parts
        yield _Op("step", step, sum(op.bytes for op in parts), sum(op.operations for op in parts))

    def _products(self, name: str, matrices: list[Matrix], rows: int) -> _Op:
        x, first = self._random(rows, matrices[0].inputs), matrices[0]
        weights = len(matrices) * first.inputs * first.outputs * (1 + first.gated)
        multiply = self.kernels.logits if name == "head" else self.kernels.linear

        def run() -> None:
            for matrix in matrices:
                multiply(x, matrix)

        return _Op(name, run, sum(matrix.data.nbytes for matrix in matrices), 2 * rows * weights)

    def _batch(self, rows: int, context: int) -> AttentionMetadata:
        positions, zero = torch.arange(context, context + rows), torch.tensor([0])
        size, starts = self.page_size, torch.tensor([0, rows])
        places = self.table[0, positions // size] * size + positions % size
        return AttentionMetadata(
            starts, starts[1:] + context, zero, zero, self.table, positions, places, rows
        )

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape).to(self.dtype)


def _seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def _figures(op: _Op, rows: int, seconds: float, rate: float, peak: float) -> Run:
    floors = {"memory": op.bytes / rate, "arithmetic": op.operations / peak}
    bound = max(floors, key=floors.__getitem__)
    return {
        "name": op.name,
        "rows": rows,
        "ms": seconds * 1e3,
        "floor_ms": floors[bound] * 1e3,
        "bound": bound,
        "share": floors[bound] / seconds,
        "bytes": op.bytes,
        "operations": op.operations,
        "gb_per_s": rate / 1e9,
        "peak_gflop_per_s": peak / 1e9,
    }


def _draw(runs: list[Run], figure: "Figure") -> None:
    times, shares = figure.subplots(1, 2)
    for name in dict.fromkeys(run["name"] for run in runs):
        line = [run for run in runs if run["name"] == name]
        rows = [run["rows"] for run in line]
        shares.plot(rows, [100 * run["share"] for run in line], ".-", label=name)
    times.plot(rows, [run["ms"] for run in line], "o-", label="step")
    times.plot(rows, [run["floor_ms"] for run in line], "k--", label="floor")
    times.set(title="A step, ms", xlabel="Rows", xscale="log", yscale="log")
    shares.set(title="Share of the floor's speed, %", xlabel="Rows", xscale="log", ylim=(0, None))
    times.legend()
    shares.legend(loc="center left", bbox_to_anchor=(1, 0.5))
