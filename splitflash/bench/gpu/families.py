"""Describes each family of targets, cut to two or three layers, at any widths.

The real families read configs with transformers, which a GPU machine may lack.
So their layers are written out again here, and a test holds the two together.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from splitflash.bench.gpu.random_model import (
    NORM_EPS,
    DeltaNetShape,
    ModelShape,
    Storage,
    hybrid_layer,
    plain_rope,
)
from splitflash.kernels.interface import Activation
from splitflash.models.spec import (
    Architecture,
    AttentionSpec,
    LatentSpec,
    LayerSpec,
    MlpSpec,
    MoESpec,
    NormSpec,
    ParallelExpertsSpec,
    ResidualSpec,
)


@dataclass(frozen=True, kw_only=True)
class FamilyShape:
    """Holds a model's family and sizes. A family ignores the sizes that it has no use for."""

    family: Callable[["FamilyShape"], Architecture]  # one of this module's functions
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of the dense MLP, and of the drafter's
    num_heads: int
    num_kv_heads: int
    head_dim: int
    sliding_window: int | None = None  # the first layer has it, and the second sees everything
    num_global_kv_heads: int = 0  # of Gemma's second layer
    num_experts: int = 0
    top_k: int = 0
    expert_size: int = 0
    latent_size: int = 0  # the width at which Muse Spark's experts work
    delta_net: DeltaNetShape | None = None
    storage: Storage = field(default_factory=Storage)

    @property
    def architecture(self) -> Architecture:
        return self.family(self)

    def with_drafter(self, draft_block_size: int) -> ModelShape:
        """Return this target with a drafter of one layer, whose heads are its first layer's."""
        architecture = self.architecture
        return ModelShape(
            vocab_size=self.vocab_size,
            hidden_size=self.hidden_size,
            intermediate_size=self.intermediate_size,
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            num_layers=len(architecture.layers),
            num_draft_layers=1,
            draft_block_size=draft_block_size,
            architecture=architecture,
            storage=self.storage,
        )


def llama(shape: FamilyShape) -> Architecture:
    """Describe Llama, and also Qwen2, which differs only in its tensors."""
    layer = _pre_norm_layer(replace(_attention(shape), window=None), _mlp(shape))
    return _architecture(shape, layer, layer)


def mistral(shape: FamilyShape) -> Architecture:
    layer = _pre_norm_layer(_attention(shape), _mlp(shape))
    return _architecture(shape, layer, layer)


def smollm3(shape: FamilyShape) -> Architecture:
    layer = llama(shape).layers[0]
    return _architecture(shape, layer, layer.with_attention(rope=None))


def qwen3_moe(shape: FamilyShape) -> Architecture:
    layer = _pre_norm_layer(_qk_normed_attention(shape), _experts(shape, "mlp"))
    return _architecture(shape, layer, layer)


def qwen3_5_moe(shape: FamilyShape) -> Architecture:
    experts = replace(
        _experts(shape, "mlp"),
        shared_expert=MlpSpec(name="shared_expert", intermediate_size=shape.expert_size),
        shared_expert_gate_name="shared_expert_gate",
    )
    base = _pre_norm_layer(_qk_normed_attention(shape), experts)
    layers = (hybrid_layer(base, shape.delta_net), hybrid_layer(base, delta_net=None))
    return replace(_architecture(shape, *layers), has_centred_norms=True)


def qwen3_next(shape: FamilyShape) -> Architecture:
    architecture = qwen3_5_moe(shape)
    recurrent, attending = architecture.layers
    fused = replace(architecture.delta_net_specs[0], has_fused_projections=True)
    return replace(architecture, layers=(replace(recurrent, mixer=fused), attending))


def glm4_moe(shape: FamilyShape) -> Architecture:
    """Its first layer is dense. So it takes a third for some experts' output to show in the KV."""
    attention = replace(_qk_normed_attention(shape), rope=plain_rope(shape.head_dim // 2))
    experts = replace(
        _experts(shape, "mlp"),
        routed_scale=2.5,
        score_bias_name="gate.e_score_correction_bias",
        shared_expert=MlpSpec(name="shared_experts", intermediate_size=shape.expert_size),
    )
    sparse = _pre_norm_layer(attention, experts)
    return _architecture(shape, _pre_norm_layer(attention, _mlp(shape)), sparse, sparse)


def muse_glimmer(shape: FamilyShape) -> Architecture:
    sliding_attention = replace(
        _attention(shape),
        q_norm=_norm(None),
        k_norm=_norm(None),
        scale=3.87 / shape.head_dim**0.5,
        output_gate_name="gate_proj",
    )
    sliding = LayerSpec(
        mixer_norm=_centred_norm("input_layernorm"),
        mixer=sliding_attention,
        mixer_residual=ResidualSpec(branch_norm=_centred_norm("post_attention_layernorm")),
        feed_forward_norm=_centred_norm("pre_feedforward_layernorm"),
        feed_forward=_mlp(shape),
        feed_forward_residual=ResidualSpec(branch_norm=_centred_norm("post_feedforward_layernorm")),
    )
    return replace(
        _architecture(shape, sliding, sliding.with_attention(window=None, rope=None)),
        has_embedding_norm=True,
        logit_scale=0.2,
        logit_soft_cap=20.0,
    )


def muse_spark(shape: FamilyShape) -> Architecture:
    def post_norm(name: str) -> NormSpec:
        return replace(_centred_norm(name), scales_input=True)

    def gated_residual(name: str, branch_norm: NormSpec) -> ResidualSpec:
        return ResidualSpec(branch_norm=branch_norm, gate_name=f"{name}.gate", gate_temperature=0.3)

    experts = replace(
        _experts(shape, "mlp"),
        router_logit_scale=0.2,
        score_bias_name="gate.e_score_correction_bias",
        latent=LatentSpec(
            size=shape.latent_size,
            input_proj_name="pre_expert_proj",
            input_norm=_centred_norm("pre_expert_norm"),
            output_proj_name="post_expert_proj",
        ),
        expert_output_norm=post_norm("experts.post_expert_norm"),
    )
    glimmer = muse_glimmer(shape)
    layers = [
        replace(
            layer.with_attention(output_norm=_norm(None)),
            mixer_residual=gated_residual("post_attention_residual_gate", _norm(None)),
            feed_forward=experts,
            feed_forward_residual=gated_residual(
                "post_feedforward_residual_gate", post_norm("post_feedforward_layernorm")
            ),
        )
        for layer in glimmer.layers
    ]
    return replace(glimmer, layers=tuple(layers))


def gemma4(shape: FamilyShape) -> Architecture:
    sliding_attention = replace(
        _attention(shape),
        q_norm=_norm("q_norm"),
        k_norm=_norm("k_norm"),
        v_norm=_norm(None),
        scale=1.0,
    )
    sliding = LayerSpec(
        mixer_norm=_norm("input_layernorm"),
        mixer=sliding_attention,
        mixer_residual=ResidualSpec(branch_norm=_norm("post_attention_layernorm")),
        feed_forward_norm=_norm("pre_feedforward_layernorm"),
        feed_forward=_mlp(shape),
        parallel_experts=_gemma_experts(shape) if shape.num_experts else None,
        feed_forward_residual=ResidualSpec(
            branch_norm=_norm("post_feedforward_layernorm"), scalar_name="layer_scalar"
        ),
    )
    full = sliding.with_attention(
        num_kv_heads=shape.num_global_kv_heads,
        head_dim=2 * shape.head_dim,
        rope=plain_rope(2 * shape.head_dim),
        values_from_keys=True,
        window=None,
    )
    return replace(
        _architecture(shape, sliding, full),
        activation=Activation.GELU_TANH,
        embedding_scale=shape.hidden_size**0.5,
        logit_soft_cap=30.0,
    )


def gpt_oss(shape: FamilyShape) -> Architecture:
    attention = replace(_attention(shape), sinks_name="sinks")
    experts = replace(_experts(shape, "mlp"), router_name="router", has_interleaved_experts=True)
    sliding = _pre_norm_layer(attention, experts)
    architecture = _architecture(shape, sliding, sliding.with_attention(window=None))
    return replace(architecture, activation=Activation.CLAMPED_SILU)


def minimax_m2(shape: FamilyShape) -> Architecture:
    attention = replace(
        _attention(shape),
        rope=plain_rope(shape.head_dim // 2),
        q_norm=_norm("q_norm"),
        k_norm=_norm("k_norm"),
        norms_span_heads=True,
        window=None,
    )
    experts = replace(
        _experts(shape, "block_sparse_moe"),
        score_bias_name="e_score_correction_bias",
        gate_up_down_names=("w1", "w3", "w2"),
    )
    layer = _pre_norm_layer(attention, experts)
    return _architecture(shape, layer, layer)


def _gemma_experts(shape: FamilyShape) -> ParallelExpertsSpec:
    experts = replace(
        _experts(shape, name=""),
        router_name="router.proj",
        router_norm=replace(_norm("router"), weight_name="scale"),
        router_logit_scale=shape.hidden_size**-0.5,
        expert_scales_name="router.per_expert_scale",
    )
    return ParallelExpertsSpec(
        input_norm=_norm("pre_feedforward_layernorm_2"),
        experts=experts,
        output_norm=_norm("post_feedforward_layernorm_2"),
        mlp_output_norm=_norm("post_feedforward_layernorm_1"),
    )


def _norm(name: str | None) -> NormSpec:
    return NormSpec(name=name, eps=NORM_EPS)


def _centred_norm(name: str) -> NormSpec:
    return replace(_norm(name), is_centred=True)


def _attention(shape: FamilyShape) -> AttentionSpec:
    return AttentionSpec(
        name="self_attn",
        num_heads=shape.num_heads,
        num_kv_heads=shape.num_kv_heads,
        head_dim=shape.head_dim,
        rope=plain_rope(shape.head_dim),
        window=shape.sliding_window,
    )


def _qk_normed_attention(shape: FamilyShape) -> AttentionSpec:
    return replace(_attention(shape), q_norm=_norm("q_norm"), k_norm=_norm("k_norm"), window=None)


def _mlp(shape: FamilyShape) -> MlpSpec:
    return MlpSpec(name="mlp", intermediate_size=shape.intermediate_size)


def _experts(shape: FamilyShape, name: str) -> MoESpec:
    return MoESpec(
        name=name,
        num_experts=shape.num_experts,
        num_experts_per_token=shape.top_k,
        intermediate_size=shape.expert_size,
        renormalize=True,
    )


def _pre_norm_layer(attention: AttentionSpec, feed_forward: MlpSpec | MoESpec) -> LayerSpec:
    return LayerSpec(
        mixer_norm=_norm("input_layernorm"),
        mixer=attention,
        feed_forward_norm=_norm("post_attention_layernorm"),
        feed_forward=feed_forward,
    )


def _architecture(shape: FamilyShape, *layers: LayerSpec) -> Architecture:
    return Architecture(
        vocab_size=shape.vocab_size,
        hidden_size=shape.hidden_size,
        layers=layers,
        norm_eps=NORM_EPS,
    )
