"""A target with random weights, which need no download.

It is a Qwen3 or a Qwen3.5, unless its shape brings an architecture from `families`.
"""

import zlib
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.quantized import (
    E4M3_MAX,
    MXFP4_GROUP_SIZE,
    Fp8Activations,
    Quantized,
    Weight,
    WeightFormat,
    WeightKind,
    join_nibbles,
)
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
from splitflash.models.weights import Shard, Weights

NORM_EPS = 1e-6
_ROPE_THETA = 1e6
MASK_TOKEN_ID = 0
MTP_FINAL_NORM = "mtp.norm"
# These weights end a residual branch. Without a gain, a branch would add so little to the stream
# that a wrong one could pass for rounding.
_BRANCH_OUTPUTS = ("o_proj.weight", "down_proj.weight", "w2.weight")
_BRANCH_GAIN = 4


@dataclass(frozen=True, kw_only=True)
class DeltaNetShape:
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_kernel_size: int = 4


@dataclass(frozen=True, kw_only=True)
class Storage:
    """Says what a checkpoint's tensors show, and no config does."""

    has_qkv_biases: bool = False
    has_float32_routers: bool = False
    # With this, the target's projections are FP8. So many inputs share a scale, or with 0 a row.
    fp8_group_size: int | None = None
    fp8_activations: Fp8Activations | None = None  # None is weight-only
    integer_kind: WeightKind | None = None  # With this, they are integers in groups instead.


FP8_BY_CHANNEL = Storage(fp8_group_size=0, fp8_activations=Fp8Activations())
FP8_BY_BLOCK = Storage(fp8_group_size=128, fp8_activations=Fp8Activations(group=128))
INT4_SYMMETRIC = Storage(integer_kind=WeightKind(WeightFormat.INT4, 32, has_zero_points=False))
INT4_WITH_ZERO_POINTS = Storage(
    integer_kind=WeightKind(WeightFormat.INT4, 128, has_zero_points=True)
)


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
    storage: Storage = Storage()
    drafter: str | None = "dflash"  # a key of `random_drafters.DRAFTERS`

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
        architecture=shape.architecture or stack_of(shape, layers),
        tie_word_embeddings=False,
        dtype=dtype,
        max_positions=max_model_len,
        eos_token_ids=frozenset(),
        generation_config={},
    )


def _target_layer(shape: ModelShape, layer_id: int) -> LayerSpec:
    if shape.delta_net is None:
        return qwen3_layer(shape, window=shape.sliding_window if layer_id % 2 == 0 else None)

    attends = (shape.num_layers - 1 - layer_id) % 4 == 0
    return hybrid_layer(qwen3_layer(shape), None if attends else shape.delta_net)


def hybrid_layer(layer: LayerSpec, delta_net: DeltaNetShape | None) -> LayerSpec:
    """Turn a layer of Qwen3 into one of Qwen3.5, with this delta net or else gated attention."""
    mixer: AttentionSpec | DeltaNetSpec
    if delta_net is None:
        mixer = replace(
            layer.attention,
            rope=plain_rope(layer.attention.head_dim // 4),
            q_norm=_centred_norm("q_norm"),
            k_norm=_centred_norm("k_norm"),
            output_gate_name="q_proj",
        )
    else:
        norm = NormSpec(name="norm", eps=NORM_EPS)
        mixer = DeltaNetSpec(name="linear_attn", norm=norm, **asdict(delta_net))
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


def qwen3_layer(shape: ModelShape, *, window: int | None = None, causal: bool = True) -> LayerSpec:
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


def stack_of(shape: ModelShape, layers: tuple[LayerSpec, ...]) -> Architecture:
    return Architecture(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        layers=layers,
        norm_eps=NORM_EPS,
    )


class RandomWeights(Weights):
    """Makes up every tensor that a model requires. A tensor depends only on its name and shape."""

    def __init__(self, *args: Any, storage: Storage = Storage()) -> None:
        super().__init__(*args)
        self._storage = storage

    def __contains__(self, name: object) -> bool:
        """Tell whether there is such a tensor. Models ask this only about optional ones."""
        if str(name).endswith(("q_proj.bias", "k_proj.bias", "v_proj.bias")):
            return self._storage.has_qkv_biases
        return name == f"{MTP_FINAL_NORM}.weight"

    def fingerprint(self) -> str:
        return "random"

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
                codes,
                factors,
                scales,
                group=MXFP4_GROUP_SIZE,
                format=WeightFormat.MXFP4,
                dtype=self.dtype,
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

    def _read_weight(self, module: str, outputs: Shard, inputs: Shard) -> Weight:
        weight = super()._read_weight(module, outputs, inputs)
        storage = self._storage
        # Published checkpoints leave their routers, their tables and any drafter unquantized.
        is_projection = module.startswith("model.layers.") and module.endswith("_proj")
        if not is_projection:
            return weight
        assert isinstance(weight, Tensor)
        if storage.integer_kind:
            return _to_integers(weight, storage.integer_kind)
        if storage.fp8_group_size is None:
            return weight
        return replace(_to_fp8(weight, storage.fp8_group_size), activations=storage.fp8_activations)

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
        if name.endswith(_BRANCH_OUTPUTS):
            scale *= _BRANCH_GAIN
        if self._storage.has_float32_routers and name.endswith(".gate.weight"):
            return noise / 2 * scale
        return (noise / 2 * scale).to(self.dtype)


def _to_fp8(weight: Tensor, group_size: int) -> Quantized:
    """Round a weight to E4M3, with a scale for each row or for each group of a row's inputs."""
    num_inputs = weight.shape[1]
    width = group_size or num_inputs
    groups = F.pad(weight.float(), (0, -num_inputs % width)).unflatten(1, (-1, width))
    scales = groups.abs().amax(dim=2) / E4M3_MAX
    scaled = (groups / scales[..., None]).flatten(1)[:, :num_inputs]
    codes = scaled.to(torch.float8_e4m3fn).view(torch.uint8)
    if not group_size:
        return Quantized(
            codes, scales[:, 0], None, group=0, format=WeightFormat.FP8, dtype=weight.dtype
        )
    factors = torch.ones_like(scales[:, 0])
    return Quantized(
        codes, factors, scales, group=group_size, format=WeightFormat.FP8, dtype=weight.dtype
    )


def _to_integers(weight: Tensor, kind: WeightKind) -> Quantized:
    """Round a weight to the nearest codes, with a float16 scale for each group of inputs."""
    num_inputs = weight.shape[1]
    max_code = 2**kind.format.bits - 1
    groups = F.pad(weight.float(), (0, -num_inputs % kind.group)).unflatten(1, (-1, kind.group))
    if kind.has_zero_points:
        lowest = groups.amin(dim=2).clamp(max=0)
        scales = (groups.amax(dim=2).clamp(min=0) - lowest) / max_code
        zero_points = (-lowest / scales).round()
    else:
        scales = groups.abs().amax(dim=2) / (max_code - kind.format.middle_code)
        zero_points = torch.full_like(scales, kind.format.middle_code)
    rounded = (groups / scales[..., None]).round() + zero_points[..., None]
    codes = rounded.clamp(0, max_code).byte().flatten(1)[:, :num_inputs]
    factors = scales.amax(dim=1)
    return Quantized(
        join_nibbles(codes) if kind.format is WeightFormat.INT4 else codes.contiguous(),
        factors,
        (scales / factors[:, None]).half(),
        kind.group,
        kind.format,
        dtype=weight.dtype,
        zero_points=zero_points.byte() if kind.has_zero_points else None,
    )
