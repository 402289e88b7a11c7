"""Describes Muse Spark: Glimmer's attention, with gated residuals and narrow, latent experts."""

from dataclasses import replace
from typing import ClassVar

from splitflash.models.families.muse_glimmer import VISION_MODULES, MuseGlimmer
from splitflash.models.spec import LatentSpec, LayerSpec, MlpSpec, MoESpec, NormSpec, ResidualSpec
from splitflash.models.wrapper import Wrapper


class MuseSpark(MuseGlimmer):
    model_type = "muse_spark_text"
    wrapper: ClassVar[Wrapper | None] = Wrapper(
        architecture_name="MuseSparkForConditionalGeneration",
        model_type="muse_spark",
        towers=(*VISION_MODULES, "model.audio_tower"),
    )
    activation_key = "hidden_act"

    def layer(self, layer_id: int) -> LayerSpec:
        return LayerSpec(
            mixer_norm=self.centred_norm("input_layernorm"),
            mixer=replace(self.gated_attention(layer_id), output_norm=self.bare_norm()),
            mixer_residual=self._gated_residual(
                "post_attention_residual_gate", NormSpec(name=None, eps=self.config.post_norm_eps)
            ),
            feed_forward_norm=self.centred_norm("pre_feedforward_layernorm"),
            feed_forward=self._feed_forward(layer_id),
            feed_forward_residual=self._gated_residual(
                "post_feedforward_residual_gate", self.post_norm("post_feedforward_layernorm")
            ),
        )

    def post_norm(self, name: str) -> NormSpec:
        return replace(super().post_norm(name), scales_input=True)

    def _gated_residual(self, name: str, branch_norm: NormSpec) -> ResidualSpec:
        return ResidualSpec(
            branch_norm=branch_norm,
            gate_name=f"{name}.gate",
            gate_temperature=self.positive("residual_gate_temperature"),
        )

    def _feed_forward(self, layer_id: int) -> MlpSpec | MoESpec:
        config = self.config
        if config.mlp_layer_types[layer_id] != "sparse":
            return self.mlp()
        self.refuse_unless("num_shared_experts", 0)  # transformers does not read this key
        return MoESpec(
            name="mlp",
            num_experts=config.num_local_experts,
            num_experts_per_token=self.top_k("num_experts_per_tok", config.num_local_experts),
            intermediate_size=config.moe_intermediate_size,
            renormalize=True,
            routed_scale=float(config.routed_scaling_factor),
            router_logit_scale=self.positive("output_multiplier"),
            score_bias_name="gate.e_score_correction_bias",
            latent=LatentSpec(
                size=config.moe_hidden_size,
                input_proj_name="pre_expert_proj",
                input_norm=self.centred_norm("pre_expert_norm"),
                output_proj_name="post_expert_proj",
            ),
            expert_output_norm=self.post_norm("experts.post_expert_norm"),
        )
