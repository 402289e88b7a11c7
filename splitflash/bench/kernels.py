"""Implements `bench kernels`, which times each op of a model, and its whole step, on the CPU.

Each time is shown beside its floor: the least that this machine could take, given its measured
memory bandwidth and its peak rate of arithmetic.
"""

import os
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from rich.console import Console
from rich.progress import track

from splitflash.assembly.deployment import resolve_dtype, resolve_quantization
from splitflash.assembly.models import Models
from splitflash.bench.report import Report, Run
from splitflash.bench.workload import Op, Workload
from splitflash.config.schema import Config
from splitflash.engine.cache.memory import allocate
from splitflash.errors import SetupError
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.select import select_kernels
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PROBE_BYTES = 1 << 30  # more than any CPU's caches hold
_PROBE_OPERATIONS = 1 << 31
_MAX_DEFAULT_THREADS = 16
_COLUMNS = {
    "Op": "{name}",
    "Rows": "{rows}",
    "Time, ms": "{ms:.3f}",
    "Floor, ms": "{floor_ms:.3f}",
    "Set by": "{bound}",
    "Share of its speed": "{share:.0%}",
}


def bench_kernels(
    config: Config, row_counts: list[int], context: int, repeats: int, report: Report
) -> None:
    """Time one sequence's step for each number of new tokens, after `context` cached tokens."""
    num_threads = config.decode.threads or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_THREADS)
    spec = describe_model(Checkpoint.find(config.model, config.revision))
    models = Models(spec, drafters={})
    dtype = getattr(torch, resolve_dtype(config, models))
    kernels = select_kernels(
        config.kernels.backend,
        "cpu",
        dtype,
        num_threads,
        int8_activations=config.kernels.int8_activations,
    )
    if config.device == "cuda" or not isinstance(kernels, CpuKernels):
        raise SetupError("bench kernels measures the native CPU kernels. Use --device cpu.")

    page_size = config.role("decode").kv_cache.page_size
    quantization = resolve_quantization(config, models)
    workload = Workload(spec, kernels, dtype, quantization, context + max(row_counts), page_size)
    probe_memory = allocate((_PROBE_BYTES,), torch.uint8, "cpu").fill_(1)
    read_probe = partial(kernels.probe_bandwidth, probe_memory)
    multiply_probe = partial(kernels.probe_flops, _PROBE_OPERATIONS, dtype)
    integer_probe = partial(kernels.probe_integer_operations, _PROBE_OPERATIONS)
    runs = []
    for num_tokens in track(row_counts, "Rows", console=Console(stderr=True), auto_refresh=False):
        ops = workload.ops(num_tokens, context)
        runs += _measure(ops, num_tokens, repeats, read_probe, multiply_probe, integer_probe)

    gb_per_s = max(run["gb_per_s"] for run in runs)
    gflop_per_s = max(run["peak_gflop_per_s"] for run in runs)
    gop_per_s = max(run["peak_integer_gop_per_s"] for run in runs)
    Console().print(
        f"{kernels.level} kernels on {num_threads} threads, which read up to {gb_per_s:.1f} GB/s "
        f"and reach {gflop_per_s:.0f} GFLOP/s, or {gop_per_s:.0f} GOP/s in int8"
    )
    method = {
        "model": config.model,
        "quantization": config.quantization,
        "level": kernels.level,
        "threads": num_threads,
        "context": context,
    }
    report.show(runs, _COLUMNS, method, partial(_plot, runs))


def _measure(
    ops: list[Op],
    num_tokens: int,
    repeats: int,
    read_probe: Callable[[], object],
    multiply_probe: Callable[[], object],
    integer_probe: Callable[[], object],
) -> list[Run]:
    """Return each op's best time, and the floor that the probes' best times set for it."""
    read_times_s = []
    multiply_times_s = []
    integer_times_s = []
    op_times_s: dict[str, list[float]] = {op.name: [] for op in ops}
    for _ in range(repeats):
        # The probes take turns with the ops, which also pushes the weights out of the CPU's caches.
        read_times_s.append(_time_s(read_probe))
        multiply_times_s.append(_time_s(multiply_probe))
        integer_times_s.append(_time_s(integer_probe))
        for op in ops:
            if op.name == "step":
                op.run()  # in a server, a step follows another step
            op_times_s[op.name].append(_time_s(op.run))

    bytes_per_s = _PROBE_BYTES / min(read_times_s)
    operations_per_s = _PROBE_OPERATIONS / min(multiply_times_s)
    integer_operations_per_s = _PROBE_OPERATIONS / min(integer_times_s)
    runs: list[Run] = []
    for op in ops:
        time_s = min(op_times_s[op.name])
        memory_floor_s = op.num_bytes / bytes_per_s
        arithmetic_floor_s = (op.num_operations - op.num_integer_operations) / operations_per_s
        arithmetic_floor_s += op.num_integer_operations / integer_operations_per_s
        floor_s = max(memory_floor_s, arithmetic_floor_s)
        run = {
            "name": op.name,
            "rows": num_tokens,
            "ms": time_s * 1e3,
            "floor_ms": floor_s * 1e3,
            "bound": "memory" if memory_floor_s >= arithmetic_floor_s else "arithmetic",
            "share": floor_s / time_s,
            "bytes": op.num_bytes,
            "operations": op.num_operations,
            "gb_per_s": bytes_per_s / 1e9,
            "peak_gflop_per_s": operations_per_s / 1e9,
            "peak_integer_gop_per_s": integer_operations_per_s / 1e9,
        }
        runs.append(run)
    return runs


def _time_s(function: Callable[[], object]) -> float:
    started_at = time.perf_counter()
    function()
    return time.perf_counter() - started_at


def _plot(runs: list[Run], figure: "Figure") -> None:
    runs_by_op: dict[str, list[Run]] = {}
    for run in runs:
        runs_by_op.setdefault(run["name"], []).append(run)
    steps = runs_by_op["step"]
    row_counts = [run["rows"] for run in steps]

    times, shares = figure.subplots(1, 2)
    times.plot(row_counts, [run["ms"] for run in steps], "o-", label="step")
    times.plot(row_counts, [run["floor_ms"] for run in steps], "k--", label="floor")
    times.set(title="A step, ms", xlabel="Rows", xscale="log", yscale="log")
    times.legend()
    for name, op_runs in runs_by_op.items():
        op_row_counts = [run["rows"] for run in op_runs]  # not every step has a commit
        shares.plot(op_row_counts, [100 * run["share"] for run in op_runs], ".-", label=name)
    shares.set(title="Share of the floor's speed, %", xlabel="Rows", xscale="log", ylim=(0, None))
    shares.legend(loc="center left", bbox_to_anchor=(1, 0.5))
