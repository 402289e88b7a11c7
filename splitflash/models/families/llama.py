"""Describes Llama, and the models that share its architecture, such as SmolLM2."""

from splitflash.models.families.base import Family
from splitflash.models.spec import LayerSpec


class Llama(Family):
    architecture_name = "LlamaForCausalLM"
    model_type = "llama"

    def layer(self, layer_id: int) -> LayerSpec:
        attention = self.attention(rope=self.rope, window=self.layer_window(layer_id))
        return self.pre_norm_layer(attention, self.mlp())
