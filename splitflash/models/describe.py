"""Reads a checkpoint's config into a spec, and refuses by name what we would compute wrongly.

Defaults and RoPE variants come from transformers. It is slow to import, so workers are sent the
finished spec and never import this module.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.quantization import read_scheme
from splitflash.models.spec import Architecture, AttentionSpec, ModelSpec, MoESpec

_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    "Glm4MoeForCausalLM": "glm4_moe",
}
_DTYPES = ("bfloat16", "float16", "float32")
# `dynamic` departs from `default` only past max_position_embeddings, where we do not serve.
_ROPE_TYPES = ("default", "linear", "dynamic", "yarn", "llama3")


@contextmanager
def reading_config(checkpoint: Checkpoint) -> Iterator[None]:
    """A config may hold a value of any type under any key, and transformers raises many types."""
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"{checkpoint.name}: config.json is not valid: {error}") from None


def describe_model(checkpoint: Checkpoint) -> ModelSpec:
    with reading_config(checkpoint):
        return _describe_model(checkpoint)


def _describe_model(checkpoint: Checkpoint) -> ModelSpec:
    raw = checkpoint.json("config.json")
    name = (raw.get("architectures") or [raw.get("model_type")])[0]
    family = _FAMILIES.get(name, name)
    if family not in _FAMILIES.values():
        raise SetupError(
            f"{checkpoint.name} has the architecture {name}, which is not supported. "
            f"These are: {', '.join(_FAMILIES)}."
        )
    config = parse_config(family, raw)
    layers = tuple(AttentionSpec(window=window) for window in layer_windows(config))
    dtype = str(config.dtype).removeprefix("torch.")
    generation = checkpoint.json("generation_config.json")
    eos = generation.get("eos_token_id", raw.get("eos_token_id"))
    return ModelSpec(
        checkpoint=checkpoint,
        architecture=describe_architecture(checkpoint, config, layers),
        tied_head=config.tie_word_embeddings,
        dtype=dtype if dtype in _DTYPES else "float32",
        max_positions=_max_positions(config),
        eos_token_ids=frozenset([eos] if isinstance(eos, int) else eos or []),
        generation=generation,
    )


def parse_config(family: str, raw: dict[str, Any]) -> PreTrainedConfig:
    """Fill in the family's defaults. No code that the checkpoint names is ever run."""
    own = {k: v for k, v in raw.items() if k not in ("model_type", "quantization_config")}
    return AutoConfig.for_model(family, **own)


def layer_windows(config: PreTrainedConfig) -> list[int | None]:
    if config.model_type == "qwen3_moe":  # all of its layers slide, or none
        return [config.sliding_window] * config.num_hidden_layers
    kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
    return [config.sliding_window if kind == "sliding_attention" else None for kind in kinds]


def describe_architecture(
    checkpoint: Checkpoint, config: PreTrainedConfig, layers: tuple[AttentionSpec, ...]
) -> Architecture:
    rope: dict[str, Any] = dict(config.rope_parameters or {})
    if config.hidden_act != "silu":
        raise unsupported(checkpoint, "hidden_act", config.hidden_act)
    if rope["rope_type"] not in _ROPE_TYPES:
        raise unsupported(checkpoint, "rope_type", rope["rope_type"])
    glm, scheme = config.model_type == "glm4_moe", read_scheme(checkpoint)
    if (share := rope.get("partial_rotary_factor") or 1) != 1 and not (glm and 0 < share < 1):
        raise unsupported(checkpoint, "partial_rotary_factor", share)
    heads = config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    if rope["rope_type"] == "default":
        rotated = int(head_dim * share)
        exponents = torch.arange(0, rotated, 2, dtype=torch.float32) / rotated
        frequencies, scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    return Architecture(
        vocab_size=config.vocab_size,
        hidden_size=config.hidden_size,
        intermediate_size=config.intermediate_size,
        num_heads=heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        norm_eps=config.rms_norm_eps,
        qk_norm=config.use_qk_norm if glm else config.model_type in ("qwen3", "qwen3_moe"),
        layers=layers,
        rope_frequencies=tuple(frequencies.tolist()),
        rope_scale=float(scale),
        mixture=_describe_mixture(checkpoint, config),
        scale_group=scheme.group if scheme else 1,
    )


def _describe_mixture(checkpoint: Checkpoint, config: PreTrainedConfig) -> MoESpec | None:
    if config.model_type not in ("qwen3_moe", "glm4_moe") or not config.num_local_experts:
        return None
    depth, experts = config.num_hidden_layers, config.num_local_experts
    shape = experts, config.num_experts_per_tok, config.moe_intermediate_size, config.norm_topk_prob
    if config.model_type == "qwen3_moe":
        sparse = range(config.decoder_sparse_step - 1, depth, config.decoder_sparse_step)
        mixture = MoESpec(tuple(i for i in sparse if i not in config.mlp_only_layers), *shape)
    else:
        mixture = MoESpec(
            tuple(range(config.first_k_dense_replace, depth)),
            *shape,
            shared_size=config.moe_intermediate_size * config.n_shared_experts,
            biased=True,
            scale=float(config.routed_scaling_factor),
            groups=config.n_group,
            groups_chosen=config.topk_group,
        )
    groups = mixture.groups
    if groups != 1 and not (0 < 2 * groups <= experts and experts % groups == 0):
        raise unsupported(checkpoint, "n_group", groups)
    if not 0 < mixture.groups_chosen <= groups:
        raise unsupported(checkpoint, "topk_group", mixture.groups_chosen)
    if not 0 < mixture.chosen <= experts // groups * mixture.groups_chosen:
        raise unsupported(checkpoint, "num_experts_per_tok", mixture.chosen)
    return mixture


def unsupported(checkpoint: Checkpoint, key: str, value: object) -> SetupError:
    return SetupError(f"{checkpoint.name} sets {key} to {value!r}, which is not supported")


def _max_positions(config: PreTrainedConfig) -> int:
    """Qwen's advice for YaRN leaves max_position_embeddings at the unstretched length."""
    rope: dict[str, Any] = dict(config.rope_parameters or {})
    stretched = 0
    if rope["rope_type"] == "yarn" and rope.get("factor"):
        stretched = int(rope["original_max_position_embeddings"] * rope["factor"])
    return max(config.max_position_embeddings, stretched)
