"""A target and its DFlash drafter with random weights, which need no download.

The target is a Qwen3 or a Qwen3.5, unless its shape brings an architecture from `families`.
"""

import json
import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from splitflash.drafters.base import DrafterSpec
from splitflash.drafters.dflash import DFlashSpec
from splitflash.engine.runner.loader import load_models
from splitflash.engine.spec import EngineSpec
from splitflash.kernels.quantized import MXFP4_GROUP_SIZE, Quantized, Weight
from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.spec import (
    Architecture,
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    ModelSpec,
    NormSpec,
    RopeSpec,
)
from splitflash.models.weights import Weights

NORM_EPS = 1e-6
_ROPE_THETA = 1e6
_MASK_TOKEN_ID = 0


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int = 4


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """The sizes of the target. The drafter has the same widths, and fewer layers."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    num_layers: int
    num_draft_layers: int
    draft_block_size: int  # the anchor and the draft tokens
    # With a window, the target's layers 0, 2, 4 and so on see only so many tokens.
    sliding_window: int | None = None
    # With this, the target is a Qwen3.5. Counted from the last, only every fourth layer attends.
    delta_net: DeltaNetShape | None = None
    # With this, the target is of another family, and the widths above are only the drafter's.
    architecture: Architecture | None = None

    @property
    def aux_layer_ids(self) -> tuple[int, ...]:
        """The drafter reads the outputs of these evenly spaced layers of the target."""
        count = self.num_draft_layers
        return tuple(index * self.num_layers // count for index in range(count))


def target_spec(shape: ModelShape, dtype: str, max_model_len: int) -> ModelSpec:
    """Describe the target. It has no end token, so every answer runs to its `max_tokens`."""
    layers = tuple(_target_layer(shape, layer_id) for layer_id in range(shape.num_layers))
    return ModelSpec(
        checkpoint=Checkpoint("random weights", Path()),
        architecture=shape.architecture or _architecture(shape, layers),
        tie_word_embeddings=False,
        dtype=dtype,
        max_positions=max_model_len,
        eos_token_ids=frozenset(),
        generation_config={},
    )


def drafter_spec(shape: ModelShape) -> DrafterSpec:
    """Describe the drafter, which fills its whole draft block."""
    layers = (_qwen3_layer(shape, causal=False),) * shape.num_draft_layers
    return DFlashSpec(
        checkpoint=Checkpoint("a random drafter", Path()),
        architecture=_architecture(shape, layers),
        aux_layer_ids=shape.aux_layer_ids,
        num_draft_tokens=shape.draft_block_size - 1,
        block_size=shape.draft_block_size,
        mask_token_id=_MASK_TOKEN_ID,
        draft_vocab_size=shape.vocab_size,
    )


def _target_layer(shape: ModelShape, layer_id: int) -> LayerSpec:
    if shape.delta_net is None:
        return _qwen3_layer(shape, window=shape.sliding_window if layer_id % 2 == 0 else None)

    layer = _qwen3_layer(shape)
    mixer: AttentionSpec | DeltaNetSpec
    if (shape.num_layers - 1 - layer_id) % 4 == 0:
        mixer = replace(
            layer.attention,
            rope=plain_rope(shape.head_dim // 4),
            q_norm=_centred_norm("q_norm"),
            k_norm=_centred_norm("k_norm"),
            output_gate_name="q_proj",
        )
    else:
        norm = NormSpec(name="norm", eps=NORM_EPS)
        mixer = DeltaNetSpec(name="linear_attn", norm=norm, **asdict(shape.delta_net))
    return replace(
        layer,
        mixer_norm=_centred_norm("input_layernorm"),
        mixer=mixer,
        feed_forward_norm=_centred_norm("post_attention_layernorm"),
    )


def _centred_norm(name: str) -> NormSpec:
    return NormSpec(name=name, eps=NORM_EPS, is_centred=True)


def plain_rope(rotary_dim: int) -> RopeSpec:
    exponents = torch.arange(0, rotary_dim, 2) / rotary_dim
    return RopeSpec(inv_freq=tuple((_ROPE_THETA**-exponents).tolist()))


def _qwen3_layer(shape: ModelShape, *, window: int | None = None, causal: bool = True) -> LayerSpec:
    attention = AttentionSpec(
        name="self_attn",
        num_heads=shape.num_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        rope=plain_rope(shape.head_dim),
        q_norm=NormSpec(name="q_norm", eps=NORM_EPS),
        k_norm=NormSpec(name="k_norm", eps=NORM_EPS),
        window=window,
        causal=causal,
    )
    return LayerSpec(
        mixer_norm=NormSpec(name="input_layernorm", eps=NORM_EPS),
        mixer=attention,
        feed_forward_norm=NormSpec(name="post_attention_layernorm", eps=NORM_EPS),
        feed_forward=MlpSpec(name="mlp", intermediate_size=shape.intermediate_size),
    )


def _architecture(shape: ModelShape, layers: tuple[LayerSpec, ...]) -> Architecture:
    return Architecture(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        layers=layers,
        norm_eps=NORM_EPS,
    )


class RandomWeights(Weights):
    """Makes up every tensor that a model requires. A tensor depends only on its name and shape."""

    def stacked_experts(
        self,
        name: str,
        shape: tuple[int, int, int],
        expert_ids: range,
        *,
        is_transposed: bool = False,
    ) -> Iterator[Weight]:
        """Yield experts in MXFP4. Only gpt-oss asks for a stack here, and it is published so."""
        _, num_rows, num_inputs = shape
        for expert_id in expert_ids:
            expert = f"{name}.{expert_id}"
            codes = self._random_bytes(f"{expert}.codes", 0, 256, num_rows, num_inputs // 2)
            num_groups = num_inputs // MXFP4_GROUP_SIZE
            # These stand for 2**-4 to 2**-2, which make the weights as large as the plain ones.
            scales = self._random_bytes(f"{expert}.scales", 123, 126, num_rows, num_groups)
            factors = torch.full((num_rows,), num_inputs**-0.5, device=self.device)
            yield Quantized(
                codes, factors, scales, group=MXFP4_GROUP_SIZE, bits=4, dtype=self.dtype
            )

    def _random_bytes(self, name: str, low: int, high: int, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=torch.uint8, device=self.device)
        if self.device == "meta":
            return values
        return values.random_(low, high, generator=self._generator(name))

    def _generator(self, name: str) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))

    def _open(self, checkpoint: Checkpoint) -> None:
        """There are no files to open."""

    def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
        assert shape
        if self.device == "meta":  # such tensors have no data, and no generator
            return torch.empty(shape, dtype=self.dtype, device="meta")
        noise = torch.randn(shape, generator=self._generator(name), device=self.device)
        if name.endswith("A_log"):  # A state must decay slowly, or its errors would not last.
            return (noise - 4).to(self.dtype)
        if len(shape) == 1:  # a norm's weight, or another vector such as sinks or a gate's bias
            return (1 + noise / 8).to(self.dtype)
        # Logits stay close together, so that sampling accepts some of a random drafter's drafts.
        scale = 1 if "embed" in name else shape[-1] ** -0.5
        return (noise / 2 * scale).to(self.dtype)


def save_checkpoints(shape: ModelShape, spec: EngineSpec, target: Path, drafter: Path) -> None:
    """Write the models of `spec`, which has this shape, into two new folders that can be served.

    The target gets no tokenizer, and `shape` must be a Qwen3's without a sliding window.
    """
    assert shape.sliding_window is None and shape.delta_net is None and shape.architecture is None
    target_config = {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "dtype": spec.dtype,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "intermediate_size": shape.intermediate_size,
        "num_attention_heads": shape.num_heads,
        "num_key_value_heads": shape.num_kv_heads,
        "head_dim": shape.head_dim,
        "num_hidden_layers": shape.num_layers,
        "max_position_embeddings": spec.limits.max_model_len,
    }
    drafter_config = target_config | {
        "architectures": ["DFlashDraftModel"],
        "num_hidden_layers": shape.num_draft_layers,
        "block_size": shape.draft_block_size,
        "dflash_config": {"mask_token_id": _MASK_TOKEN_ID, "target_layer_ids": shape.aux_layer_ids},
    }
    target_tensors, drafter_tensors = _tensors_read_by(spec)
    _save_checkpoint(target, target_config, target_tensors)
    _save_checkpoint(drafter, drafter_config, drafter_tensors)


def _tensors_read_by(spec: EngineSpec) -> list[dict[str, Tensor]]:
    """Load the models on the CPU, and return what was read from each checkpoint, by name."""
    checkpoints: list[dict[str, Tensor]] = []

    class RecordedWeights(RandomWeights):
        def _open(self, checkpoint: Checkpoint) -> None:
            checkpoints.append({})

        def _read(self, name: str, shape: tuple[int, ...] | None) -> Tensor:
            return checkpoints[-1].setdefault(name, super()._read(name, shape))

    load_models(replace(spec, device="cpu"), ReferenceKernels(), RecordedWeights)
    return checkpoints


def _save_checkpoint(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    save_file(tensors, folder / "model.safetensors")
