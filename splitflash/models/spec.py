"""Describes a model as plain data: all that is known about it before its weights load.

A model is a list of layers, and a layer is made of parts. Each part's spec has its options and its
`name`, which is the checkpoint's name for that module, relative to the module that holds it.
"""

from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Self

from splitflash.kernels.interface import Activation
from splitflash.models.checkpoint import Checkpoint


@dataclass(frozen=True, kw_only=True)
class NormSpec:
    """Describes an RMSNorm."""

    name: str | None  # a bare norm has no weight, and so no name
    eps: float
    is_centred: bool = False  # it multiplies by 1 + weight
    scales_input: bool = False  # it multiplies before it normalizes, and not after
    weight_name: str = "weight"


@dataclass(frozen=True, kw_only=True)
class RopeSpec:
    """Describes rotary position embeddings, with any scaling of the context already applied."""

    inv_freq: tuple[float, ...]  # one for each pair of a head's dimensions that is rotated
    attention_factor: float = 1.0  # multiplies the cosines and sines, as YaRN asks


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """Describes grouped-query attention, with the modules `q_proj` to `o_proj`."""

    name: str
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RopeSpec | None  # without it, the layer has no position encoding (NoPE)
    # The checkpoint's RoPE pairs neighbouring rows of Q and K, and not a head's two halves.
    has_interleaved_rope: bool = False
    q_norm: NormSpec | None = None  # these two apply to each head, before RoPE
    k_norm: NormSpec | None = None
    norms_span_heads: bool = False  # those two apply to all of a token's heads together instead
    v_norm: NormSpec | None = None  # it applies to each head
    values_from_keys: bool = False  # there is no `v_proj`, and V starts from `k_proj`'s output
    window: int | None = None  # a query attends only to keys that are less than this far away
    causal: bool = True
    scale: float | None = None  # it multiplies q·k, in place of head_dim**-0.5
    sinks_name: str | None = None  # this tensor has each head's extra logit for the softmax
    output_norm: NormSpec | None = None  # it applies to each head's output, before any gate
    # The sigmoid of this module's output scales the heads' outputs. If it is `q_proj`, that module
    # gives each head's query and then its gate.
    output_gate_name: str | None = None

    def local_shape(self, world_size: int) -> tuple[int, int, int]:
        """Return one rank's number of query heads, its number of KV heads, and their size."""
        num_kv_heads = max(1, self.num_kv_heads // world_size)
        return self.num_heads // world_size, num_kv_heads, self.head_dim

    def find_indivisible(self, world_size: int, quant_group_size: int) -> str | None:
        if self.num_heads % world_size:
            return f"{self.num_heads} heads"
        # Ranks may outnumber the KV heads. Each head is then replicated equally often.
        if self.num_kv_heads % world_size and world_size % self.num_kv_heads:
            return f"{self.num_kv_heads} KV heads"
        num_local_inputs = self.num_heads // world_size * self.head_dim  # of `o_proj`
        if world_size > 1 and num_local_inputs % quant_group_size:
            return f"heads at a multiple of its scales' {quant_group_size} inputs"
        return None


@dataclass(frozen=True, kw_only=True)
class DeltaNetSpec:
    """Describes a gated delta net, which is linear attention with a state of fixed size."""

    name: str
    num_key_heads: int
    num_value_heads: int  # a multiple of the key heads
    key_dim: int
    value_dim: int
    conv_kernel_size: int
    norm: NormSpec  # of each value head's output
    # The checkpoint has `in_proj_qkvz` and `in_proj_ba`, whose outputs are grouped by key head.
    # Otherwise it has `in_proj_qkv`, `in_proj_z`, `in_proj_b` and `in_proj_a`.
    has_fused_projections: bool = False

    @property
    def channels_per_key_head(self) -> int:
        """The convolution has so many channels for a key head's q and k, and its heads of v."""
        return 2 * self.key_dim + self.num_value_heads // self.num_key_heads * self.value_dim

    def find_indivisible(self, world_size: int, quant_group_size: int) -> str | None:
        if self.num_key_heads % world_size:
            return f"{self.num_key_heads} key heads of linear attention"
        num_local_inputs = self.num_value_heads // world_size * self.value_dim  # of `out_proj`
        if world_size > 1 and num_local_inputs % quant_group_size:
            return f"heads at a multiple of its scales' {quant_group_size} inputs"
        return None


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """Describes a gated MLP, with the modules `gate_proj`, `up_proj` and `down_proj`."""

    name: str
    intermediate_size: int

    def find_indivisible(self, world_size: int, quant_group_size: int) -> str | None:
        # The ranks' slices may differ in size, but none may be empty.
        if self.intermediate_size <= (world_size - 1) * quant_group_size:
            return f"MLP of {self.intermediate_size}"
        return None


@dataclass(frozen=True, kw_only=True)
class LatentSpec:
    """Describes the way to and from experts that work at another width than the model's."""

    size: int
    input_proj_name: str
    input_norm: NormSpec  # it follows that projection
    output_proj_name: str


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """Describes a router, and gated MLPs in the module `experts`."""

    name: str  # it is empty if the layer itself holds these modules
    num_experts: int
    num_experts_per_token: int
    intermediate_size: int  # of one expert
    renormalize: bool  # the chosen experts' weights add up to 1, before `routed_scale`
    routed_scale: float = 1.0
    router_name: str = "gate"
    router_norm: NormSpec | None = None  # the router reads the stream through a norm of its own
    router_logit_scale: float = 1.0
    expert_scales_name: str | None = None  # this tensor has a factor for each expert's weight
    # With this tensor, scores are sigmoids and not a softmax. It is added only for the choice.
    score_bias_name: str | None = None
    # The experts form groups of equal size, and a token chooses only within its best groups.
    num_groups: int = 1
    num_groups_per_token: int = 1
    shared_expert: MlpSpec | None = None  # every token passes through it as well
    # This module has one output, whose sigmoid scales the shared expert's.
    shared_expert_gate_name: str | None = None
    latent: LatentSpec | None = None
    expert_output_norm: NormSpec | None = None  # it applies before the outputs are weighted
    # A checkpoint that has a module for each expert gives its projections these names.
    gate_up_down_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    # The stacked tensors are gpt-oss's: transposed, with gate and up in turn, and with biases.
    has_interleaved_experts: bool = False

    def find_indivisible(self, world_size: int, quant_group_size: int) -> str | None:
        if self.num_experts % world_size:
            return f"{self.num_experts} experts"
        if self.latent and self.latent.size <= (world_size - 1) * quant_group_size:
            return f"experts' width of {self.latent.size}"
        if self.shared_expert:
            return self.shared_expert.find_indivisible(world_size, quant_group_size)
        return None


@dataclass(frozen=True, kw_only=True)
class ParallelExpertsSpec:
    """Describes experts that run beside a layer's MLP. The two outputs are normed, and added."""

    input_norm: NormSpec
    experts: MoESpec
    output_norm: NormSpec
    mlp_output_norm: NormSpec


@dataclass(frozen=True, kw_only=True)
class ResidualSpec:
    """Describes a residual sum that is more than `stream + branch`."""

    branch_norm: NormSpec | None = None
    # With this tensor, the sum is a * stream + b * branch, by channel.
    # Here b = sigmoid(gate / gate_temperature), and a² + b² = 1.
    gate_name: str | None = None
    gate_temperature: float = 1.0
    scalar_name: str | None = None  # this tensor is one number, which multiplies the sum


@dataclass(frozen=True, kw_only=True)
class LayerSpec:
    """Describes a decoder layer: `x += mixer(norm(x))`, and then `x += feed_forward(norm(x))`."""

    mixer_norm: NormSpec
    mixer: AttentionSpec | DeltaNetSpec  # the part through which tokens read each other
    mixer_residual: ResidualSpec = ResidualSpec()
    feed_forward_norm: NormSpec
    feed_forward: MlpSpec | MoESpec
    parallel_experts: ParallelExpertsSpec | None = None
    feed_forward_residual: ResidualSpec = ResidualSpec()

    @property
    def parts(self) -> list[AttentionSpec | DeltaNetSpec | MlpSpec | MoESpec]:
        """Return the parts that ranks split among themselves."""
        if self.parallel_experts:
            return [self.mixer, self.feed_forward, self.parallel_experts.experts]
        return [self.mixer, self.feed_forward]

    @property
    def is_pre_norm_only(self) -> bool:
        """Tell whether each part's output is added to the stream as it is, as in Llama."""
        has_plain_sums = self.mixer_residual == self.feed_forward_residual == ResidualSpec()
        return has_plain_sums and self.parallel_experts is None

    @property
    def attention(self) -> AttentionSpec:
        """Return the mixer of a layer that is known to attend, as all a drafter's layers do."""
        assert isinstance(self.mixer, AttentionSpec)
        return self.mixer

    def with_attention(self, **options: Any) -> Self:
        """Return a copy whose attention has these options changed."""
        return replace(self, mixer=replace(self.attention, **options))


@dataclass(frozen=True, kw_only=True)
class MtpLayerSpec:
    """Describes a layer for multi-token prediction. Its names are whole, and not relative.

    It computes `final_norm(decoder(input_proj([embedding_norm(token), hidden_norm(state)])))`.
    """

    module: str  # all of the layer's tensors are under this name
    embedding_norm: NormSpec
    hidden_norm: NormSpec
    input_proj_name: str
    decoder_name: str
    decoder: LayerSpec
    final_norm: NormSpec
    # The layer shares the model's embedding and LM head. A checkpoint may save them again here.
    table_copy_names: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """Describes the stack of layers of a model or a drafter."""

    vocab_size: int
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    norm_eps: float  # of the norms outside the layers
    has_centred_norms: bool = False  # the norms outside the layers multiply by 1 + weight
    activation: Activation = Activation.SILU  # of every MLP and expert
    embedding_scale: float = 1.0
    has_embedding_norm: bool = False  # it is a bare one
    logit_scale: float = 1.0
    logit_soft_cap: float | None = None  # scaled logits become cap * tanh(logit / cap)
    quant_group_size: int = 1  # so many inputs of a quantized matrix share a scale

    @property
    def attention_specs(self) -> dict[int, AttentionSpec]:
        """Return the mixers that keep KV, by layer id."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {layer_id: mixer for layer_id, mixer in mixers if isinstance(mixer, AttentionSpec)}

    @property
    def delta_net_specs(self) -> dict[int, DeltaNetSpec]:
        """Return the mixers that keep a recurrent state, by layer id."""
        mixers = enumerate(layer.mixer for layer in self.layers)
        return {layer_id: mixer for layer_id, mixer in mixers if isinstance(mixer, DeltaNetSpec)}

    @property
    def window(self) -> int | None:
        """Return the longest window of any attention, or None if one sees all of the context."""
        windows = []
        for attention in self.attention_specs.values():
            if attention.window is None:
                return None
            windows.append(attention.window)
        return max(windows)

    @property
    def has_experts(self) -> bool:
        return any(isinstance(part, MoESpec) for layer in self.layers for part in layer.parts)

    def with_window(self, window: int) -> Self:
        """Return a copy in which every layer has this sliding window."""
        layers = tuple(layer.with_attention(window=window) for layer in self.layers)
        return replace(self, layers=layers)

    def find_indivisible(self, world_size: int) -> str | None:
        """Name something that so many ranks cannot split, as in "4 heads", or return None."""
        for layer in self.layers:
            for part in layer.parts:
                if problem := part.find_indivisible(world_size, self.quant_group_size):
                    return problem
        return None


@dataclass(frozen=True, kw_only=True)
class ModuleNames:
    """Holds the checkpoint's names for a model's top-level modules. The defaults are Llama's."""

    embedding: str = "model.embed_tokens"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    lm_head: str = "lm_head"

    def layer(self, layer_id: int) -> str:
        return f"{self.layers}.{layer_id}"


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """Describes a whole language model. Workers are sent this, and never parse a model's config."""

    checkpoint: Checkpoint
    architecture: Architecture
    tie_word_embeddings: bool
    dtype: str
    max_positions: int
    eos_token_ids: frozenset[int]
    generation_config: dict[str, Any]  # the defaults that its authors give for sampling
    names: ModuleNames = ModuleNames()
    wrapper_names: ModuleNames | None = None  # of the family's multimodal class, if it has one
    # The checkpoint may hold these layers for multi-token prediction.
    mtp_layers: tuple[MtpLayerSpec, ...] = ()

    @property
    def may_have_mtp_layer(self) -> bool:
        """Tell whether the config has an MTP layer, and no index shows that it was left out."""
        if not self.mtp_layers:
            return False
        return not self.checkpoint.index_rules_out(f"{self.mtp_layers[0].final_norm.name}.weight")

    def as_stored(self, tensor_names: Container[str]) -> Self:
        """Return the spec with the names that the checkpoint's tensors really have.

        transformers saves a model that it took out of its wrapper with a flat config, but under
        the wrapper's names. So only the tensors tell.
        """
        if self.wrapper_names and f"{self.wrapper_names.final_norm}.weight" in tensor_names:
            return replace(self, names=self.wrapper_names)
        return self
