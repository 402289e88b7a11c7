"""Describes Qwen3-MoE: Qwen3's attention, with experts that a softmax chooses."""

from splitflash.models.families.base import Family
from splitflash.models.spec import LayerSpec, MoESpec


class Qwen3Moe(Family):
    architecture_name = "Qwen3MoeForCausalLM"
    model_type = "qwen3_moe"

    def layer(self, layer_id: int) -> LayerSpec:
        # This family has no `layer_types`. Either all of its layers slide, or none does.
        attention = self.attention(rope=self.rope, window=self.config.sliding_window, qk_norm=True)
        feed_forward = self._experts() if self._has_experts(layer_id) else self.mlp()
        return self.pre_norm_layer(attention, feed_forward)

    def _has_experts(self, layer_id: int) -> bool:
        config = self.config
        if not config.num_local_experts or layer_id in config.mlp_only_layers:
            return False
        return bool((layer_id + 1) % config.decoder_sparse_step == 0)

    def _experts(self) -> MoESpec:
        config = self.config
        return MoESpec(
            name="mlp",
            num_experts=config.num_local_experts,
            num_experts_per_token=self.top_k("num_experts_per_tok", config.num_local_experts),
            intermediate_size=config.moe_intermediate_size,
            renormalize=config.norm_topk_prob,
        )
