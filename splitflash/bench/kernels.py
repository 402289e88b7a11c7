"""Implements `bench kernels`, which times each op of a model, and its whole step, on the CPU.

Each time is shown beside its floor: the least that this machine could take, given its measured
memory bandwidth and its peak rate of arithmetic.
"""

import os
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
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
from splitflash.kernels.cpu import CpuKernels
from splitflash.kernels.interface import (
    AttentionMetadata,
    AttentionOptions,
    Caches,
    CacheView,
    Matrix,
    StateCaches,
)
from splitflash.kernels.select import select_kernels
from splitflash.models.cache_groups import (
    CONV_STATE,
    PENDING_INPUTS,
    RECURRENT_STATE,
    CacheKind,
    pending_inputs_shape,
    target_groups,
)
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.models.layers.attention import Attention
from splitflash.models.layers.delta_net import GatedDeltaNet
from splitflash.models.spec import ModelSpec
from splitflash.models.transformer import Transformer
from splitflash.models.weights import Weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_PROBE_BYTES = 1 << 30  # more than any CPU's caches hold
_PROBE_OPERATIONS = 1 << 31
_MAX_DEFAULT_THREADS = 16
_MAX_DECODE_TOKENS = 64  # more are taken for a prefill chunk, which needs logits only for its last
_COLUMNS = {
    "Op": "{name}",
    "Rows": "{rows}",
    "Time, ms": "{ms:.3f}",
    "Floor, ms": "{floor_ms:.3f}",
    "Set by": "{bound}",
    "Share of its speed": "{share:.0%}",
}


class _Op(NamedTuple):
    """Runs one op in every layer, and says how much work that must take."""

    name: str
    run: Callable[[], object]
    num_bytes: int  # that must be read from memory
    num_operations: int


def bench_kernels(
    config: Config, row_counts: list[int], context: int, repeats: int, report: Report
) -> None:
    """Time one sequence's step for each number of new tokens, after `context` cached tokens."""
    num_threads = config.decode.threads or min(len(os.sched_getaffinity(0)), _MAX_DEFAULT_THREADS)
    spec = describe_model(Checkpoint.find(config.model, config.revision))
    dtype = getattr(torch, resolve_dtype(config, Models(spec, drafters={})))
    kernels = select_kernels(config.kernels.backend, "cpu", dtype, num_threads)
    if config.device == "cuda" or not isinstance(kernels, CpuKernels):
        raise SetupError("bench kernels measures the native CPU kernels. Use --device cpu.")
    if spec.architecture.has_experts:
        raise SetupError("bench kernels measures dense models. Use bench serve for this one.")

    page_size = config.role("decode").kv_cache.page_size
    workload = _Workload(spec, kernels, dtype, context + max(row_counts), page_size)
    probe_memory = allocate((_PROBE_BYTES,), torch.uint8, "cpu").fill_(1)
    read_probe = partial(kernels.probe_bandwidth, probe_memory)
    multiply_probe = partial(kernels.probe_flops, _PROBE_OPERATIONS, dtype)
    runs = []
    for num_tokens in track(row_counts, "Rows", console=Console(stderr=True), auto_refresh=False):
        ops = workload.ops(num_tokens, context)
        runs += _measure(ops, num_tokens, repeats, read_probe, multiply_probe)

    gb_per_s = max(run["gb_per_s"] for run in runs)
    gflop_per_s = max(run["peak_gflop_per_s"] for run in runs)
    Console().print(
        f"{kernels.level} kernels on {num_threads} threads, which read up to {gb_per_s:.1f} GB/s "
        f"and reach {gflop_per_s:.0f} GFLOP/s"
    )
    method = {
        "model": config.model,
        "level": kernels.level,
        "threads": num_threads,
        "context": context,
    }
    report.show(runs, _COLUMNS, method, partial(_plot, runs))


class _Workload:
    """Holds a loaded model, and one sequence whose pages are scattered and full of noise."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: CpuKernels,
        dtype: torch.dtype,
        max_positions: int,
        page_size: int,
    ) -> None:
        self._architecture = spec.architecture
        self._kernels = kernels
        self._dtype = dtype
        self._page_size = page_size
        groups = target_groups(spec.architecture)
        weights = Weights(spec.checkpoint, kernels, dtype, "cpu")
        self._model = Transformer(spec, weights, max_positions, groups)
        mixers = [layer.mixer for layer in self._model.layers]
        self._attentions = [mixer for mixer in mixers if isinstance(mixer, Attention)]
        self._delta_nets = [mixer for mixer in mixers if isinstance(mixer, GatedDeltaNet)]

        num_pages = pages_for(max_positions, page_size)
        self._block_table = torch.randperm(num_pages)[None]
        self._state_block_table = torch.tensor([[0]])
        self._kv_pages = {}
        self._state_pages = {}
        for group in groups:
            shape = group.page_shape(page_size)
            if group.kind is CacheKind.STATE:
                group_dtype = getattr(torch, group.dtype) if group.dtype else dtype
                self._state_pages[group.name] = _noise((1, *shape), group_dtype)
            else:
                self._kv_pages[group.name] = _noise((num_pages, *shape), dtype)
        if self._delta_nets:
            shape = pending_inputs_shape(spec.architecture, _MAX_DECODE_TOKENS, world_size=1)
            self._state_pages[PENDING_INPUTS] = _noise((1, *shape), dtype)

    def ops(self, num_tokens: int, num_cached_tokens: int) -> list[_Op]:
        """Return each op of a step, and last the whole step.

        A hybrid model verifies a few tokens as drafts, and then commits them all to its state.
        """
        model = self._model
        metadata = self._metadata(num_tokens, num_cached_tokens)
        has_drafts = bool(self._delta_nets) and 1 < num_tokens <= _MAX_DECODE_TOKENS
        caches = self._caches(metadata, has_drafts)
        num_logit_tokens = num_tokens if num_tokens <= _MAX_DECODE_TOKENS else 1
        in_projs = [mixer.qkv_proj for mixer in self._attentions]
        in_projs += [mixer.gate_proj for mixer in self._attentions if mixer.gate_proj]
        out_projs = [mixer.o_proj for mixer in self._attentions]
        for mixer in self._delta_nets:
            in_projs += [mixer.qkvz_proj, mixer.ba_proj]
            out_projs.append(mixer.out_proj)
        mlps = [layer.feed_forward for layer in model.layers]
        ops = [
            self._matmul_op("qkv", in_projs, num_tokens),
            self._matmul_op("out", out_projs, num_tokens),
            self._matmul_op("gate_up", [mlp.gate_up_proj for mlp in mlps], num_tokens),
            self._matmul_op("down", [mlp.down_proj for mlp in mlps], num_tokens),
            self._matmul_op("head", [model.lm_head.matrix], num_logit_tokens),
            self._rope_store_op(caches, num_tokens),
            self._attention_op(caches, num_tokens, num_cached_tokens),
        ]
        if self._delta_nets:
            ops.append(self._delta_rule_op(caches, num_tokens))
        commit = self._commit_op(caches, num_tokens) if has_drafts else None
        if commit:
            ops.append(commit)

        def run_step() -> None:
            token_ids = metadata.positions % self._architecture.vocab_size
            (hidden_states,) = model(token_ids, caches)
            model.logits(hidden_states[:num_logit_tokens])
            if commit:
                commit.run()

        num_bytes = sum(op.num_bytes for op in ops)
        num_operations = sum(op.num_operations for op in ops)
        return [*ops, _Op("step", run_step, num_bytes, num_operations)]

    def _matmul_op(self, name: str, matrices: list[Matrix], num_tokens: int) -> _Op:
        widths = {matrix.inputs for matrix in matrices}
        x_by_width = {width: self._random(num_tokens, width) for width in widths}
        multiply = self._kernels.logits if name == "head" else self._kernels.linear

        def run() -> None:
            for matrix in matrices:
                multiply(x_by_width[matrix.inputs], matrix)

        num_weights = sum(matrix.inputs * matrix.outputs for matrix in matrices)
        if matrices[0].gated:  # each output has a gate's weights too
            num_weights *= 2
        num_bytes = sum(matrix.data.nbytes for matrix in matrices)
        return _Op(name, run, num_bytes, num_operations=2 * num_tokens * num_weights)

    def _rope_store_op(self, caches: Caches, num_tokens: int) -> _Op:
        mixers = self._attentions
        qkv = self._random(num_tokens, mixers[0].qkv_proj.outputs)

        def run() -> None:
            for mixer in mixers:
                pages, metadata = caches[mixer.cache_group]
                self._kernels.rope_store(qkv, mixer.rotary, pages, mixer.cache_index, metadata)

        return _Op("rope_store", run, num_tokens * self._kv_bytes_per_token(), num_operations=0)

    def _attention_op(self, caches: Caches, num_tokens: int, num_cached_tokens: int) -> _Op:
        """Return full causal attention in every layer, even in one that has a sliding window."""
        mixers = self._attentions
        spec, *_ = self._architecture.attention_specs.values()
        q = self._random(num_tokens, spec.num_heads, spec.head_dim)

        def run() -> None:
            for mixer in mixers:
                pages, metadata = caches[mixer.cache_group]
                self._kernels.attention(q, pages, mixer.cache_index, metadata, AttentionOptions())

        # A query and a key that it attends to take two dot products, for the score and the value.
        num_pairs = num_tokens * num_cached_tokens + num_tokens * (num_tokens + 1) // 2
        num_operations = 4 * num_pairs * spec.num_heads * spec.head_dim * len(mixers)
        num_bytes = (num_cached_tokens + num_tokens) * self._kv_bytes_per_token()
        return _Op("attention", run, num_bytes, num_operations)

    def _delta_rule_op(self, caches: Caches, num_tokens: int) -> _Op:
        mixers = self._delta_nets
        qkvz = self._random(num_tokens, mixers[0].qkvz_proj.outputs)
        ba = self._random(num_tokens, mixers[0].ba_proj.outputs)
        states, metadata = caches[RECURRENT_STATE]
        own = StateCaches(states, caches[CONV_STATE].pages, caches[PENDING_INPUTS].pages, metadata)

        def run() -> None:
            for mixer in mixers:
                self._kernels.gated_delta_rule(qkvz, ba, mixer.rule, own, mixer.cache_index)

        # Each value of the state is decayed, and multiplied and added for k, the update and q.
        return _Op("delta_rule", run, states.nbytes, 7 * num_tokens * states.numel())

    def _commit_op(self, caches: Caches, num_tokens: int) -> _Op:
        run = partial(self._model.commit_state, torch.tensor([num_tokens]), caches)
        states = caches[RECURRENT_STATE].pages
        return _Op("commit", run, states.nbytes, 5 * num_tokens * states.numel())  # it needs no q

    def _kv_bytes_per_token(self) -> int:
        return sum(pages[0].nbytes for pages in self._kv_pages.values()) // self._page_size

    def _caches(self, metadata: AttentionMetadata, has_drafts: bool) -> Caches:
        state_metadata = replace(
            metadata,
            block_table=self._state_block_table,
            slot_mapping=torch.zeros_like(metadata.positions),  # no snapshots
            has_drafts=torch.tensor([has_drafts]),
        )
        kv = {name: CacheView(pages, metadata) for name, pages in self._kv_pages.items()}
        state = {
            name: CacheView(pages, state_metadata) for name, pages in self._state_pages.items()
        }
        return kv | state

    def _metadata(self, num_tokens: int, num_cached_tokens: int) -> AttentionMetadata:
        seq_len = num_cached_tokens + num_tokens
        positions = torch.arange(num_cached_tokens, seq_len)
        page_ids = self._block_table[0, positions // self._page_size]
        return AttentionMetadata(
            query_start_loc=torch.tensor([0, num_tokens]),
            seq_lens=torch.tensor([seq_len]),
            first_visible=torch.tensor([0]),
            request_slots=torch.tensor([0]),
            block_table=self._block_table,
            positions=positions,
            slot_mapping=page_ids * self._page_size + positions % self._page_size,
            max_query_len=num_tokens,
        )

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape).to(self._dtype)


def _noise(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return allocate(shape, dtype, "cpu").normal_()


def _measure(
    ops: list[_Op],
    num_tokens: int,
    repeats: int,
    read_probe: Callable[[], object],
    multiply_probe: Callable[[], object],
) -> list[Run]:
    """Return each op's best time, and the floor that the probes' best times set for it."""
    read_times_s = []
    multiply_times_s = []
    op_times_s: dict[str, list[float]] = {op.name: [] for op in ops}
    for _ in range(repeats):
        # The probes take turns with the ops, which also pushes the weights out of the CPU's caches.
        read_times_s.append(_time_s(read_probe))
        multiply_times_s.append(_time_s(multiply_probe))
        for op in ops:
            if op.name == "step":
                op.run()  # in a server, a step follows another step
            op_times_s[op.name].append(_time_s(op.run))

    bytes_per_s = _PROBE_BYTES / min(read_times_s)
    operations_per_s = _PROBE_OPERATIONS / min(multiply_times_s)
    runs: list[Run] = []
    for op in ops:
        time_s = min(op_times_s[op.name])
        memory_floor_s = op.num_bytes / bytes_per_s
        arithmetic_floor_s = op.num_operations / operations_per_s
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
