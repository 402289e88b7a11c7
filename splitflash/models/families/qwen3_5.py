"""Describes Qwen3.5 and its successors: three gated delta nets to each gated attention."""

from dataclasses import replace
from typing import ClassVar

from splitflash.models.families.base import Family
from splitflash.models.spec import (
    AttentionSpec,
    DeltaNetSpec,
    LayerSpec,
    MlpSpec,
    MoESpec,
    MtpLayerSpec,
    NormSpec,
)
from splitflash.models.wrapper import Wrapper


class Qwen3_5(Family):
    architecture_name = "Qwen3_5ForCausalLM"
    model_type = "qwen3_5_text"
    wrapper: ClassVar[Wrapper | None] = Wrapper(
        architecture_name="Qwen3_5ForConditionalGeneration",
        model_type="qwen3_5",
        towers=("model.visual",),
    )
    has_partial_rope = True  # text has one position on all axes of mRoPE, which makes it plain RoPE
    has_centred_norms = True

    def layer(self, layer_id: int) -> LayerSpec:
        return self.pre_norm_layer(self.mixer(layer_id), self.feed_forward(layer_id))

    def mtp_layers(self) -> tuple[MtpLayerSpec, ...]:
        # transformers knows neither key. Qwen3-Next's config has neither, and vLLM then takes 1.
        num_layers = getattr(self.config, "num_nextn_predict_layers", 1)
        num_layers = getattr(self.config, "mtp_num_hidden_layers", num_layers)
        return tuple(
            MtpLayerSpec(
                module="mtp",
                embedding_norm=self.norm("mtp.pre_fc_norm_embedding"),
                hidden_norm=self.norm("mtp.pre_fc_norm_hidden"),
                input_proj_name="mtp.fc",
                decoder_name=f"mtp.layers.{layer_id}",
                decoder=self.pre_norm_layer(self.gated_attention(), self.feed_forward(layer_id)),
                final_norm=self.norm("mtp.norm"),
            )
            for layer_id in range(num_layers or 0)
        )

    def feed_forward(self, layer_id: int) -> MlpSpec | MoESpec:
        return self.mlp()

    def mixer(self, layer_id: int) -> AttentionSpec | DeltaNetSpec:
        if "full_attention" not in self.config.layer_types:  # the engine needs a layer with KV
            raise self.unsupported("layer_types")
        layer_type = self.config.layer_types[layer_id]
        if layer_type == "linear_attention":
            return self.delta_net()
        if layer_type == "full_attention":
            return self.gated_attention()
        raise self.checkpoint.unsupported("layer_types", layer_type)

    def gated_attention(self) -> AttentionSpec:
        self.refuse_unless("attn_output_gate", True)
        attention = self.attention(rope=self.rope, window=None, qk_norm=True)
        return replace(attention, output_gate_name="q_proj")

    def delta_net(self) -> DeltaNetSpec:
        config = self.config
        self.refuse_unless("output_gate_type", "silu", "swish")  # two names for one function
        if config.linear_num_key_heads < 1:
            raise self.unsupported("linear_num_key_heads")
        if config.linear_num_value_heads % config.linear_num_key_heads:
            raise self.unsupported("linear_num_value_heads")
        if config.linear_conv_kernel_dim < 2:
            raise self.unsupported("linear_conv_kernel_dim")
        return DeltaNetSpec(
            name="linear_attn",
            num_key_heads=config.linear_num_key_heads,
            num_value_heads=config.linear_num_value_heads,
            key_dim=config.linear_key_head_dim,
            value_dim=config.linear_value_head_dim,
            conv_kernel_size=config.linear_conv_kernel_dim,
            norm=NormSpec(name="norm", eps=config.rms_norm_eps),  # the only one that is not centred
        )
