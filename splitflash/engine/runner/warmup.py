"""Runs dummy steps before an accelerator serves, to compile, capture graphs and measure memory."""

import gc
import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from splitflash.engine.cache.memory import out_of_memory
from splitflash.engine.plan import DecodeItem, DraftLength, PassShape, PrefillChunk, StepPlan
from splitflash.engine.runner.device import Device
from splitflash.engine.runner.graphs import GraphShape, graph_shapes
from splitflash.engine.runner.loader import LoadedModels
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import EngineSpec
from splitflash.errors import SetupError
from splitflash.kernels.interface import Kernels

log = logging.getLogger(__name__)

_SMALLER_STEPS = "Lower scheduler.max_batch_tokens or scheduler.max_running"
_NO_DECODES = GraphShape(batch_size=0, num_draft_tokens=0)


@out_of_memory("a step beside the KV cache", f"{_SMALLER_STEPS}, or kv_cache.gpu_memory_fraction.")
def warm_up(runner: ModelRunner) -> None:
    """Launch every kernel variant once, so that no request waits for the compiler."""
    spec = runner.spec
    max_batch_tokens = spec.limits.max_batch_tokens
    for power in range(max_batch_tokens.bit_length() + 1):
        num_prefill_tokens = min(1 << power, max_batch_tokens)
        runner.run(_dummy_plan(spec, _NO_DECODES, num_prefill_tokens))()
    for num_draft_tokens in sorted({shape.num_draft_tokens for shape in graph_shapes(spec)}):
        runner.run(_dummy_plan(spec, GraphShape(1, num_draft_tokens), 0))()
    if spec.fast_paths.graphs:
        _capture_graphs(runner, graph_shapes(spec), spec.limits.pass_shapes)
    # A capture empties the allocator's cache. Later steps reuse the memory of this one.
    _run_largest_steps(runner)


class MemoryProfile:
    """Runs the largest step on pools of one page, like vLLM's `profile_run`.

    It holds on to the memory that this took until it is released.
    """

    @out_of_memory("the largest step", f"{_SMALLER_STEPS}.")
    def __init__(
        self, spec: EngineSpec, kernels: Kernels, models: LoadedModels, device: Device
    ) -> None:
        pools = tuple(replace(pool, num_pages=1) for pool in spec.cache.pools)
        small_spec = replace(spec, cache=replace(spec.cache, pools=pools))
        self._runner = ModelRunner(small_spec, kernels, models, device)
        _run_largest_steps(self._runner)
        if spec.fast_paths.graphs:
            # Each prefill graph keeps its own hidden states, so the largest cannot stand for all.
            _capture_graphs(self._runner, graph_shapes(spec)[:1], spec.limits.pass_shapes)
            # The capture has emptied the allocator's cache, so the step takes its memory again.
            _run_largest_steps(self._runner)

    def available_bytes(self, memory_fraction: float) -> int:
        """Return the bytes left for all pools on this GPU, once all its workers have profiled."""
        free, total = torch.cuda.mem_get_info()
        return int(free - (1 - memory_fraction) * total)

    def release(self) -> None:
        del self._runner
        gc.collect()
        torch.cuda.empty_cache()


def _run_largest_steps(runner: ModelRunner) -> None:
    runner.run(_largest_plan(runner.spec))()
    runner.run(_most_prompts_plan(runner.spec))()
    if runner.spec.limits.max_lookup_tokens:
        runner.run(_largest_lookup_plan(runner.spec))()


def _most_prompts_plan(spec: EngineSpec) -> StepPlan:
    """Return a step in which as many prompts end as can, and one of them is long.

    No other step of a prefill worker has so many logits, or so many partial results of attention.
    """
    limits = spec.limits
    num_short = min(limits.max_running, limits.max_batch_tokens) - 1
    long_prompt = _dummy_plan(spec, _NO_DECODES, limits.max_batch_tokens - num_short).chunks[0]
    return StepPlan(chunks=(long_prompt, *[replace(long_prompt, token_ids=(0,))] * num_short))


def _largest_lookup_plan(spec: EngineSpec) -> StepPlan:
    """Return the step that has the most lookups. It may need more logits than any graph does."""
    limits = spec.limits
    num_lookups = min(limits.max_lookup_tokens, limits.max_model_len - 1)
    item = DecodeItem(limits.max_running, max_start=0, lookup_token_ids=(0,) * num_lookups)
    return StepPlan(decodes=(item,) * limits.max_decodes(num_lookups))


def _largest_plan(spec: EngineSpec) -> StepPlan:
    decodes = graph_shapes(spec)[0] if spec.limits.max_decode_tokens else _NO_DECODES
    return _dummy_plan(spec, decodes, spec.limits.max_batch_tokens)


def _dummy_plan(spec: EngineSpec, decodes: GraphShape, num_prefill_tokens: int) -> StepPlan:
    """Return a plan that is all on the padding slot, and so writes only the scratch page."""
    limits = spec.limits
    padding_slot = limits.max_running
    max_chunk = min(limits.prefill_chunk, limits.max_model_len)
    chunks = [
        PrefillChunk(
            slot=padding_slot,
            start=0,
            token_ids=(0,) * min(max_chunk, num_left),
            samples_first_token=True,
            reports_prompt_logprobs=False,
        )
        for num_left in range(num_prefill_tokens, 0, -max_chunk)
    ]
    return StepPlan(
        decodes=(DecodeItem(padding_slot, max_start=0),) * decodes.batch_size,
        chunks=tuple(chunks[: limits.max_running]),
        draft_length=DraftLength(decodes.num_draft_tokens),
    )


def _capture_graphs(
    runner: ModelRunner, shapes: Sequence[GraphShape], pass_shapes: Sequence[PassShape]
) -> None:
    try:
        runner.capture_graphs(shapes, pass_shapes)
    except RuntimeError as error:
        cause = error.__context__ or error  # ending a spoiled capture raises an error of its own
        if isinstance(cause, torch.OutOfMemoryError):
            raise cause from None
        log.exception("A capture has failed")
        problem = str(cause).partition("\n")[0]
        raise SetupError(
            f"a step cannot be captured as a graph ({problem}). Set kernels.graphs=false."
        ) from None
