"""Describes Muse Glimmer: gated attention, and norms on both sides of each part.

Three layers in four slide. The fourth sees the whole context, and has no RoPE.
"""

from dataclasses import replace
from typing import ClassVar

from splitflash.models.families.base import Family
from splitflash.models.spec import (
    Architecture,
    AttentionSpec,
    LayerSpec,
    NormSpec,
    ResidualSpec,
    RopeSpec,
)
from splitflash.models.wrapper import Wrapper

VISION_MODULES = ("model.vision_tower", "model.vision_adapter", "model.vision_projection")


class MuseGlimmer(Family):
    architecture_name = None
    model_type = "muse_glimmer_text"
    wrapper: ClassVar[Wrapper | None] = Wrapper(
        architecture_name="MuseGlimmerForConditionalGeneration",
        model_type="muse_glimmer",
        towers=VISION_MODULES,
    )
    activation_key = "hidden_activation"

    def architecture(self) -> Architecture:
        if len(self.config.layer_rope_theta) != self.config.num_hidden_layers:
            raise self.unsupported("layer_rope_theta")
        return replace(
            super().architecture(),
            has_embedding_norm=True,
            logit_scale=self.positive("output_multiplier"),
            logit_soft_cap=self.positive("final_logit_softcapping"),
        )

    def layer(self, layer_id: int) -> LayerSpec:
        return LayerSpec(
            mixer_norm=self.centred_norm("input_layernorm"),
            mixer=self.gated_attention(layer_id),
            mixer_residual=ResidualSpec(branch_norm=self.post_norm("post_attention_layernorm")),
            feed_forward_norm=self.centred_norm("pre_feedforward_layernorm"),
            feed_forward=self.mlp(),
            feed_forward_residual=ResidualSpec(
                branch_norm=self.post_norm("post_feedforward_layernorm")
            ),
        )

    def centred_norm(self, name: str) -> NormSpec:
        """Return a norm inside a layer. Unlike these, the model's final norm is not centred."""
        return replace(self.norm(name), is_centred=True)

    def post_norm(self, name: str) -> NormSpec:
        return replace(self.centred_norm(name), eps=self.config.post_norm_eps)

    def gated_attention(self, layer_id: int) -> AttentionSpec:
        return replace(
            self.attention(rope=self._layer_rope(layer_id), window=self.layer_window(layer_id)),
            q_norm=self.bare_norm(),
            k_norm=self.bare_norm(),
            scale=self.positive("qk_scale_factor") / self.head_dim**0.5,
            output_gate_name="gate_proj",
        )

    def _layer_rope(self, layer_id: int) -> RopeSpec | None:
        theta = self.config.layer_rope_theta[layer_id]
        if not theta:
            return None
        # transformers would ignore another value, although the key says that it counts.
        if theta != self.config.rope_parameters["rope_theta"]:
            raise self.checkpoint.unsupported("layer_rope_theta", theta)
        return self.rope
