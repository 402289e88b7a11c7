"""Builds a `Config` from a YAML file and from flags, and explains a bad setting in one message.

Every source is first reduced to `Settings`, a flat dict by dotted path, so that sources merge with
`|` and the later one wins. Any source may also use vLLM's names, which `vllm_flags` lists.
"""

import difflib
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from splitflash.config.schema import Config, DefaultSampling, Section, Settings
from splitflash.config.vllm_translation import VLLM_FLAGS, find_vllm_flag, translate
from splitflash.errors import SetupError
from splitflash.textfile import read_text

Locations = dict[str, str]
"""How a message about each path starts, such as "a.yaml, line 3: " or "--block-size: "."""


def setting_paths(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    """Yield the dotted path of every setting."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from setting_paths(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


def _parent_path(path: str) -> str:
    return path.rpartition(".")[0]


_SETTING_PATHS = list(setting_paths())
_SECTION_PATHS = {_parent_path(path) for path in _SETTING_PATHS} - {""}
# The user chooses the keys under these paths: the names of Ray resources, or of Jinja variables.
_OPEN_PATHS = {path for path in _SETTING_PATHS if path.endswith((".resources", "_kwargs"))}
_MAPPING_PATHS = _SECTION_PATHS | _OPEN_PATHS
# No message may quote the value of these settings, since messages end up in logs.
_SECRET_NAME = re.compile(r"(api|admin)[-_]key")


class _LiteralLoader(yaml.SafeLoader):
    """Keeps a scalar as text where YAML would change it: 0123 is not 83, and 1.10 is not 1.1.

    A key or a revision then stays as it was typed, and pydantic converts what must be a number.
    """

    def construct_if_unchanged(self, node: yaml.ScalarNode) -> Any:
        value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        return value if repr(value) == node.value else node.value


for _tag in ("int", "float", "timestamp"):
    _LiteralLoader.add_constructor(
        f"tag:yaml.org,2002:{_tag}", _LiteralLoader.construct_if_unchanged
    )


def load_config(file: Path | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    """Return the config that a YAML file and flags give. A flag beats the file.

    `flags` may have dotted paths or nested dicts. A bad setting raises SetupError, which names the
    line if the setting came from the file.
    """
    file_settings, file_locations = _read_file(file) if file else ({}, {})
    flag_settings, flag_locations = _in_our_names(_flatten(flags or {}), {})
    locations = file_locations | flag_locations

    def error_at(path: str, message: str) -> SetupError:
        return SetupError(locations.get(path, "") + message)

    tree: dict[str, Any] = {}
    for path, value in (file_settings | flag_settings).items():
        if path in _MAPPING_PATHS and value is None:
            continue  # this is a heading whose keys are all commented out
        section_path, key = _split_off_key(path)
        if path not in _SETTING_PATHS and section_path not in _OPEN_PATHS:
            raise error_at(path, _explain_unknown_path(path))
        parents = section_path.split(".") if section_path else []
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
            if not isinstance(branch, dict):
                raise error_at(path, f"{section_path} should be names and values")
        branch[key] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as error:
        path, problem = _explain_invalid_value(error.errors())
        raise error_at(path, f"{path}: {problem}") from None


def override(config: Config, settings: Settings, defaults: Settings | None = None) -> Config:
    """Return a copy of `config` with `settings`, and with `defaults` where the user set nothing."""
    return load_config(flags=(defaults or {}) | given_settings(config) | settings)


def given_settings(config: Config) -> Settings:
    """Return the settings that a file or a flag has given, under our names."""
    return _flatten(config.model_dump(exclude_unset=True))


def parse_assignment(text: str) -> Settings:
    """Parse the KEY.PATH=VALUE of `--set`. The value is YAML, or else plain text."""
    path, equals_sign, value_text = text.partition("=")
    if not equals_sign:
        raise SetupError(f"--set takes KEY.PATH=VALUE, not {text!r}")
    try:
        value = yaml.load(value_text, _LiteralLoader)
    except (yaml.YAMLError, ValueError):
        value = value_text
    return {path.strip(): value}


def parse_topology(text: str) -> Settings:
    """Parse a `--topology`, such as 2P3D or `aggregated`, into numbers of replicas."""
    if text.lower() == "aggregated":
        return {"prefill.replicas": 0}
    if match := re.fullmatch(r"(\d+)P(\d+)D", text, re.IGNORECASE):
        return {"prefill.replicas": int(match[1]), "decode.replicas": int(match[2])}
    raise SetupError(f"a --topology is `aggregated`, or has the form 2P3D, not {text!r}")


def _split_off_key(path: str) -> tuple[str, str]:
    """Return a path's section and key. A resource's name may have dots, as Ray's node:IP has."""
    role, separator, resource_name = path.partition(".resources.")
    if separator:
        return f"{role}.resources", resource_name
    section_path, _, key = path.rpartition(".")
    return section_path, key


def _in_our_names(given: Settings, locations: Locations) -> tuple[Settings, Locations]:
    """Translate vLLM's names in one source. One error has all refusals, so one edit mends them."""
    settings: Settings = {}
    new_locations: Locations = {}
    refusals = []
    for name, value in given.items():
        location = locations.get(name, "")
        if flag := find_vllm_flag(name):
            location += f"{name}: "
            try:
                translated = _flatten(translate(flag, name, value))
            except (ValueError, SetupError) as error:
                refusals.append(f"{location}{error}")
                continue
        elif name.replace("-", "_") in _SETTING_PATHS:
            translated = {name.replace("-", "_"): value}
        else:
            translated = {name: value}

        # Among flags the later one wins, but in a file a second value is a mistake.
        if name in locations and (repeated := translated.keys() & settings.keys()):
            refusals.append(f"{location}{min(repeated)} is already set, under another name")
        settings |= translated
        new_locations |= dict.fromkeys(translated, location)
    if refusals:
        raise SetupError("\n".join(refusals))
    return settings, new_locations


def _read_file(file: Path) -> tuple[Settings, Locations]:
    """Return a YAML file's settings, and where each is in it."""
    # Text copied from a web page has no-break spaces, which YAML takes for part of a key.
    text = read_text(file).replace("\xa0", " ")
    try:
        tree = yaml.load(text, _LiteralLoader)
        root_node = yaml.compose(text, _LiteralLoader)  # only nodes know their lines
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = error.problem
        if _SECRET_NAME.match("".join(text.splitlines()[line - 1 : line])):
            problem = "put the key in quotes"
        message = f"{file}, line {line}: not valid YAML: {problem}"
        if "'\\t'" in str(error.problem):
            message += " (indent with spaces, not tabs)"
        raise SetupError(message) from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{file}: not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(tree, dict | None):
        raise SetupError(f"{file}, line 1: expected `key: value` lines")

    line_numbers: dict[str, int] = {}
    for path, line in _paths_and_lines(root_node):
        if path in line_numbers:
            raise SetupError(
                f"{file}, line {line}: {path} is already set on line {line_numbers[path]}"
            )
        line_numbers[path] = line
    locations = {path: f"{file}, line {line}: " for path, line in line_numbers.items()}
    return _in_our_names(_flatten(tree or {}), locations)


def _paths_and_lines(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    """Yield the dotted path and the line number of every key under a YAML node."""
    if not isinstance(node, yaml.MappingNode):
        return
    for key_node, value_node in node.value:
        path = f"{prefix}{key_node.value}"
        yield path, key_node.start_mark.line + 1
        yield from _paths_and_lines(value_node, f"{path}.")


def _flatten(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    """Turn nested sections into dotted paths. An unknown key keeps its value whole."""
    settings: Settings = {}
    for key, value in tree.items():
        path = f"{prefix}{key}"
        if isinstance(value, dict) and path in _MAPPING_PATHS:
            settings |= _flatten(value, f"{path}.")
        else:
            settings[path] = value
    return settings


def _explain_unknown_path(path: str) -> str:
    if path in _SECTION_PATHS:
        example = next(known for known in _SETTING_PATHS if known.startswith(f"{path}."))
        return f"{path} is a section, not a value. Set a key in it, such as {example}."
    if _parent_path(path) == "default_sampling":  # vLLM has more keys here, with no near match.
        keys = ", ".join(DefaultSampling.model_fields)
        return f"unknown setting {path}. The keys of default_sampling are {keys}."
    # A right key without its section is a likelier mistake than a misspelling.
    suggestions = [known for known in _SETTING_PATHS if known.endswith(f".{path}")]
    if not suggestions:
        all_paths = [*_SETTING_PATHS, *_SECTION_PATHS]
        suggestions = difflib.get_close_matches(path, all_paths, n=1, cutoff=0.7)
    if not suggestions:
        vllm_names = [flag.removeprefix("--").replace("-", "_") for flag in VLLM_FLAGS]
        suggestions = difflib.get_close_matches(
            path.replace("-", "_"), vllm_names, n=1, cutoff=0.85
        )
    if not suggestions:
        return f"unknown setting {path}. docs/configuration.md lists the settings."
    return f"unknown setting {path}. Did you mean {suggestions[0]}?"


def _explain_invalid_value(errors: list[ErrorDetails]) -> tuple[str, str]:
    """Return the path of the first bad setting, and what its value should be."""
    path = _path_of_error(errors[0])
    # For a union type, pydantic reports one error for each member.
    requirements = []
    for error in errors:
        if _path_of_error(error) == path:
            requirements.append(re.sub(r"^(Input|String|Value error,) ", "", error["msg"]))
    problem = ", or ".join(requirements)
    if _SECRET_NAME.fullmatch(path):
        return path, problem
    return path, f"{problem} (got {errors[0]['input']!r})"


def _path_of_error(error: ErrorDetails) -> str:
    """Return the setting that an error is about, without the union member that may follow it."""
    parts = [str(part) for part in error["loc"]]
    prefixes = (".".join(parts[:length]) for length in range(1, len(parts) + 1))
    return next(prefix for prefix in prefixes if prefix in _SETTING_PATHS)
