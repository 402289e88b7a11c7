"""This module lets a command take vLLM's flags, without listing some 150 of them in its help."""

import difflib
import json
import re
from collections import deque
from collections.abc import Mapping
from typing import Any

from typer.core import TyperCommand, TyperOption

from splitflash.config.vllm_translation import VLLM_FLAGS, VllmFlag, find_vllm_flag
from splitflash.errors import SetupError


class VllmCommand(TyperCommand):
    """Takes vLLM's flags out of the arguments, and passes them to the command as `vllm_flags`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name: not option.is_flag
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        own_arguments, vllm_flags = split_arguments(args, takes_value)
        remaining = super().parse_args(ctx, own_arguments)
        ctx.params["vllm_flags"] = vllm_flags
        return remaining


def split_arguments(
    arguments: list[str], own_flags: Mapping[str, bool]
) -> tuple[list[str], dict[str, Any]]:
    """Return the arguments that the command declares itself, and the values of vLLM's flags.

    `own_flags` says of each of the command's flags whether it takes a value.
    """
    own_arguments: list[str] = []
    vllm_flags: dict[str, Any] = {}
    words = deque(arguments)
    has_model = False
    name = "MODEL"
    while words and words[0] != "--":
        word = words.popleft()
        if not word.startswith("-"):
            # vLLM takes several names after --served-model-name, and several keys after --api-key.
            if has_model:
                raise SetupError(
                    f"{name} is followed by one word too many. There is one model, "
                    "a flag takes one value, and JSON needs quotes around it."
                )
            has_model = True
            own_arguments.append(word)
            continue

        name, key, value = _split_flag(word)
        if name in own_flags and not key:
            own_arguments.append(name if value is None else f"{name}={value}")
            if value is None and own_flags[name] and words:
                own_arguments.append(words.popleft())
            has_model |= name == "--model"
        elif flag := find_vllm_flag(name):
            flag_value = _read_value(flag, name, value, words)
            if key:
                flag_value = _with_key(vllm_flags.get(name), key, flag_value)
            vllm_flags[name] = flag_value
        elif word[:2] in own_flags:  # This is a short flag with its value attached, as in -iFILE.
            own_arguments.append(word)
        else:
            raise SetupError(_explain_unknown_flag(name, own_flags))
    return [*own_arguments, *words], vllm_flags


def _split_flag(word: str) -> tuple[str, str, str | None]:
    """Split `--a_b.key=value` into `--a-b`, the key and the value. The last two may be absent."""
    if re.fullmatch(r"-O\d", word):
        return "-O", "", word[2:]
    path, equals_sign, value = word.partition("=")
    name, _, key = path.partition(".")
    return name.replace("_", "-"), key, value if equals_sign else None


def _read_value(flag: VllmFlag, name: str, attached: str | None, words: deque[str]) -> Any:
    """Return the flag's value, and take it from `words` unless it was attached with `=`."""
    if flag.is_switch:
        if attached is not None:
            raise SetupError(f"{name} takes no value. Give it alone, or in its --no- form.")
        return True
    if attached is not None:
        return attached
    if not words or words[0].startswith("--"):
        raise SetupError(f"{name} needs a value")
    if not flag.takes_several_values:
        return words.popleft()
    values = []
    while words and not words[0].startswith("-"):
        values.append(words.popleft())
    return values


def _with_key(fields: Any, key: str, text: Any) -> dict[str, Any]:
    """Add one key to a flag's JSON object, as in `--speculative-config.method mtp`.

    As in vLLM, the keys replace an object that was given whole.
    """
    if not isinstance(fields, dict):
        fields = {}
    key, _, inner_key = key.partition(".")
    if inner_key:
        return fields | {key: _with_key(fields.get(key), inner_key, text)}
    try:
        return fields | {key: json.loads(text)}
    except (ValueError, TypeError):
        return fields | {key: text}


def _explain_unknown_flag(name: str, own_flags: Mapping[str, bool]) -> str:
    known = [*own_flags, *VLLM_FLAGS]
    # vLLM takes the start of a flag for the flag. That would break here whenever one is added.
    suggestions = [flag for flag in known if flag.startswith(name)]
    if len(suggestions) != 1:
        suggestions = difflib.get_close_matches(name, known, n=1, cutoff=0.85)
    if suggestions:
        return f"unknown flag {name}. Did you mean {suggestions[0]}?"
    return (
        f"unknown flag {name}. -h lists this command's flags, and docs/from-vllm.md lists vLLM's. "
        "One of vLLM's that is not there tunes something that splitflash lacks."
    )
