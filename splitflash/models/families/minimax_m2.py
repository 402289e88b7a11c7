"""Describes MiniMax-M2: QK norms across all heads, partial RoPE, and sigmoid-routed experts."""

from dataclasses import replace

from splitflash.models.families.base import Family
from splitflash.models.spec import Architecture, LayerSpec, MoESpec


class MiniMaxM2(Family):
    architecture_name = "MiniMaxM2ForCausalLM"
    model_type = "minimax_m2"
    has_partial_rope = True  # transformers derives the fraction from `rotary_dim`

    def architecture(self) -> Architecture:
        # Published configs have these keys, and transformers reads none of them.
        if set(getattr(self.config, "attn_type_list", None) or ()) - {1}:  # 1 is full attention
            raise self.unsupported("attn_type_list")
        self.refuse_unless("sliding_window")
        self.refuse_unless("use_qk_norm", True)
        self.refuse_unless("qk_norm_type", "per_layer")
        self.refuse_unless("scoring_func", "sigmoid")
        self.refuse_unless("use_routing_bias", True)
        self.refuse_unless("shared_intermediate_size", 0)
        return super().architecture()

    def layer(self, layer_id: int) -> LayerSpec:
        config = self.config
        attention = self.attention(rope=self.rope, window=None, qk_norm=True)
        experts = MoESpec(
            name="block_sparse_moe",
            num_experts=config.num_local_experts,
            num_experts_per_token=self.top_k("num_experts_per_tok", config.num_local_experts),
            intermediate_size=config.intermediate_size,
            renormalize=True,
            score_bias_name="e_score_correction_bias",
            gate_up_down_names=("w1", "w3", "w2"),
        )
        return self.pre_norm_layer(replace(attention, norms_span_heads=True), experts)
