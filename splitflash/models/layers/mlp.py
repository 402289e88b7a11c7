"""Computes a gated MLP, such as SwiGLU. Ranks split it by its intermediate size."""

from torch import Tensor

from splitflash.kernels.interface import Norm
from splitflash.models.spec import Architecture, MlpSpec
from splitflash.models.weights import Weights


class Mlp:
    def __init__(
        self, spec: MlpSpec, weights: Weights, prefix: str, architecture: Architecture
    ) -> None:
        self.kernels = weights.kernels
        name = f"{prefix}.{spec.name}"
        hidden_size = architecture.hidden_size
        shard = weights.shard(spec.intermediate_size, multiple_of=architecture.quant_group_size)
        self.gate_up_proj = weights.matrix(
            {f"{name}.gate_proj": shard, f"{name}.up_proj": shard},
            inputs=hidden_size,
            activation=architecture.activation,
        )
        self.down_proj = weights.matrix({f"{name}.down_proj": hidden_size}, inputs=shard)

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        """Return this rank's term of `residual + mlp(norm(x))`."""
        x = self.kernels.linear(x, self.gate_up_proj, norm)  # this also applies the activation
        return self.kernels.linear(x, self.down_proj, residual=residual)
