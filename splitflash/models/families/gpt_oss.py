"""Describes gpt-oss: attention with sinks, and experts with biases and a clamped activation."""

from dataclasses import replace

from splitflash.kernels.interface import CLAMPED_SILU_ALPHA, CLAMPED_SILU_LIMIT, Activation
from splitflash.models.families.base import Family
from splitflash.models.spec import LayerSpec, MoESpec


class GptOss(Family):
    architecture_name = "GptOssForCausalLM"
    model_type = "gpt_oss"
    has_mxfp4 = True
    default_dtype = "bfloat16"  # the published configs name none

    def activation(self) -> Activation:
        self.refuse_unless("hidden_act", "silu")
        self.refuse_unless("swiglu_alpha", CLAMPED_SILU_ALPHA)
        self.refuse_unless("swiglu_limit", CLAMPED_SILU_LIMIT)
        return Activation.CLAMPED_SILU

    def layer(self, layer_id: int) -> LayerSpec:
        config = self.config
        attention = self.attention(rope=self.rope, window=self.layer_window(layer_id))
        experts = MoESpec(
            name="mlp",
            num_experts=config.num_local_experts,
            num_experts_per_token=self.top_k("num_experts_per_tok", config.num_local_experts),
            intermediate_size=config.intermediate_size,
            renormalize=True,  # this equals gpt-oss's softmax over only the chosen logits
            router_name="router",
            has_interleaved_experts=True,
        )
        return self.pre_norm_layer(replace(attention, sinks_name="sinks"), experts)
