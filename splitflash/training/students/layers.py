"""These are the simple parts of a student's decoder layer, in plain torch. They follow Qwen3."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.models.spec import ModelSpec

_NORM_EPS = 1e-6
# Projections that write to the residual stream start small, so a new layer changes it little.
RESIDUAL_INIT_GAIN = 0.1

# With so large a base most dimensions barely rotate, and can match text at any distance.
_ROPE_THETA = 1e12
_MAX_HEAD_DIM = 128
_MAX_KV_HEADS = 8


@dataclass(frozen=True)
class DecoderConfig:
    """These are the sizes of a student's decoder layers."""

    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope_theta: float

    def to_hf_config(self, target: ModelSpec) -> dict[str, Any]:
        """Return the keys that describe these layers in a Hugging Face config.json."""
        return {
            "model_type": "qwen3",
            "vocab_size": target.architecture.vocab_size,
            "hidden_size": self.hidden_size,
            "intermediate_size": self.intermediate_size,
            "num_hidden_layers": self.num_layers,
            "num_attention_heads": self.num_heads,
            "num_key_value_heads": self.num_kv_heads,
            "head_dim": self.head_dim,
            "hidden_act": "silu",
            "rms_norm_eps": _NORM_EPS,
            "max_position_embeddings": target.max_positions,
            "rope_parameters": {"rope_type": "default", "rope_theta": self.rope_theta},
            "tie_word_embeddings": False,
        }


def paired_heads_config(hidden_size: int, num_layers: int, intermediate_size: int) -> DecoderConfig:
    """Return layers with two query heads for each KV head, as the initial circuits need."""
    half_hidden_size = hidden_size // 16 * 8  # rounded down to a multiple of 8
    head_dim = min(_MAX_HEAD_DIM, half_hidden_size)
    num_kv_heads = min(_MAX_KV_HEADS, hidden_size // head_dim)
    return DecoderConfig(
        num_layers=num_layers,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_heads=2 * num_kv_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        rope_theta=_ROPE_THETA,
    )


def make_linear(in_features: int, out_features: int, gain: float = 1.0) -> nn.Linear:
    """Return a linear layer without bias, which at first maps unit inputs to a size of `gain`."""
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.normal_(layer.weight, std=gain * in_features**-0.5)
    return layer


def rms_normalize(x: Tensor) -> Tensor:
    """Scale the last dimension to a root mean square of 1. This is RMSNorm without a weight."""
    return F.rms_norm(x, x.shape[-1:], eps=_NORM_EPS)


def to_compute_dtype(x: Tensor) -> Tensor:
    """Cast to autocast's dtype, if it is on. Autocast itself casts only the inputs of products."""
    device_type = x.device.type
    if torch.is_autocast_enabled(device_type):
        return x.to(torch.get_autocast_dtype(device_type))
    return x


class _RMSNormFunction(torch.autograd.Function):
    """This is RMSNorm in few passes over its input. On a CPU, torch's own takes many more."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        mean_squares = (x * x).sum(dim=-1, keepdim=True).float() / x.shape[-1]
        scales = (mean_squares + _NORM_EPS).rsqrt().to(x.dtype)
        normalized = x * scales
        weight = weight.to(x.dtype)
        ctx.save_for_backward(normalized, scales, weight)
        return normalized * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        normalized, scales, weight = ctx.saved_tensors
        products = (gradient * normalized).flatten(0, -2)
        projections = (products @ weight).view_as(scales) / len(weight)
        x_gradient = (gradient * weight).sub_(normalized * projections).mul_(scales)
        return x_gradient, products.sum(dim=0).float()


class RMSNorm(nn.Module):
    """This norm computes in the dtype of its input."""

    def __init__(self, size: int, initial_weight: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), initial_weight))

    def forward(self, x: Tensor) -> Tensor:
        return _RMSNormFunction.apply(x, self.weight)


class MLP(nn.Module):
    """This is the usual gated feed-forward network, with SiLU."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.gate_proj = make_linear(config.hidden_size, config.intermediate_size)
        self.up_proj = make_linear(config.hidden_size, config.intermediate_size)
        self.down_proj = make_linear(
            config.intermediate_size, config.hidden_size, gain=RESIDUAL_INIT_GAIN
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
