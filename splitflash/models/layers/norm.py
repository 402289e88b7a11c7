"""Loads the RMSNorm that a spec describes."""

from splitflash.kernels.interface import Norm
from splitflash.models.spec import NormSpec
from splitflash.models.weights import Weights


def load_norm(spec: NormSpec, weights: Weights, prefix: str, size: int) -> Norm:
    """Load one of the norms that the module `prefix` holds."""
    if spec.name is None:
        return weights.bare_norm(size, spec.eps)
    weight = weights.tensor(f"{prefix}.{spec.name}.{spec.weight_name}", size)
    return Norm(weight, spec.eps, spec.is_centred, spec.scales_input)


def load_optional_norm(
    spec: NormSpec | None, weights: Weights, prefix: str, size: int
) -> Norm | None:
    return None if spec is None else load_norm(spec, weights, prefix, size)
