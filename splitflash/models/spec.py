"""Models described as plain data: all that is known before weights load."""

from dataclasses import dataclass
from typing import Any

from splitflash.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class Visibility:
    """Which keys one layer's queries see."""

    causal: bool = True
    window: int | None = None


@dataclass(frozen=True)
class Architecture:
    """A stack of decoder layers. Model families, and drafters, differ only in these values."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    norm_eps: float
    qk_norm: bool
    layers: tuple[Visibility, ...]
    rope_frequencies: tuple[float, ...]
    rope_scale: float

    @property
    def window(self) -> int | None:
        """How far back the farthest-sighted layer sees. None is all the way."""
        windows = [layer.window for layer in self.layers]
        return None if None in windows else max(filter(None, windows))


@dataclass(frozen=True)
class ModelSpec:
    checkpoint: Checkpoint
    architecture: Architecture
    tied_head: bool
    dtype: str
    max_positions: int
    eos_token_ids: frozenset[int]
    generation: dict[str, Any]  # the defaults that its authors give for sampling
