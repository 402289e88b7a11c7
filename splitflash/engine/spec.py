"""Everything that an engine needs in order to start, with no `auto` left to resolve."""

from dataclasses import dataclass
from functools import cached_property
from itertools import product

import torch

from splitflash.drafters.base import DrafterSpec
from splitflash.engine.cache.spec import CacheSpec
from splitflash.engine.plan import PassShape
from splitflash.kernels.quantized import WeightFormat
from splitflash.models.spec import ModelSpec


@dataclass(frozen=True)
class SchedulerLimits:
    """The counts of tokens and requests that bound a step."""

    max_batch_tokens: int  # vLLM's max_num_batched_tokens
    prefill_chunk: int  # the most tokens of one prompt in one step
    max_running: int  # vLLM's max_num_seqs
    max_model_len: int
    max_draft_tokens: int = 0  # K
    # A decode step may write so many positions past a request's length: the anchor and the drafts,
    # or the drafter's whole block if that is longer. It is 0 on a worker that never decodes.
    max_decode_tokens: int = 1
    # Lookups are no part of the lookahead. A request gets only as many as find pages.
    max_lookup_tokens: int = 0
    steps_in_flight: int = 1  # 2 with overlap, which vLLM calls async scheduling
    pad_batches: bool = False
    max_padded_tokens: int = 0  # a step with prefill chunks is padded if it then has no more

    @property
    def num_lookahead_tokens(self) -> int:
        """The decode steps in flight may write so many positions past a request's length."""
        return self.max_decode_tokens * self.steps_in_flight

    @property
    def max_verified_tokens(self) -> int:
        """A step verifies at most so many tokens of one request: its anchor and its drafts."""
        return 1 + max(self.max_draft_tokens, self.max_lookup_tokens)

    @property
    def max_positions(self) -> int:
        """Block tables and RoPE tables have to reach this far."""
        return self.max_model_len + self.num_lookahead_tokens

    @property
    def max_prefill_tokens_in_flight(self) -> int:
        """One prompt has at most so many tokens in steps that have not been committed."""
        return min(self.prefill_chunk, self.max_batch_tokens) * self.steps_in_flight

    @cached_property
    def padded_batch_sizes(self) -> list[int]:
        """Batches are padded to powers of two, and from 12 on to the sizes halfway between."""
        powers = [1 << power for power in range(self.max_running.bit_length())]
        halfway = [size * 3 // 2 for size in powers if size >= 8]
        sizes = {*powers, *halfway, self.max_running}
        return sorted(size for size in sizes if size <= self.max_running)

    def padded_batch_size(self, num_decodes: int) -> int:
        return next(size for size in self.padded_batch_sizes if size >= num_decodes)

    @cached_property
    def pass_shapes(self) -> list[PassShape]:
        """A short step with prefill chunks is padded to one of these. The smallest comes first."""
        # A capture runs on padding alone, whose positions have to exist.
        max_tokens = min(self.max_padded_tokens, self.max_batch_tokens, self.max_model_len)
        token_counts = [16, 32, *range(64, max_tokens + 1, 64)]
        seq_counts = sorted({min(count, self.max_running + 1) for count in (4, 16, 64)})
        return [
            PassShape(num_tokens, num_seqs)
            for num_tokens, num_seqs in product(token_counts, seq_counts)
            if num_seqs <= num_tokens <= max_tokens
        ]

    def pass_shape(self, num_tokens: int, num_seqs: int) -> PassShape | None:
        """Return the smallest shape that has room for a pass, if any has."""
        fitting = (shape for shape in self.pass_shapes if shape.has_room_for(num_tokens, num_seqs))
        return next(fitting, None)

    def max_decodes(self, num_draft_tokens: int, num_prefill_tokens: int = 0) -> int:
        """Return how many requests can decode in one step, beside so many tokens of prompts."""
        num_fitting = (self.max_batch_tokens - num_prefill_tokens) // (num_draft_tokens + 1)
        return min(max(1, num_fitting), self.max_running)


@dataclass(frozen=True)
class FastPaths:
    """Each of these needs an accelerator, and changes no bit of a result."""

    # A step without prefill chunks is one CUDA graph. So is the pass of a short step with some.
    graphs: bool = False
    side_store: bool = False  # draft KV is stored beside verification, and not after it
    folded_commit: bool = False  # the kernel that accepts drafts also advances their slots


@dataclass(frozen=True)
class TierSpec:
    """Says where cached pages are kept besides the KV cache. By default there is no such place."""

    host_bytes: int = 0  # for all ranks together. Only an accelerator uses them.
    disk_path: str | None = None  # absolute, or from `~`
    disk_bytes: int = 0


@dataclass(frozen=True)
class EngineSpec:
    model: ModelSpec
    drafter: DrafterSpec | None
    limits: SchedulerLimits
    cache: CacheSpec
    dtype: str
    device: str
    quantization: WeightFormat | None = None  # what a plain target is rounded to as it loads
    adaptive: bool = False  # the number of draft tokens follows measured speed and acceptance
    fast_paths: FastPaths = FastPaths()
    world_size: int = 1  # of tensor parallelism
    tiers: TierSpec = TierSpec()
    # For training, the engine records the outputs of these layers. It then has no drafter.
    recorded_layer_ids: tuple[int, ...] = ()

    @property
    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, self.dtype)
        return dtype

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        """The target's forward pass returns the outputs of these layers too."""
        return self.drafter.aux_layer_ids if self.drafter else self.recorded_layer_ids

    @property
    def allows_draft_shortcuts(self) -> bool:
        """Whether drafting may stop by confidence, and use coarse weights and a shortlist.

        All of these make the host take part in the step. A queued step, a graph and other ranks
        cannot wait for that.
        """
        is_one_cpu_rank = self.device == "cpu" and self.world_size == 1
        return self.adaptive and is_one_cpu_rank and not self.fast_paths.graphs
