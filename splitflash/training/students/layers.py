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


def make_linear(in_features: int, out_features: int, gain: float = 1.0) -> nn.Linear:
    """Return a linear layer without bias, which at first maps unit inputs to a size of `gain`."""
    layer = nn.Linear(in_features, out_features, bias=False)
    nn.init.normal_(layer.weight, std=gain * in_features**-0.5)
    return layer


def rms_normalize(x: Tensor) -> Tensor:
    """Scale the last dimension to a root mean square of 1. This is RMSNorm without a weight."""
    return F.rms_norm(x, x.shape[-1:], eps=_NORM_EPS)


class RMSNorm(nn.Module):
    """This norm computes in float32, also under autocast."""

    def __init__(self, size: int, initial_weight: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.full((size,), initial_weight))

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight, _NORM_EPS)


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
