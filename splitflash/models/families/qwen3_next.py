"""Describes Qwen3-Next, which has Qwen3.5-MoE's maths, but stores its projections fused."""

from dataclasses import replace

from splitflash.models.families.qwen3_5_moe import Qwen3_5Moe
from splitflash.models.spec import DeltaNetSpec, MlpSpec, MoESpec


class Qwen3Next(Qwen3_5Moe):
    architecture_name = "Qwen3NextForCausalLM"
    model_type = "qwen3_next"
    wrapper = None

    def delta_net(self) -> DeltaNetSpec:
        return replace(super().delta_net(), has_fused_projections=True)

    def feed_forward(self, layer_id: int) -> MlpSpec | MoESpec:
        config = self.config
        is_dense = not config.num_experts or layer_id in config.mlp_only_layers
        if is_dense or (layer_id + 1) % config.decoder_sparse_step:
            return self.mlp()
        return self.experts(renormalize=config.norm_topk_prob)
