"""Adds a branch's output to the residual stream, with any norm, gate or scalar on the way."""

import torch
from torch import Tensor

from splitflash.kernels.interface import ResidualWeights
from splitflash.models.layers.norm import load_optional_norm
from splitflash.models.spec import ResidualSpec
from splitflash.models.weights import Weights

_MIN_SQUARED_STREAM_WEIGHT = 1e-3  # so that no gate shuts the stream off


class Residual:
    def __init__(self, spec: ResidualSpec, weights: Weights, prefix: str, size: int) -> None:
        self.kernels = weights.kernels
        self.branch_norm = load_optional_norm(spec.branch_norm, weights, prefix, size)
        self.weights = _load_residual_weights(spec, weights, prefix, size)

    def __call__(self, stream: Tensor, branch: Tensor) -> Tensor:
        return self.kernels.add_residual(branch, stream, self.branch_norm, self.weights)


def _load_residual_weights(
    spec: ResidualSpec, weights: Weights, prefix: str, size: int
) -> ResidualWeights | None:
    """Fold the gate and the scalar into one weight for each channel of each term."""
    if spec.gate_name is None and spec.scalar_name is None:
        return None
    stream_weight = branch_weight = torch.ones(size, device=weights.device)
    if spec.gate_name:
        gate = weights.tensor(f"{prefix}.{spec.gate_name}", size, dtype=torch.float32)
        logits = gate / spec.gate_temperature
        branch_weight = logits.sigmoid()
        # This is 1 - b², in a form that stays precise where b is near 1.
        squared_stream_weight = (-logits).sigmoid() * (1 + branch_weight)
        stream_weight = squared_stream_weight.clamp(min=_MIN_SQUARED_STREAM_WEIGHT).sqrt()
    if spec.scalar_name:
        scalar = weights.tensor(f"{prefix}.{spec.scalar_name}", 1, dtype=torch.float32)
        stream_weight = stream_weight * scalar
        branch_weight = branch_weight * scalar
    return ResidualWeights(residual=stream_weight, branch=branch_weight)
