"""The op interface. Models call these ops, and know no back end.

Related ops form a small protocol, in one file with their data types. `Kernels` is the union.

These rules hold for every op:

- Activations have the model's dtype, and sums accumulate in float32. Index tensors are int64.
- Every tensor is contiguous, unless the op says otherwise.
- An op changes nothing but a cache, a `SlotState`, or, if it returns nothing, its first argument.
"""

from typing import Protocol

from splitflash.kernels.interface.attention import (
    AttentionMetadata,
    AttentionOps,
    AttentionOptions,
    Rotary,
)
from splitflash.kernels.interface.delta_net import L2_NORM_EPS, DeltaNetOps, DeltaRule, StateCaches
from splitflash.kernels.interface.drafting import UNLISTED_LOGIT, DraftingOps, Shortlist
from splitflash.kernels.interface.experts import ExpertChoices, ExpertOps, MoEGate
from splitflash.kernels.interface.linear import (
    CLAMPED_SILU_ALPHA,
    CLAMPED_SILU_LIMIT,
    Activation,
    LinearOps,
    Matrix,
    Norm,
    ResidualWeights,
)
from splitflash.kernels.interface.replay import Caches, CacheView, Forward, ReplayError, ReplayOps
from splitflash.kernels.interface.sampling import (
    NO_GRAMMAR,
    NO_LOGPROBS,
    ConstraintState,
    SamplingOps,
    SlotState,
    TokenLogprobs,
    TokenState,
)

__all__ = [
    "CLAMPED_SILU_ALPHA",
    "CLAMPED_SILU_LIMIT",
    "L2_NORM_EPS",
    "NO_GRAMMAR",
    "NO_LOGPROBS",
    "UNLISTED_LOGIT",
    "Activation",
    "AttentionMetadata",
    "AttentionOps",
    "AttentionOptions",
    "CacheView",
    "Caches",
    "ConstraintState",
    "DeltaNetOps",
    "DeltaRule",
    "DraftingOps",
    "ExpertChoices",
    "ExpertOps",
    "Forward",
    "Kernels",
    "LinearOps",
    "Matrix",
    "MoEGate",
    "Norm",
    "ReplayError",
    "ReplayOps",
    "ResidualWeights",
    "Rotary",
    "SamplingOps",
    "Shortlist",
    "SlotState",
    "StateCaches",
    "TokenLogprobs",
    "TokenState",
]


class Kernels(
    LinearOps, AttentionOps, DeltaNetOps, ExpertOps, DraftingOps, SamplingOps, ReplayOps, Protocol
):
    """A back end implements every op."""

    name: str  # its value of the setting `kernels.backend`
