"""Reads DeepSpec's DSpark for Gemma 4, which is made of Gemma's dense, full-attention layers."""

from dataclasses import replace

from splitflash.drafters.block_format import BlockFormat
from splitflash.drafters.config import DrafterConfig
from splitflash.models.families.gemma4 import Gemma4
from splitflash.models.spec import Architecture


class Gemma4DSparkConfig(DrafterConfig):
    """Reads a copy of the target's text config, to which DSpark's keys have been added."""

    block_format = BlockFormat(last_aux_layer_is_normed=False)

    @property
    def family_name(self) -> str:
        return "dspark"

    def block_architecture(self, *, sliding_window_non_causal: bool) -> Architecture:
        self.refuse_unless("enable_moe_block", False)
        # DeepSpec would run a sliding layer as a full one, and vLLM would not.
        if set(self.require("layer_types")) != {"full_attention"}:
            raise self.unsupported("layer_types")
        architecture = self.architecture_of(Gemma4)
        causal = self.get_flag("is_causal", "causal", default=False)
        layers = tuple(layer.with_attention(causal=causal) for layer in architecture.layers)
        return replace(architecture, layers=layers)
