"""Describes SmolLM3: Llama's layer, except that some layers have no RoPE, and some may slide.

If a config lacks `no_rope_layers` or `layer_types`, transformers derives them from
`no_rope_layer_interval` and `use_sliding_window`.
"""

from splitflash.models.families.base import Family
from splitflash.models.spec import LayerSpec


class SmolLM3(Family):
    architecture_name = "SmolLM3ForCausalLM"
    model_type = "smollm3"

    def layer(self, layer_id: int) -> LayerSpec:
        rope = self.rope if self._has_rope(layer_id) else None
        attention = self.attention(rope=rope, window=self._window(layer_id))
        return self.pre_norm_layer(attention, self.mlp())

    def _has_rope(self, layer_id: int) -> bool:
        if layer_id >= len(self.config.no_rope_layers):
            raise self.unsupported("no_rope_layers")
        # In spite of its name, this list has a 1 for each layer that does have RoPE.
        return bool(self.config.no_rope_layers[layer_id])

    def _window(self, layer_id: int) -> int | None:
        if self.config.layer_types[layer_id] == "sliding_attention":
            # If these keys contradict `layer_types`, transformers fails, or gives an answer that
            # depends on its attention back end.
            for key in ("use_sliding_window", "sliding_window"):
                if not getattr(self.config, key):
                    raise self.unsupported(key)
        return self.layer_window(layer_id)
