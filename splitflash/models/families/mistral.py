"""Describes Mistral: Llama's layer, with a sliding window if the config has one."""

from splitflash.models.families.base import Family
from splitflash.models.spec import LayerSpec


class Mistral(Family):
    architecture_name = "MistralForCausalLM"
    model_type = "mistral"

    def layer(self, layer_id: int) -> LayerSpec:
        attention = self.attention(rope=self.rope, window=self._window(layer_id))
        return self.pre_norm_layer(attention, self.mlp())

    def _window(self, layer_id: int) -> int | None:
        # transformers takes a Mistral with `layer_types` for a Ministral: only some layers slide.
        if getattr(self.config, "layer_types", None):
            return self.layer_window(layer_id)
        # Otherwise they all do. A missing key means 4096, and only null means no window.
        window: int | None = self.config.sliding_window
        return window
