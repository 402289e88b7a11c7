"""Reads Meta's drafter for Muse Glimmer, which is a DFlash whose draft block is never causal."""

from typing import Any

from transformers import AutoConfig

from splitflash.drafters.block_format import BlockFormat
from splitflash.drafters.config import DrafterConfig


class MuseGlimmerAssistantConfig(DrafterConfig):
    block_format = BlockFormat(fc_name="encoder.fc", hidden_norm_name="encoder.output_norm_enc")

    @property
    def family_name(self) -> str:
        return "dflash"

    def translate(self) -> dict[str, Any]:
        keys = {key: value for key, value in self.raw.items() if key != "model_type"}
        with_defaults = AutoConfig.for_model("muse_glimmer_assistant", **keys).to_dict()
        target = self.target.architecture
        return {
            # It has no LM head of its own, so its logits are made as the target's are.
            "vocab_size": target.vocab_size,
            "output_multiplier": target.logit_scale,
            "final_logit_softcapping": target.logit_soft_cap,
            **with_defaults,
            "is_causal": False,
            "use_sliding_window": True,
            # In transformers, this class also sees a key that is exactly `sliding_window` away.
            "sliding_window": with_defaults["sliding_window"] + 1,
        }
