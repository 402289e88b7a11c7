"""Models described as plain data: all that is known before weights load."""

from dataclasses import dataclass
from typing import Any

from splitflash.models.checkpoint import Checkpoint


@dataclass(frozen=True)
class AttentionSpec:
    """Which keys one layer's queries see."""

    causal: bool = True
    window: int | None = None


@dataclass(frozen=True)
class MoESpec:
    """The experts that some layers have in place of one MLP. `MoEGate` has the rules."""

    layers: tuple[int, ...]
    experts: int
    chosen: int
    inner_size: int
    normalized: bool
    shared_size: int = 0  # of an MLP that every token also passes
    biased: bool = False
    scale: float = 1.0
    groups: int = 1
    groups_chosen: int = 1


@dataclass(frozen=True)
class Architecture:
    """A stack of decoder layers. Model families, and drafters, differ only in these values."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    qk_norm: bool
    layers: tuple[AttentionSpec, ...]
    rope_frequencies: tuple[float, ...]  # one for each pair of dimensions that is rotated
    rope_scale: float
    mixture: MoESpec | None = None
    scale_group: int = 1  # inputs that share a scale, in a quantized checkpoint

    @property
    def window(self) -> int | None:
        """How far back the farthest-sighted layer sees. None is all the way."""
        windows = [layer.window for layer in self.layers]
        return None if None in windows else max(filter(None, windows))

    def heads_of_a_rank(self, ranks: int) -> tuple[int, int]:
        """Of queries, and of keys and values."""
        return self.num_heads // ranks, max(1, self.num_kv_heads // ranks)

    def obstacle(self, ranks: int) -> str | None:
        """What so many ranks cannot divide, if anything."""
        mixture = self.mixture
        dense = not mixture or len(mixture.layers) < len(self.layers)
        mlps = [self.intermediate_size * dense, mixture.shared_size if mixture else 0]
        splits_scale = ranks > 1 and self.num_heads // ranks * self.head_dim % self.scale_group
        obstacles = {
            f"{self.num_heads} heads": self.num_heads % ranks,
            f"{self.num_kv_heads} KV heads": self.num_kv_heads % ranks
            and ranks % self.num_kv_heads,
            f"{mixture and mixture.experts} experts": mixture and mixture.experts % ranks,
            f"heads at a multiple of its scales' {self.scale_group} inputs": splits_scale,
        } | {f"MLP of {n}": n <= (ranks - 1) * self.scale_group for n in mlps if n}
        return next(filter(obstacles.get, obstacles), None)


@dataclass(frozen=True)
class ModelSpec:
    checkpoint: Checkpoint
    architecture: Architecture
    tied_head: bool
    dtype: str
    max_positions: int
    eos_token_ids: frozenset[int]
    generation: dict[str, Any]  # the defaults that its authors give for sampling
