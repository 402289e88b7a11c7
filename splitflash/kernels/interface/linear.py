"""The ops on dense weights: embeddings, norms and matrix products."""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor

from splitflash.kernels.quantized import Quantized, Weight

CLAMPED_SILU_ALPHA = 1.702
CLAMPED_SILU_LIMIT = 7.0


class Activation(IntEnum):
    """Says how a gated matrix combines the results of its gate and its up projection."""

    SILU = 1  # silu(gate) * up
    GELU_TANH = 2  # gelu(gate) * up, with GELU's approximation by tanh
    # gate * sigmoid(ALPHA * gate) * (up + 1), as in gpt-oss. Before that, gate is clamped to at
    # most LIMIT, and up to between -LIMIT and LIMIT.
    CLAMPED_SILU = 3


@dataclass(frozen=True, slots=True)
class Norm:
    """The parameters of an RMSNorm over the last dimension."""

    weight: Tensor
    eps: float
    is_centred: bool = False  # it multiplies by 1 + weight, which is added in float32
    scales_input: bool = False  # it multiplies before it normalizes, and not after


class ResidualWeights(NamedTuple):
    """Weights the two terms of a residual sum, by channel. Both are float32 `[width]`."""

    residual: Tensor
    branch: Tensor


@dataclass(frozen=True, slots=True)
class Matrix:
    """A weight in the layout of the back end that packed it. Only that back end can read it."""

    data: Tensor
    bias: Tensor | None
    inputs: int  # torch's in_features
    outputs: int  # the width of the result, which for a gated matrix is half the weight's rows
    activation: Activation | None  # only a gated matrix has one
    # A back end that keeps a quantized weight as it came has it here. `data` is then its codes.
    quantized: Quantized | None = field(default=None, kw_only=True)

    @property
    def gated(self) -> bool:
        return self.activation is not None


class LinearOps(Protocol):
    # This is true if a norm and a residual cost less inside `linear` than in `add_norm`.
    fuses_norm_and_residual: bool
    # This is true if the inputs of an integer weight are rounded to int8, to multiply as integers.
    int8_activations: bool

    def pack(
        self,
        weight: Weight,
        bias: Tensor | None = None,
        *,
        activation: Activation | None = None,
        exact: bool = True,
    ) -> Matrix:
        """Convert an `[outputs, inputs]` weight to this back end's layout, once, at load time.

        With an `activation`, the weight is gated: it holds the gate projection's rows and then the
        up projection's.
        Unless `exact`, the back end may round the weight to fewer bits, and `embed` may refuse it.
        A quantized weight stays as small as it is.
        """

    def embed(self, token_ids: Tensor, matrix: Matrix) -> Tensor:
        """Return the tokens' rows of a packed weight, so that a tied LM head is held only once."""

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        """Return the RMSNorm of `[token, width]`."""

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """Return `residual + x`, and the RMSNorm of that sum."""

    def add_residual(
        self,
        x: Tensor,
        residual: Tensor,
        norm: Norm | None = None,
        weights: ResidualWeights | None = None,
    ) -> Tensor:
        """Return `weights.residual * residual + weights.branch * norm(x)`."""

    def scale(self, x: Tensor, factor: float, soft_cap: float | None = None) -> Tensor:
        """Return `y = factor * x`, or else `soft_cap * tanh(y / soft_cap)`.

        `x` is `[token, width]`, and may also be float32, as logits are.
        """

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        """Return `residual + matrix(norm(x))`. A gated matrix applies its activation."""

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        """Return `matrix(x)` in float32."""

    def sigmoid_gate(self, x: Tensor, gate: Tensor, residual: Tensor | None = None) -> Tensor:
        """Return `residual + x * sigmoid(gate)`. `gate` is as wide as `x`, or has one column."""
