"""Reads the configs of drafters that are made for one family of models, a file for each.

Each is DFlash or DSpark under other keys, or with the layers of its target. These modules import
transformers, so workers never import them.
"""

from splitflash.drafters.config import DrafterConfig
from splitflash.drafters.formats.gemma4_dspark import Gemma4DSparkConfig
from splitflash.drafters.formats.muse_glimmer_assistant import MuseGlimmerAssistantConfig
from splitflash.drafters.formats.muse_spark_dspark import MuseSparkDSparkConfig

FORMATS: dict[str, type[DrafterConfig]] = {  # by the name in a config's `architectures`
    "Gemma4DSparkModel": Gemma4DSparkConfig,
    "MuseGlimmerAssistantModel": MuseGlimmerAssistantConfig,
    "MuseSparkDSparkModel": MuseSparkDSparkConfig,
}
