"""Defines what a model family provides, and reads the config keys that families have in common.

transformers fills in a config's defaults and computes the variants of RoPE. It is slow to import,
so workers are sent finished specs and never import this package.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import torch
from transformers import AutoConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from splitflash.errors import SetupError
from splitflash.kernels.interface import Activation
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.quantization.parse import read_quantization_config
from splitflash.models.spec import (
    Architecture,
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    ModuleNames,
    MoESpec,
    MtpLayerSpec,
    NormSpec,
    RopeSpec,
)
from splitflash.models.wrapper import Wrapper

# `dynamic` departs from `default` only past max_position_embeddings, where we do not serve.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3", "proportional")
_ACTIVATIONS = {"silu": Activation.SILU, "gelu_pytorch_tanh": Activation.GELU_TANH}


class Family(ABC):
    """Reads one checkpoint's config. A subclass says what each layer is made of.

    A family has no forward pass. It either follows a key that changes the maths, or raises
    `self.unsupported(key)`.
    """

    # This is as in a config's `architectures`. A family that exists only in its wrapper has none.
    architecture_name: ClassVar[str | None]
    model_type: ClassVar[str]
    names: ClassVar[ModuleNames] = ModuleNames()
    wrapper: ClassVar[Wrapper | None] = None  # the multimodal class that it is also published in
    has_partial_rope: ClassVar[bool] = False  # it follows `partial_rotary_factor`
    has_centred_norms: ClassVar[bool] = False  # its norms multiply by 1 + weight
    has_mxfp4: ClassVar[bool] = False  # its experts may be in MXFP4
    activation_key: ClassVar[str] = "hidden_act"
    default_dtype: ClassVar[str] = "float32"  # for a config that names none

    def __init__(self, checkpoint: Checkpoint, raw_config: dict[str, Any]) -> None:
        self.checkpoint = checkpoint
        # The class comes from transformers itself, so no code that a checkpoint names ever runs.
        left_out = ("model_type", "quantization_config")
        keys = {key: value for key, value in raw_config.items() if key not in left_out}
        self.config = AutoConfig.for_model(self.model_type, **keys)

    @classmethod
    def is_wrapped_as(cls, name: object) -> bool:
        """Tell whether an `architectures` entry, or a `model_type`, names this family's wrapper."""
        wrapper = cls.wrapper
        return wrapper is not None and name in (wrapper.architecture_name, wrapper.model_type)

    @abstractmethod
    def layer(self, layer_id: int) -> LayerSpec:
        """Return the spec of one of the model's layers."""

    def mtp_layers(self) -> tuple[MtpLayerSpec, ...]:
        """Return the layers for multi-token prediction, which only a drafter runs."""
        return ()

    def architecture(self) -> Architecture:
        config = self.config
        quantization = read_quantization_config(self.checkpoint)
        if quantization and quantization.has_mxfp4_experts and not self.has_mxfp4:
            raise self.checkpoint.unsupported("quant_method", "mxfp4")
        return Architecture(
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            layers=tuple(self.layer(layer_id) for layer_id in range(config.num_hidden_layers)),
            norm_eps=config.rms_norm_eps,
            has_centred_norms=self.has_centred_norms,
            activation=self.activation(),
            quant_group_size=quantization.group_size if quantization else 1,
        )

    def activation(self) -> Activation:
        name = getattr(self.config, self.activation_key)
        if name not in _ACTIVATIONS:
            raise self.unsupported(self.activation_key)
        return _ACTIVATIONS[name]

    def max_positions(self) -> int:
        """Return the longest sequence that the model takes."""
        max_positions: int = self.config.max_position_embeddings
        rope = self._rope_parameters
        # Qwen's advice for YaRN leaves max_position_embeddings at the length before scaling.
        if rope.get("rope_type") == "yarn" and rope.get("factor"):
            scaled_length = int(rope["original_max_position_embeddings"] * rope["factor"])
            return max(max_positions, scaled_length)
        return max_positions

    def unsupported(self, key: str) -> SetupError:
        """Return the error that refuses this key's value."""
        return self.checkpoint.unsupported(key, getattr(self.config, key))

    def refuse_unless(self, key: str, *followed_values: object) -> None:
        """Refuse any other value of a key. The key may be missing, or null."""
        if getattr(self.config, key, None) not in (None, *followed_values):
            raise self.unsupported(key)

    def positive(self, key: str) -> float:
        """Return a key's number, and refuse any that is not above zero."""
        value = getattr(self.config, key)
        if not isinstance(value, int | float) or not value > 0:
            raise self.unsupported(key)
        return float(value)

    def top_k(self, key: str, num_experts: int) -> int:
        """Return how many experts a token chooses, and refuse a number that it cannot."""
        top_k = getattr(self.config, key)
        if not isinstance(top_k, int) or not 0 < top_k <= num_experts:
            raise self.unsupported(key)
        return top_k

    # The rest are building blocks for `layer`. They use Llama's config keys and module names.

    def pre_norm_layer(
        self, mixer: AttentionSpec | DeltaNetSpec, feed_forward: MlpSpec | MoESpec
    ) -> LayerSpec:
        return LayerSpec(
            mixer_norm=self.norm("input_layernorm"),
            mixer=mixer,
            feed_forward_norm=self.norm("post_attention_layernorm"),
            feed_forward=feed_forward,
        )

    def norm(self, name: str) -> NormSpec:
        return NormSpec(name=name, eps=self.config.rms_norm_eps, is_centred=self.has_centred_norms)

    def bare_norm(self) -> NormSpec:
        return NormSpec(name=None, eps=self.config.rms_norm_eps)

    def mlp(self) -> MlpSpec:
        return MlpSpec(name="mlp", intermediate_size=self.config.intermediate_size)

    def attention(
        self, *, rope: RopeSpec | None, window: int | None, qk_norm: bool = False
    ) -> AttentionSpec:
        if window is not None and window < 1:
            raise self.unsupported("sliding_window")
        return AttentionSpec(
            name="self_attn",
            num_heads=self.config.num_attention_heads,
            num_kv_heads=self.config.num_key_value_heads,
            head_dim=self.head_dim,
            rope=rope,
            q_norm=self.norm("q_norm") if qk_norm else None,
            k_norm=self.norm("k_norm") if qk_norm else None,
            window=window,
        )

    def layer_window(self, layer_id: int) -> int | None:
        """Return `sliding_window` if `layer_types` says that this layer slides, or else None."""
        layer_types = getattr(self.config, "layer_types", None)
        if not layer_types or layer_types[layer_id] == "full_attention":
            return None
        if layer_types[layer_id] != "sliding_attention":
            raise self.checkpoint.unsupported("layer_types", layer_types[layer_id])
        window: int | None = self.config.sliding_window
        if window is not None and window < 1:
            raise self.unsupported("sliding_window")
        return window

    @property
    def head_dim(self) -> int:
        config = self.config
        default: int = config.hidden_size // config.num_attention_heads
        return getattr(config, "head_dim", None) or default

    @cached_property
    def rope(self) -> RopeSpec:
        return self.rope_from(self._rope_parameters, self.head_dim)

    def rope_from(
        self, parameters: dict[str, Any], head_dim: int, layer_type: str | None = None
    ) -> RopeSpec:
        """Return a variant of RoPE. `layer_type` is for a config that has one for each type."""
        rope_type = parameters["rope_type"]
        if rope_type not in _ROPE_TYPES:
            raise self.checkpoint.unsupported("rope_type", rope_type)
        rotary_fraction = parameters.get("partial_rotary_factor") or 1
        # `proportional` pairs up the whole head, and gives the other pairs a frequency of 0.
        may_be_partial = self.has_partial_rope or rope_type == "proportional"
        if rotary_fraction != 1 and not (may_be_partial and 0 < rotary_fraction < 1):
            raise self.checkpoint.unsupported("partial_rotary_factor", rotary_fraction)

        if rope_type == "default":
            rotary_dim = int(head_dim * rotary_fraction)
            exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
            inv_freq = 1.0 / parameters["rope_theta"] ** exponents
            return RopeSpec(inv_freq=tuple(inv_freq.tolist()))
        compute_rope = ROPE_INIT_FUNCTIONS[rope_type]
        inv_freq, attention_factor = compute_rope(self.config, layer_type=layer_type)
        return RopeSpec(inv_freq=tuple(inv_freq.tolist()), attention_factor=float(attention_factor))

    @property
    def _rope_parameters(self) -> dict[str, Any]:
        return dict(self.config.rope_parameters or {})
