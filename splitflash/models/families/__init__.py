"""Lists the model families. Each is one file that turns a published config into layer specs."""

from splitflash.models.families.base import Family
from splitflash.models.families.gemma4 import Gemma4, Gemma4Unified
from splitflash.models.families.glm4_moe import Glm4Moe
from splitflash.models.families.gpt_oss import GptOss
from splitflash.models.families.llama import Llama
from splitflash.models.families.minimax_m2 import MiniMaxM2
from splitflash.models.families.mistral import Mistral
from splitflash.models.families.muse_glimmer import MuseGlimmer
from splitflash.models.families.muse_spark import MuseSpark
from splitflash.models.families.qwen2 import Qwen2
from splitflash.models.families.qwen3 import Qwen3
from splitflash.models.families.qwen3_5 import Qwen3_5
from splitflash.models.families.qwen3_5_moe import Qwen3_5Moe
from splitflash.models.families.qwen3_moe import Qwen3Moe
from splitflash.models.families.qwen3_next import Qwen3Next
from splitflash.models.families.smollm3 import SmolLM3

FAMILIES: list[type[Family]] = [
    Llama,
    Mistral,
    SmolLM3,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen3_5,
    Qwen3_5Moe,
    Glm4Moe,
    MuseGlimmer,
    MuseSpark,
    Gemma4,
    Gemma4Unified,
    GptOss,
    MiniMaxM2,
]

# These architectures are often asked for, so their refusal says what is missing.
MISSING_PARTS = {
    "DeepseekV2ForCausalLM": "latent attention (MLA)",
    "DeepseekV3ForCausalLM": "latent attention (MLA)",
    "DeepseekV32ForCausalLM": "latent attention (MLA) and sparse attention",
    "KimiK25ForConditionalGeneration": "latent attention (MLA)",
    "GlmMoeDsaForCausalLM": "latent attention (MLA) and sparse attention",
    "MiniMaxM3SparseForConditionalGeneration": "sparse attention",
}


def find_family(name: str) -> type[Family] | None:
    """Return the family that a config's `architectures` entry, or its `model_type`, names."""
    for family in FAMILIES:
        if name in (family.architecture_name, family.model_type):
            return family
        if family.is_wrapped_as(name):
            return family
    return None


def architecture_names() -> list[str]:
    """Return every `architectures` entry that can be served."""
    names = []
    for family in FAMILIES:
        if family.architecture_name:
            names.append(family.architecture_name)
        if family.wrapper:
            names.append(family.wrapper.architecture_name)
    return names
