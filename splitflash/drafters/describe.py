"""Lists the drafter families, and turns a checkpoint's config into its family's spec.

This module imports transformers, so workers never import it.
"""

from pathlib import Path

from splitflash.drafters.base import DrafterSpec
from splitflash.drafters.config import DrafterConfig
from splitflash.drafters.dflash import DFlashSpec
from splitflash.drafters.dflash2 import DFlash2Spec
from splitflash.drafters.dspark import DSparkSpec
from splitflash.drafters.eagle3 import Eagle3Spec
from splitflash.drafters.formats import FORMATS
from splitflash.drafters.mtp import MtpSpec
from splitflash.drafters.small_model import SmallModelSpec
from splitflash.errors import SetupError
from splitflash.models import families as model_families
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import architecture_name, reporting_invalid_config
from splitflash.models.spec import ModelSpec

FAMILIES: list[type[DrafterSpec]] = [
    DFlashSpec,
    DFlash2Spec,
    DSparkSpec,
    Eagle3Spec,
    MtpSpec,
    SmallModelSpec,
]

# Exporters give the class `DFlashDraftModel` to every family that is built on DFlash, and tell them
# apart by the key `projector_type`. We lack the heads of its other values, such as Domino's.
_FAMILY_OF_PROJECTOR_TYPE: dict[str, type[DrafterSpec]] = {
    "dflash": DFlashSpec,
    "dflash2": DFlash2Spec,
    "dspark": DSparkSpec,
}

_GEMMA4_MTP_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")

_BUNDLED_FOLDER = Path(__file__).parent / "bundled"
BUNDLED_DFLASH = Checkpoint("the bundled DFlash 2", _BUNDLED_FOLDER / "dflash2")
BUNDLED_EAGLE3 = Checkpoint("the bundled EAGLE-3", _BUNDLED_FOLDER / "eagle3")


def describe_mtp(target: ModelSpec) -> DrafterSpec:
    """Return the spec of the MTP layer in the target's own checkpoint."""
    with reporting_invalid_config(target.checkpoint):
        return MtpSpec.from_config(DrafterConfig(target.checkpoint, target))


def describe_drafter(checkpoint: Checkpoint, target: ModelSpec) -> DrafterSpec:
    """Return a drafter's spec. Raise `WrongTargetError` if it was made for another model."""
    with reporting_invalid_config(checkpoint):
        name = architecture_name(checkpoint.json("config.json"))
        config = FORMATS.get(name, DrafterConfig)(checkpoint, target)
        family = _find_family(config)
        spec = family.from_config(config)
        if family not in (MtpSpec, SmallModelSpec):  # their configs are those of whole models
            config.check_unread_keys()
        return spec


def _find_family(config: DrafterConfig) -> type[DrafterSpec]:
    if config.checkpoint.folder == config.target.checkpoint.folder and config.target.mtp_layers:
        return MtpSpec
    name = config.family_name
    if (model_type := config.get("model_type")) in _GEMMA4_MTP_TYPES:
        raise SetupError(
            f"{config.checkpoint.name} is a {model_type}, Gemma 4's MTP drafter, which is not "
            "supported: it attends to the target's own KV. Use a DFlash, DSpark or EAGLE-3 drafter."
        )
    projector_type = config.get("projector_type", "dflash")
    if projector_type not in _FAMILY_OF_PROJECTOR_TYPE:
        raise config.unsupported("projector_type")
    for family in FAMILIES:
        if name == family.methods[0] or name in family.architectures:
            return _FAMILY_OF_PROJECTOR_TYPE[projector_type] if family is DFlashSpec else family
    if config.is_speculators:
        raise config.unsupported("speculators_model_type")

    # Any other model that can be served can also draft for a larger one.
    model_names = model_families.architecture_names()
    if name in model_names:
        return SmallModelSpec
    drafter_names = [name for family in FAMILIES for name in family.architectures]
    known = ", ".join(dict.fromkeys([*drafter_names, *FORMATS, *model_names]))
    raise SetupError(
        f"the drafter {config.checkpoint.name} has the architecture {name}, which is not "
        f"supported. These are: {known}."
    )
