"""Steps on the padding slot, before an accelerator serves: to compile, capture and measure."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from splitflash.engine.cache.memory import out_of_memory
from splitflash.engine.plan import Block, Chunk, DraftLength, Plan
from splitflash.engine.runner.graphs import graph_shapes
from splitflash.engine.runner.loader import Networks
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import EngineSpec
from splitflash.errors import SetupError
from splitflash.kernels.base import Kernels

log = logging.getLogger(__name__)

_SMALLER_STEPS = "Lower scheduler.max_batch_tokens or scheduler.max_running"


@out_of_memory("a step beside the KV cache", f"{_SMALLER_STEPS}, or kv_cache.gpu_memory_fraction.")
def warm_up(runner: ModelRunner) -> None:
    """Launch every kernel variant once, so that no stream waits for the compiler."""
    spec, most = runner.spec, runner.spec.limits.max_batch_tokens
    sizes = [min(1 << power, most) for power in range(most.bit_length() + 1)]
    plans = [_plan(spec, 0, 0, size) for size in sizes]
    if spec.limits.max_decode_tokens:
        plans += [_plan(spec, 1, width, 0) for width in sorted({w for _, w in graph_shapes(spec)})]
    for plan in plans:
        runner.run(plan)()
    if spec.fast.graphs:
        with _capturing():
            runner.capture(graph_shapes(spec))
    # A capture empties the allocator's cache. Later steps reuse these blocks, and take no others.
    runner.run(_largest_plan(spec))()


class Trial:
    """The largest step, on pools of one page. It holds on to the memory that this took."""

    @out_of_memory("the largest step", f"{_SMALLER_STEPS}.")
    def __init__(self, spec: EngineSpec, kernels: Kernels, networks: Networks) -> None:
        limits, draft = spec.limits, spec.limits.draft
        small = replace(
            limits, target=replace(limits.target, pages=1), draft=draft and replace(draft, pages=1)
        )
        self._runner = runner = ModelRunner(replace(spec, limits=small), kernels, networks=networks)
        runner.run(_largest_plan(spec))()
        if spec.fast.graphs:
            with _capturing():
                runner.capture(graph_shapes(spec)[:1])
            runner.run(_largest_plan(spec))()  # since the capture has emptied the allocator's cache

    def room(self, memory_fraction: float) -> int:
        """Bytes for all pools on this GPU. Ask once all workers there have had their trial."""
        free, total = torch.cuda.mem_get_info()
        return int(free - (1 - memory_fraction) * total)

    def end(self) -> None:
        del self._runner
        gc.collect()
        torch.cuda.empty_cache()


def _largest_plan(spec: EngineSpec) -> Plan:
    blocks, width = graph_shapes(spec)[0] if spec.limits.max_decode_tokens else (0, 0)
    return _plan(spec, blocks, width, spec.limits.max_batch_tokens)


def _plan(spec: EngineSpec, blocks: int, width: int, prompt_tokens: int) -> Plan:
    limits, padding = spec.limits, spec.limits.max_running
    longest = min(limits.prefill_chunk, limits.max_length)
    sizes = [min(longest, left) for left in range(prompt_tokens, 0, -longest)][:padding]
    chunks = (Chunk(padding, 0, (0,) * size, samples=True, scores=False) for size in sizes)
    return Plan(blocks=(Block(padding, 0),) * blocks, chunks=(*chunks,), width=DraftLength(width))


@contextmanager
def _capturing() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        first = error.__context__ or error  # ending a spoiled capture raises an error of its own
        if isinstance(first, torch.OutOfMemoryError):
            raise first from None
        log.exception("A capture has failed")
        problem = str(first).partition("\n")[0]
        raise SetupError(
            f"a step cannot be captured as a graph ({problem}). Set kernels.graphs=false."
        ) from None
