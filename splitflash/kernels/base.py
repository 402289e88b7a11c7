"""Re-exports the names of `splitflash.kernels.interface`."""

from splitflash.kernels.interface import (
    UNLISTED,
    AttentionMetadata,
    Caches,
    CacheView,
    ExpertChoices,
    Forward,
    Kernels,
    Matrix,
    MoEGate,
    Norm,
    Rotary,
    Shortlist,
    SlotState,
)

__all__ = [
    "UNLISTED",
    "AttentionMetadata",
    "CacheView",
    "Caches",
    "ExpertChoices",
    "Forward",
    "Kernels",
    "Matrix",
    "MoEGate",
    "Norm",
    "Rotary",
    "Shortlist",
    "SlotState",
]
