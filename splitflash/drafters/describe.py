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
from splitflash.drafters.mtp import MtpSpec
from splitflash.drafters.small_model import SmallModelSpec
from splitflash.errors import SetupError
from splitflash.models import families as model_families
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import reporting_invalid_config
from splitflash.models.spec import ModelSpec

FAMILIES: list[type[DrafterSpec]] = [
    DFlashSpec,
    DFlash2Spec,
    DSparkSpec,
    Eagle3Spec,
    MtpSpec,
    SmallModelSpec,
]

BUNDLED = Checkpoint("the bundled drafter", Path(__file__).parent / "bundled")


def describe_mtp(target: ModelSpec) -> DrafterSpec:
    """Return the spec of the MTP layer in the target's own checkpoint."""
    with reporting_invalid_config(target.checkpoint):
        return MtpSpec.from_config(DrafterConfig(target.checkpoint, target))


def describe_drafter(checkpoint: Checkpoint, target: ModelSpec) -> DrafterSpec:
    """Return a drafter's spec. Raise `WrongTargetError` if it was made for another model."""
    with reporting_invalid_config(checkpoint):
        config = DrafterConfig(checkpoint, target)
        return _find_family(config).from_config(config)


def _find_family(config: DrafterConfig) -> type[DrafterSpec]:
    name = config.family_name
    for family in FAMILIES:
        if name == family.methods[0] or name in family.architectures:
            return family
    if config.is_speculators:
        raise config.unsupported("speculators_model_type")

    # Any other model that can be served can also draft for a larger one.
    model_names = [family.architecture_name for family in model_families.FAMILIES]
    if name in model_names:
        return SmallModelSpec
    drafter_names = [name for family in FAMILIES for name in family.architectures]
    known = ", ".join(dict.fromkeys(drafter_names + model_names))
    raise SetupError(
        f"the drafter {config.checkpoint.name} has the architecture {name}, which is not "
        f"supported. These are: {known}."
    )
