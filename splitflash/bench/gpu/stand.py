"""What the checks run on: a real GPU, or Triton's interpreter with the replayer."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from splitflash.assembly.runner import RunnerBuilder
from splitflash.bench.gpu.random_model import ModelShape, RandomWeights, drafter_spec, target_spec
from splitflash.engine.cache.spec import CacheSpec
from splitflash.engine.runner.device import Accelerator
from splitflash.engine.spec import EngineSpec, FastPaths, SchedulerLimits
from splitflash.kernels.base import Kernels
from splitflash.models.cache_groups import target_groups

ALL_FAST = FastPaths(graphs=True, side_store=True, folded_commit=True)


class CheckError(Exception):
    """A result is wrong."""


class SkippedError(Exception):
    """This machine lacks what a check needs."""


class Shape(ModelShape):
    """Adds the shorter names that the kernel checks use."""

    @property
    def heads(self) -> int:
        return self.num_heads

    @property
    def block_size(self) -> int:
        return self.draft_block_size


def shape_of(*sizes: int) -> Shape:
    return Shape(**dict(zip(Shape.__dataclass_fields__, sizes, strict=False)))


QWEN3_8B = shape_of(151_936, 4096, 12_288, 32, 8, 128, 36, 5, 16)
TINY = shape_of(70, 32, 48, 4, 2, 16, 1, 1, 3)


@dataclass(frozen=True)
class Stand:
    kernels: Kernels
    open_device: Callable[[], Accelerator]
    device: str
    dtype: torch.dtype
    shape: Shape

    @property
    def rehearsing(self) -> bool:
        return self.device != "cuda"

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return torch.randn(shape, dtype=self.dtype, device=self.device).mul_(scale)

    def spec(self, *, tokens: int, length: int, running: int, batch_tokens: int) -> EngineSpec:
        """With every fast path, and overlap. `tokens` is the size of its pools."""
        dtype = str(self.dtype).removeprefix("torch.")
        model = target_spec(self.shape, dtype, length)
        drafter = drafter_spec(self.shape)
        limits = SchedulerLimits(
            max_batch_tokens=batch_tokens,
            prefill_chunk=batch_tokens,
            max_running=running,
            max_model_len=length,
            max_draft_tokens=drafter.num_draft_tokens,
            max_decode_tokens=self.shape.block_size,
            steps_in_flight=2,
            pad_batches=True,
        )
        groups = (*target_groups(model.architecture), *drafter.cache_groups)
        cache = CacheSpec.with_one_pool(groups, page_size=32, num_pages=tokens // 32)
        return EngineSpec(model, drafter, limits, cache, dtype, self.device, fast_paths=ALL_FAST)

    def load(self, spec: EngineSpec) -> RunnerBuilder:
        return RunnerBuilder(
            spec, self.kernels, open_weights=RandomWeights, device=self.open_device()
        )
