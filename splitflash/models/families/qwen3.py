"""Describes Qwen3, which adds a norm of each query head and key head to Llama's layer."""

from splitflash.models.families.base import Family
from splitflash.models.spec import LayerSpec


class Qwen3(Family):
    architecture_name = "Qwen3ForCausalLM"
    model_type = "qwen3"

    def layer(self, layer_id: int) -> LayerSpec:
        attention = self.attention(rope=self.rope, window=self.layer_window(layer_id), qk_norm=True)
        return self.pre_norm_layer(attention, self.mlp())
