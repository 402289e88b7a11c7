"""What every check is given: the kernels, the device, a random model and the sizes of its work."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.families import FamilyShape
from splitflash.bench.gpu.random_model import ModelShape, RandomWeights, drafter_spec, target_spec
from splitflash.bench.gpu.sizes import FAMILY_SHAPES, QWEN3_5_27B, SpeedSizes, StepSizes
from splitflash.engine.cache.spec import CacheSpec
from splitflash.engine.core import Engine
from splitflash.engine.outputs import EngineOutput
from splitflash.engine.request import Request
from splitflash.engine.runner.device import Accelerator
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.spec import EngineSpec, FastPaths, SchedulerLimits
from splitflash.kernels.interface import Kernels
from splitflash.messages import Job
from splitflash.models.cache_groups import target_groups

ALL_FAST_PATHS = FastPaths(graphs=True, side_store=True, folded_commit=True)
PAGE_SIZE = 32


class CheckError(Exception):
    """A result is wrong."""


class SkippedError(Exception):
    """This machine lacks what a check needs."""


@contextmanager
def _forbid_cuda_waits() -> Iterator[None]:
    """Fail on a blocking copy or a wait for a stream. Another thread may still await an event."""
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@dataclass(frozen=True, kw_only=True)
class CheckSetup:
    """Describes a real GPU. A rehearsal fills the same fields with stand-ins."""

    kernels: Kernels
    open_device: Callable[[], Accelerator]
    device: str
    dtype: torch.dtype
    shape: ModelShape
    hybrid_shape: ModelShape = QWEN3_5_27B  # for the checks of gated delta nets
    family_shapes: Mapping[str, FamilyShape] = field(default_factory=FAMILY_SHAPES.copy)  # by name
    step_sizes: StepSizes = field(default_factory=StepSizes)
    speed_sizes: SpeedSizes = field(default_factory=SpeedSizes)
    # Inside this context, it is an error for the host to wait for the device.
    forbid_host_waits: Callable[[], AbstractContextManager[None]] = _forbid_cuda_waits

    @property
    def is_rehearsal(self) -> bool:
        return self.device != "cuda"

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        """Return normal noise on the device, in the model's dtype."""
        return torch.randn(shape, dtype=self.dtype, device=self.device).mul_(scale)

    def engine_spec(
        self,
        *,
        num_cache_tokens: int,
        max_model_len: int,
        max_running: int,
        max_batch_tokens: int,
        page_size: int = PAGE_SIZE,
    ) -> EngineSpec:
        """Describe an engine for the random model, with every fast path, overlap and one pool."""
        model = target_spec(self.shape, self.dtype_name, max_model_len)
        drafter = drafter_spec(self.shape)
        limits = SchedulerLimits(
            max_batch_tokens=max_batch_tokens,
            prefill_chunk=max_batch_tokens,
            max_running=max_running,
            max_model_len=max_model_len,
            max_draft_tokens=drafter.num_draft_tokens,
            max_decode_tokens=self.shape.draft_block_size,
            steps_in_flight=2,
            pad_batches=True,
        )
        groups = (*target_groups(model.architecture), *drafter.cache_groups)
        return EngineSpec(
            model=model,
            drafter=drafter,
            limits=limits,
            cache=CacheSpec.without_windows(
                groups, page_size, num_cache_tokens // page_size, num_states=limits.max_running
            ),
            dtype=self.dtype_name,
            device=self.device,
            fast_paths=ALL_FAST_PATHS,
        )

    def load_weights(self, spec: EngineSpec) -> RunnerBuilder:
        """Make up the weights. All runners of the builder share them, and one device object."""
        device = self.open_device()
        return RunnerBuilder(spec, self.kernels, open_weights=RandomWeights, device=device)


@contextmanager
def running_jobs(runner: ModelRunner, jobs: list[Job]) -> Iterator[Iterator[list[EngineOutput]]]:
    """Give an iterator over the outputs of the steps, which run on an engine's real threads.

    Leaving the context waits for the steps in flight, and abandons the jobs that have not ended.
    """
    engine = Engine(runner)
    for job in jobs:
        engine.scheduler.add_request(Request(job))
    with closing(engine.run_until_idle()) as steps:
        yield steps
