"""This module applies the table in `vllm_flags` to one flag, config key or keyword of vLLM's."""

import logging
from dataclasses import dataclass
from typing import Any

from splitflash.config.schema import Settings
from splitflash.config.vllm_flags import RULES, SHORT_NAMES, NoEffect, Refused, Rule, Sets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VllmFlag:
    rule: Rule
    is_switch: bool
    takes_several_values: bool = False
    is_negated: bool = False  # This is the `--no-` form of a switch.


def _flags_by_name() -> dict[str, VllmFlag]:
    flags = {}
    for rule in RULES:
        for usage in rule.flags:
            name, _, values = usage.partition(" ")
            if values:
                flags[name] = VllmFlag(rule, is_switch=False, takes_several_values=values == "X...")
            else:
                flags[name] = VllmFlag(rule, is_switch=True)
                flags[f"--no-{name[2:]}"] = VllmFlag(rule, is_switch=True, is_negated=True)
    return flags


VLLM_FLAGS = _flags_by_name()


def find_vllm_flag(name: str) -> VllmFlag | None:
    """Look up `--block-size`, the key `block-size`, the keyword `block_size` or a short name."""
    name = SHORT_NAMES.get(name, name)
    return VLLM_FLAGS.get("--" + name.removeprefix("--").replace("_", "-"))


def translate(flag: VllmFlag, name: str, value: Any) -> Settings:
    """Return the settings that a flag's value gives, or raise `ValueError` with the reason.

    `name` is the flag as the user spelled it.
    """
    if value is None:  # In vLLM, this leaves an argument at its default.
        return {}
    if flag.is_switch:
        if value not in (True, False):
            raise ValueError(f"should be true or false (got {value!r})")
        value = bool(value) != flag.is_negated

    match flag.rule:
        case Sets(to_settings=to_settings):
            return to_settings(value)
        case Refused(reason=reason, unless=unless) if str(value).lower() not in unless:
            if flag.is_switch or unless == Refused.unless:
                raise ValueError(f"not supported. {reason}")
            advice = f"Remove it, or give one of: {', '.join(unless)}."
            raise ValueError(f"{value} is not supported. {reason} {advice}")
        case NoEffect(reason=reason) | Refused(reason=reason):
            log.info("%s changes nothing here. %s", name, reason)
    return {}
