"""Finds the target model that the settings name, and each role's drafter."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from huggingface_hub import close_session

from splitflash.assembly.lookups import LOOKUP_METHOD, max_lookup_tokens, names_only_lookups
from splitflash.config.chat_template import read_chat_template
from splitflash.config.schema import Config, Role, RoleName, Speculative
from splitflash.drafters.base import DrafterSpec
from splitflash.drafters.config import WrongTargetError
from splitflash.drafters.describe import (
    BUNDLED_DFLASH,
    BUNDLED_EAGLE3,
    FAMILIES,
    describe_drafter,
    describe_mtp,
)
from splitflash.drafters.eagle3 import Eagle3Spec
from splitflash.drafters.mtp import MtpSpec
from splitflash.engine.sampling.grammar import Vocabulary
from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.models.spec import Architecture, ModelSpec
from splitflash.router.text.chat_template import ChatSettings
from splitflash.router.text.tokenizer import Tokenizer

log = logging.getLogger(__name__)

_BUNDLED_BY_NAME = {"dflash": BUNDLED_DFLASH, "dflash2": BUNDLED_DFLASH, "eagle3": BUNDLED_EAGLE3}


@dataclass(frozen=True)
class Models:
    target: ModelSpec
    drafters: dict[RoleName, DrafterSpec]  # of the roles that have one
    chat_settings: ChatSettings | None = None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.target.checkpoint.tokenizer_folder(), self.chat_settings)

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = self.target.architecture.vocab_size
        # A chat model's end of turn is often named in only one of its files.
        eos_token_ids = self.target.eos_token_ids | self.tokenizer.eos_token_ids
        return Vocabulary(
            tokenizer_json=self.tokenizer.to_json(),
            size=size,
            eos_token_ids=tuple(sorted(each for each in eos_token_ids if 0 <= each < size)),
        )

    def architectures(self, role: RoleName) -> dict[str, Architecture]:
        """Return the models that a role runs, as `target` and, if it has a drafter, `draft`."""
        architectures = {"target": self.target.architecture}
        if role in self.drafters:
            architectures["draft"] = self.drafters[role].architecture
        return architectures

    def download(self) -> None:
        """Fetch the tokenizer and all weights, unless they are on this host already."""
        self.target.checkpoint.tokenizer_folder()
        self.target.checkpoint.weight_files()
        for drafter in self.drafters.values():
            drafter.checkpoint.weight_files()
        close_session()  # a server needs no open connection to the hub


def find_models(config: Config) -> Models:
    """Describe the models from their configs, so that a refusal comes before any large download."""
    chat_settings = ChatSettings(
        template=read_chat_template(config.chat_template),
        tool_format=config.router.tool_format,
        default_variables=config.chat_template_kwargs,
    )
    target = describe_model(Checkpoint.find(config.model, config.revision))
    _warn_of_no_generation_config(target.checkpoint)
    default = _choose_default_drafter(config, target)
    drafters = {}
    for role in config.roles:
        if drafter := _find_drafter(config.role(role), target, default):
            drafters[role] = drafter
    settings = config.role("decode").speculative
    if "decode" not in drafters and settings.model is None and not names_only_lookups(settings):
        _warn_of_no_drafter(config, target)
    return Models(target, drafters, chat_settings)


def _warn_of_no_generation_config(checkpoint: Checkpoint) -> None:
    # Only the hub's list of files can show that the model's authors gave none.
    if checkpoint.hub_files or checkpoint.has_file("generation_config.json"):
        return
    if checkpoint.commit:
        place, advice = "the local cache", "start once online, without HF_HUB_OFFLINE"
    else:
        place, advice = "its folder", "copy it there"
    log.warning(
        "%s has no generation_config.json in %s, so its sampling defaults and some of its stop "
        "tokens may be missing. If the model has that file, %s.",
        checkpoint.name,
        place,
        advice,
    )


def _warn_of_no_drafter(config: Config, target: ModelSpec) -> None:
    model = config.model
    if config.decode.tensor_parallel > 1:
        model += f" on {config.decode.tensor_parallel} ranks"
    advice = "Name its drafter with --draft."
    if target.may_have_mtp_layer:
        advice = "For its MTP layer, use --draft mtp."
    effect = "There is no speculation"
    if max_lookup_tokens(config.role("decode").speculative, has_drafter=False):
        effect = "Drafts are only looked up in each request's own text"
    log.warning("%s: the bundled drafters were not made for %s. %s", effect, model, advice)


def _find_drafter(role: Role, target: ModelSpec, default: DrafterSpec | None) -> DrafterSpec | None:
    settings = role.speculative
    if settings.model == "none":
        return None
    drafter = _describe_drafter(role, target, default)
    _check_method(settings, drafter)
    if drafter is None:
        return None
    num_asked = settings.num_speculative_tokens or 0
    if drafter.block_size and num_asked > drafter.num_draft_tokens:
        raise SetupError(
            f"speculative.num_speculative_tokens is {num_asked}, but {drafter.checkpoint.name} "
            f"drafts at most {drafter.num_draft_tokens} tokens a step. Lower it, or leave it unset."
        )
    return drafter.with_window(settings.window) if settings.window else drafter


def _describe_drafter(
    role: Role, target: ModelSpec, default: DrafterSpec | None
) -> DrafterSpec | None:
    if names_only_lookups(role.speculative):
        return None
    name = role.speculative.model
    method = (role.speculative.method or "").lower()
    if method in MtpSpec.methods and name in (None, target.checkpoint.name):
        return describe_mtp(target)
    if name is None:
        if default and default.architecture.find_indivisible(role.tensor_parallel):
            return None
        return default
    # A folder goes before a built-in name.
    if not Path(name).is_dir():
        if name == "mtp":
            return describe_mtp(target)
        if name in _BUNDLED_BY_NAME:
            return describe_drafter(_BUNDLED_BY_NAME[name], target)
    return describe_drafter(Checkpoint.find(name, role.speculative.revision), target)


def _choose_default_drafter(config: Config, target: ModelSpec) -> DrafterSpec | None:
    """Return the bundled drafter for the roles that name none, if it fits the target.

    All roles share the choice, since decode can use only draft KV from the same drafter.
    """
    role_settings = [config.role(role).speculative for role in config.roles]
    if all(settings.model is not None for settings in role_settings):
        return None
    try:
        dflash = describe_drafter(BUNDLED_DFLASH, target)
        if any(_calls_for_eagle3(settings, dflash) for settings in role_settings):
            return describe_drafter(BUNDLED_EAGLE3, target)
    except WrongTargetError:
        return None
    return dflash


def _calls_for_eagle3(settings: Speculative, dflash: DrafterSpec) -> bool:
    if settings.model is not None:
        return settings.model == "eagle3"
    # Only EAGLE-3 can draft further than DFlash's block reaches.
    exceeds_block = (settings.num_speculative_tokens or 0) > dflash.num_draft_tokens
    return exceeds_block or (settings.method or "").lower() in Eagle3Spec.methods


def _check_method(settings: Speculative, drafter: DrafterSpec | None) -> None:
    """Refuse a method that the checkpoint contradicts: it is a sign of the wrong checkpoint."""
    if settings.method is None:
        return
    method = settings.method.lower()
    if method != LOOKUP_METHOD and not any(method in family.methods for family in FAMILIES):
        known = ", ".join([*(family.methods[0] for family in FAMILIES), LOOKUP_METHOD])
        raise SetupError(f"the method {settings.method!r} is not supported. These are: {known}.")
    methods = drafter.methods if drafter else (LOOKUP_METHOD,)
    if settings.model and method not in methods:
        raise SetupError(
            f"speculative.method is {settings.method}, but {settings.model} is of the family "
            f"{methods[0]}. Name another drafter, or leave the method out."
        )
