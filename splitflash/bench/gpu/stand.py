"""What the checks run on: a real GPU, or Triton's interpreter with the replayer."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from splitflash.assembly.runner import RunnerBuilder
from splitflash.drafters.dflash import DFlashSpec
from splitflash.engine.cache.spec import CacheSpec
from splitflash.engine.runner.device import Accelerator
from splitflash.engine.spec import EngineSpec, FastPaths, SchedulerLimits
from splitflash.kernels.base import Kernels
from splitflash.models.cache_groups import target_groups
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import Architecture, AttentionSpec, ModelSpec
from splitflash.models.weights import Weights

ALL_FAST = FastPaths(graphs=True, side_store=True, folded_commit=True)


class CheckError(Exception):
    """A result is wrong."""


class SkippedError(Exception):
    """This machine lacks what a check needs."""


@dataclass(frozen=True)
class Shape:
    """Of a Qwen3 with a DFlash drafter."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    num_kv_heads: int
    head_dim: int
    layers: int
    draft_layers: int
    block_size: int


QWEN3_8B = Shape(151_936, 4096, 12_288, 32, 8, 128, 36, 5, 16)
TINY = Shape(70, 32, 48, 4, 2, 16, 1, 1, 3)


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
        shape, checkpoint = self.shape, Checkpoint("random weights", Path())
        exponents = torch.arange(0, shape.head_dim, 2) / shape.head_dim
        target = Architecture(
            *(shape.vocab_size, shape.hidden_size, shape.intermediate_size),
            *(shape.heads, shape.num_kv_heads, shape.head_dim),
            norm_eps=1e-6,
            qk_norm=True,
            layers=(AttentionSpec(),) * shape.layers,
            rope_frequencies=tuple((1e6**-exponents).tolist()),
            rope_scale=1.0,
        )
        dtype = str(self.dtype).removeprefix("torch.")
        model = ModelSpec(checkpoint, target, False, dtype, length, frozenset(), {})
        drafter = DFlashSpec(
            checkpoint,
            replace(target, layers=(AttentionSpec(causal=False),) * shape.draft_layers),
            aux_layer_ids=tuple(
                i * shape.layers // shape.draft_layers for i in range(shape.draft_layers)
            ),
            num_draft_tokens=shape.block_size - 1,
            block_size=shape.block_size,
            mask_token_id=0,
            head_size=shape.vocab_size,
            shortlist=0,
            embedding_scale=1,
            logit_scale=1,
            logit_cap=None,
        )
        limits = SchedulerLimits(
            max_batch_tokens=batch_tokens,
            prefill_chunk=batch_tokens,
            max_running=running,
            max_model_len=length,
            max_draft_tokens=drafter.num_draft_tokens,
            max_decode_tokens=drafter.block_size,
            steps_in_flight=2,
            pad_batches=True,
        )
        groups = (*target_groups(target), *drafter.cache_groups)
        cache = CacheSpec.with_one_pool(groups, page_size=32, num_pages=tokens // 32)
        return EngineSpec(model, drafter, limits, cache, dtype, self.device, fast_paths=ALL_FAST)

    def load(self, spec: EngineSpec) -> RunnerBuilder:
        return RunnerBuilder(
            spec, self.kernels, open_weights=RandomWeights, device=self.open_device()
        )


class RandomWeights(Weights):
    """Has every tensor that a model cannot do without. Each depends on its name alone."""

    def _open(self, checkpoint: Checkpoint) -> None:
        pass

    def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        assert shape
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        noise = torch.randn(shape, generator=generator, device=self.device)
        if len(shape) == 1:
            return (1 + noise / 8).to(self.dtype)
        # Logits stay close together, so that sampling accepts some of a random drafter's drafts.
        return (noise / 2 * (1 if "embed" in name else shape[-1] ** -0.5)).to(self.dtype)
