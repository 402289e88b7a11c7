"""Finds the model and each role's drafter that the settings name."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import close_session

from splitflash.config.schema import Config, Role, RoleName, Speculative
from splitflash.drafters.base import DrafterSpec
from splitflash.drafters.config import MisfitError
from splitflash.drafters.describe import BUNDLED, FAMILIES, describe_drafter, describe_mtp
from splitflash.drafters.mtp import MtpSpec
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.models.spec import ModelSpec
from splitflash.router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Models:
    target: ModelSpec
    drafters: dict[RoleName, DrafterSpec]  # of the roles that have one

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.target.checkpoint.tokenizer_folder())

    @cached_property
    def vocabulary(self) -> Vocabulary:
        eos = self.target.eos_token_ids or self.tokenizer.eos_token_ids
        size = self.target.architecture.vocab_size
        return Vocabulary(self.tokenizer.to_json(), size, tuple(sorted(eos)))

    def download(self) -> None:
        self.target.checkpoint.tokenizer_folder()
        self.target.checkpoint.weight_files()
        for drafter in self.drafters.values():
            drafter.checkpoint.weight_files()
        close_session()  # a server needs no open connection to the hub


def find_models(config: Config) -> Models:
    """Reads configs only, so that a refusal comes before any large download."""
    target = describe_model(Checkpoint.find(config.model, config.revision))
    drafters = {
        role: drafter
        for role in config.roles
        if (drafter := _find_drafter(config.role(role), target))
    }
    if "decode" not in drafters and config.role("decode").speculative.model is None:
        ranks = config.decode.tensor_parallel
        own = "num_nextn_predict_layers" in target.checkpoint.json("config.json")
        log.warning(
            "There is no speculation: the bundled drafter was not made for %s. %s",
            config.model + f" on {ranks} ranks" * (ranks > 1),
            "For its MTP layer, use --draft mtp." if own else "Name its drafter with --draft.",
        )
    return Models(target, drafters)


def _describe(role: Role, target: ModelSpec) -> DrafterSpec | None:
    name, method = role.speculative.model, (role.speculative.method or "").lower()
    wants_mtp = method in MtpSpec.methods and name in (None, target.checkpoint.name)
    if wants_mtp or (name == "mtp" and not Path(name).is_dir()):
        return describe_mtp(target)
    if name:
        return describe_drafter(Checkpoint.find(name), target)
    try:
        drafter = describe_drafter(BUNDLED, target)
    except MisfitError:
        return None
    return None if drafter.architecture.obstacle(role.tensor_parallel) else drafter


def _find_drafter(role: Role, target: ModelSpec) -> DrafterSpec | None:
    if (settings := role.speculative).model == "none":
        return None
    _check_method(settings, drafter := _describe(role, target))
    if drafter is None:
        return None
    checkpoint = drafter.checkpoint
    if (
        drafter.block_size
        and (drafts := settings.num_speculative_tokens or 0) > drafter.num_draft_tokens
    ):
        raise SetupError(
            f"speculative.num_speculative_tokens is {drafts}, but {checkpoint.name} drafts at most "
            f"{drafter.num_draft_tokens} tokens a step. Lower it, or leave it unset."
        )
    return drafter.with_window(settings.window) if settings.window else drafter


def _check_method(settings: Speculative, drafter: DrafterSpec | None) -> None:
    """The checkpoint decides. A method that it contradicts is a sign of the wrong checkpoint."""
    if settings.method is None:
        return
    method = settings.method.lower()
    if not any(method in family.methods for family in FAMILIES):
        known = ", ".join(family.methods[0] for family in FAMILIES)
        raise SetupError(f"the method {settings.method!r} is not supported. These are: {known}.")
    if settings.model and drafter and method not in drafter.methods:
        raise SetupError(
            f"speculative.method is {settings.method}, but {settings.model} is of the family "
            f"{drafter.methods[0]}. Name another drafter, or leave the method out."
        )
