"""What every check is given: the kernels, the device, a random model and the sizes of its work."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec

import torch
from torch import Tensor

from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.families import FamilyShape
from splitflash.bench.gpu.random_drafters import drafter_spec
from splitflash.bench.gpu.random_model import ModelShape, RandomWeights, target_spec
from splitflash.bench.gpu.sizes import QWEN3_5_27B, QWEN3_8B, TARGET_SHAPES, SpeedSizes, StepSizes
from splitflash.engine.cache.spec import CacheSpec
from splitflash.engine.core import Engine
from splitflash.engine.outputs import EngineOutput
from splitflash.engine.request import Request
from splitflash.engine.runner.device import Accelerator, CudaDevice
from splitflash.engine.runner.model_runner import ModelRunner
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.engine.spec import EngineSpec, FastPaths, SchedulerLimits
from splitflash.kernels.interface import Kernels
from splitflash.kernels.reference import ReferenceKernels
from splitflash.messages import Job
from splitflash.models.cache_groups import target_groups
from splitflash.models.tensor_parallel import SINGLE_RANK, TensorParallelGroup

ALL_FAST_PATHS = FastPaths(graphs=True, side_store=True, folded_commit=True)
PAGE_SIZE = 32


class CheckError(Exception):
    """A result is wrong."""


class SkippedError(Exception):
    """This machine lacks what a check needs."""


def require_packages(*names: str) -> None:
    """Skip the check unless these packages are installed."""
    if missing := [name for name in names if not find_spec(name)]:
        raise SkippedError(f"it needs {', '.join(missing)}")


def gpu_setups() -> list["CheckSetup"]:
    """Return the setup of the first GPU that this process sees, in bfloat16."""
    os.environ["TRITON_INTERPRET"] = "0"  # triton reads this as it is imported
    from splitflash.kernels.triton import TritonKernels

    setup = CheckSetup(
        kernels=TritonKernels(),
        open_device=CudaDevice,
        device="cuda",
        dtype=torch.bfloat16,
        shape=QWEN3_8B,
    )
    return [setup]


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
    family_shapes: Mapping[str, FamilyShape] = field(default_factory=TARGET_SHAPES.copy)  # by name
    step_sizes: StepSizes = field(default_factory=StepSizes)
    speed_sizes: SpeedSizes = field(default_factory=SpeedSizes)
    # Inside this context, it is an error for the host to wait for the device.
    forbid_host_waits: Callable[[], AbstractContextManager[None]] = _forbid_cuda_waits
    # A check that starts processes calls this in each of them, and takes the first setup.
    open_setups: Callable[[], Sequence["CheckSetup"]] = gpu_setups

    @property
    def is_rehearsal(self) -> bool:
        return self.device != "cuda"

    @property
    def has_fp8_arithmetic(self) -> bool:
        """Tell whether products round their inputs to FP8. The CPU's back end lacks the notion."""
        return getattr(self.kernels, "fp8_activations", False)

    @property
    def reference_kernels(self) -> Kernels:
        return ReferenceKernels(fp8_activations=self.has_fp8_arithmetic)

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
        drafter = drafter_spec(self.shape, model)
        num_draft_tokens = drafter.num_draft_tokens if drafter else 0
        limits = SchedulerLimits(
            max_batch_tokens=max_batch_tokens,
            prefill_chunk=max_batch_tokens,
            max_running=max_running,
            max_model_len=max_model_len,
            max_draft_tokens=num_draft_tokens,
            max_decode_tokens=num_draft_tokens + 1,
            steps_in_flight=2,
            pad_batches=True,
            max_padded_tokens=self.step_sizes.max_padded_tokens,
        )
        groups = (*target_groups(model.architecture), *(drafter.cache_groups if drafter else ()))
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

    def load_weights(
        self, spec: EngineSpec, tp_group: TensorParallelGroup = SINGLE_RANK
    ) -> RunnerBuilder:
        """Make up the weights. All runners of the builder share them, and one device object."""
        return RunnerBuilder(
            spec,
            self.kernels,
            tp_group=tp_group,
            open_weights=partial(RandomWeights, storage=self.shape.storage),
            device=self.open_device(),
        )


@contextmanager
def running_jobs(
    runner: ModelRunner, jobs: list[Job], vocabulary: Vocabulary | None = None
) -> Iterator[Iterator[list[EngineOutput]]]:
    """Give an iterator over the outputs of the steps, which run on an engine's real threads.

    Leaving the context waits for the steps in flight, and abandons the jobs that have not ended.
    """
    engine = Engine(runner, vocabulary=vocabulary)
    for job in jobs:
        engine.scheduler.add_request(Request(job))
    with closing(engine.run_until_idle()) as steps:
        yield steps
