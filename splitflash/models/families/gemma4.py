"""Describes Gemma 4: norms on both sides of each part, and experts beside the MLP in some models.

Five layers in six slide. The sixth sees the whole context, with other heads and another RoPE.
"""

from dataclasses import replace
from typing import ClassVar

from splitflash.models.families.base import Family
from splitflash.models.spec import (
    Architecture,
    AttentionSpec,
    LayerSpec,
    MoESpec,
    ParallelExpertsSpec,
    ResidualSpec,
)
from splitflash.models.wrapper import Wrapper

_EMBEDDERS = ("model.embed_vision", "model.embed_audio")


class Gemma4(Family):
    architecture_name = "Gemma4ForCausalLM"
    model_type = "gemma4_text"
    wrapper: ClassVar[Wrapper | None] = Wrapper(
        architecture_name="Gemma4ForConditionalGeneration",
        model_type="gemma4",
        towers=(*_EMBEDDERS, "model.vision_tower", "model.audio_tower"),
    )
    activation_key = "hidden_activation"

    def architecture(self) -> Architecture:
        # The small models, E2B and E4B, set these two.
        self.refuse_unless("hidden_size_per_layer_input", 0)
        self.refuse_unless("num_kv_shared_layers", 0)
        self.refuse_unless("use_bidirectional_attention", "vision")  # text stays causal with that
        soft_cap = None
        if self.config.final_logit_softcapping is not None:
            soft_cap = self.positive("final_logit_softcapping")
        return replace(
            super().architecture(),
            embedding_scale=self.config.hidden_size**0.5,
            logit_soft_cap=soft_cap,
        )

    def layer(self, layer_id: int) -> LayerSpec:
        has_experts = getattr(self.config, "enable_moe_block", False)
        return LayerSpec(
            mixer_norm=self.norm("input_layernorm"),
            mixer=self._attention(layer_id),
            mixer_residual=ResidualSpec(branch_norm=self.norm("post_attention_layernorm")),
            feed_forward_norm=self.norm("pre_feedforward_layernorm"),
            feed_forward=self.mlp(),
            parallel_experts=self._parallel_experts() if has_experts else None,
            feed_forward_residual=ResidualSpec(
                branch_norm=self.norm("post_feedforward_layernorm"), scalar_name="layer_scalar"
            ),
        )

    def _attention(self, layer_id: int) -> AttentionSpec:
        config = self.config
        # transformers makes this from `global_head_dim` and `num_global_key_value_heads`.
        layer_config = config.per_layer_config[layer_id]
        layer_type = config.layer_types[layer_id]
        window = self.layer_window(layer_id)
        return AttentionSpec(
            name="self_attn",
            num_heads=config.num_attention_heads,
            num_kv_heads=layer_config.num_key_value_heads,
            head_dim=layer_config.head_dim,
            rope=self.rope_from(
                config.rope_parameters[layer_type], layer_config.head_dim, layer_type
            ),
            q_norm=self.norm("q_norm"),
            k_norm=self.norm("k_norm"),
            v_norm=self.bare_norm(),
            values_from_keys=config.attention_k_eq_v and window is None,
            window=window,
            scale=1.0,
        )

    def _parallel_experts(self) -> ParallelExpertsSpec:
        config = self.config
        num_experts = int(self.positive("num_experts"))
        experts = MoESpec(
            name="",
            num_experts=num_experts,
            num_experts_per_token=self.top_k("top_k_experts", num_experts),
            intermediate_size=int(self.positive("moe_intermediate_size")),
            renormalize=True,
            router_name="router.proj",
            router_norm=replace(self.norm("router"), weight_name="scale"),
            router_logit_scale=config.hidden_size**-0.5,
            expert_scales_name="router.per_expert_scale",
        )
        return ParallelExpertsSpec(
            input_norm=self.norm("pre_feedforward_layernorm_2"),
            experts=experts,
            output_norm=self.norm("post_feedforward_layernorm_2"),
            mlp_output_norm=self.norm("post_feedforward_layernorm_1"),
        )


class Gemma4Unified(Gemma4):
    """Is the same language model. Images and sound enter it without towers of their own."""

    architecture_name = "Gemma4UnifiedForCausalLM"
    model_type = "gemma4_unified_text"
    wrapper: ClassVar[Wrapper | None] = Wrapper(
        architecture_name="Gemma4UnifiedForConditionalGeneration",
        model_type="gemma4_unified",
        towers=(*_EMBEDDERS, "model.vision_embedder"),
    )
