"""The families, and the way from a checkpoint to its family's spec."""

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
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import reading_config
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
    with reading_config(target.checkpoint):
        return MtpSpec.describe(DrafterConfig(target.checkpoint, target))


def describe_drafter(checkpoint: Checkpoint, target: ModelSpec) -> DrafterSpec:
    with reading_config(checkpoint):
        config = DrafterConfig(checkpoint, target)
        for family in FAMILIES:
            if config.kind in (family.methods[0], *family.architectures):
                return family.describe(config)
        if config.speculators:
            raise config.refusal("speculators_model_type")
        known = ", ".join(name for family in FAMILIES for name in family.architectures)
        raise SetupError(
            f"the drafter {checkpoint.name} has the architecture {config.kind}, which is not "
            f"supported. These are: {known}."
        )
