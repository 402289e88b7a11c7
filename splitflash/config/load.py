"""Builds the settings from a YAML file and from flags, which beat it."""

import difflib
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from splitflash.config.schema import Config, Section
from splitflash.errors import SetupError
from splitflash.textfile import read_text

Settings = dict[str, Any]
"""Values by dotted path, such as `kv_cache.page_size`."""

# What vLLM and TensorRT-LLM call our settings.
_SPECULATIVE_KEYS = {
    "method": "speculative.method",
    "decoding_type": "speculative.method",
    "model": "speculative.model",
    "speculative_model": "speculative.model",
    "num_speculative_tokens": "speculative.num_speculative_tokens",
    "max_draft_len": "speculative.num_speculative_tokens",
    "num_nextn_predict_layers": "speculative.num_speculative_tokens",
    "attention_backend": "speculative.kv_layout",
}
_ATTENTION_BACKENDS = {"VANILLA": "dense", "TRTLLM": "paired", "AUTO": "auto"}


class _Loader(yaml.SafeLoader):
    """Leaves text as typed where YAML would change it: the key 0123 is not 83, nor 1.10 1.1."""

    def as_typed(self, node: yaml.ScalarNode) -> Any:
        value = yaml.SafeLoader.yaml_constructors[node.tag](self, node)
        return value if repr(value) == node.value else node.value


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.as_typed)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.as_typed)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", _Loader.as_typed)


def load_config(file: Path | None = None, flags: Mapping[str, Any] | None = None) -> Config:
    from_file, lines = _read_file(file) if file else ({}, {})
    from_flags = _flatten(flags or {})

    def where(path: str) -> str:
        return f"{file}, line {lines[path]}: " if path in lines and path not in from_flags else ""

    tree: dict[str, Any] = {}
    for path, value in (from_file | from_flags).items():
        if path in _SECTIONS | _MAPS and value is None:
            continue  # a heading with all its keys commented out
        if path not in _PATHS and path.rpartition(".")[0] not in _MAPS:
            raise SetupError(where(path) + _unknown(path))
        *sections, key = path.split(".")
        branch = tree
        for section in sections:
            branch = branch.setdefault(section, {})
            if not isinstance(branch, dict):
                raise SetupError(f"{where(path)}{'.'.join(sections)} should be names and amounts")
        branch[key] = value
    try:
        return Config.model_validate(tree)
    except ValidationError as invalid:
        path, problem = _explain(invalid.errors())
        raise SetupError(f"{where(path)}{path}: {problem}") from None


def override(config: Config, settings: Settings, defaults: Settings | None = None) -> Config:
    """A copy with `settings`, and with `defaults` wherever the user gave nothing."""
    given = _flatten(config.model_dump(exclude_unset=True))
    return load_config(flags=(defaults or {}) | given | settings)


def parse_assignment(text: str) -> Settings:
    """`--set KEY.PATH=VALUE`, with the value read as YAML."""
    path, equals, value = text.partition("=")
    if not equals:
        raise SetupError(f"--set takes KEY.PATH=VALUE, not {text!r}")
    try:
        return {path.strip(): yaml.load(value, _Loader)}
    except (yaml.YAMLError, ValueError):
        return {path.strip(): value}


def parse_topology(text: str) -> Settings:
    if text.lower() == "aggregated":
        return {"prefill.replicas": 0}
    if match := re.fullmatch(r"(\d+)P(\d+)D", text, re.IGNORECASE):
        return {"prefill.replicas": int(match[1]), "decode.replicas": int(match[2])}
    raise SetupError(f"a --topology is `aggregated`, or has the form 2P3D, not {text!r}")


def parse_speculative_config(text: str) -> Settings:
    """`--speculative-config`, in the keys of vLLM or of TensorRT-LLM."""
    try:
        given = json.loads(text)
    except ValueError as error:
        raise SetupError(f"--speculative-config is not JSON: {error}") from None
    if not isinstance(given, dict):
        raise SetupError("--speculative-config takes a JSON object")
    settings: Settings = {}
    for key, value in given.items():
        if key not in _SPECULATIVE_KEYS:
            keys = ", ".join(_SPECULATIVE_KEYS)
            raise SetupError(f"--speculative-config: unknown key {key!r}. It takes {keys}.")
        if key == "attention_backend":
            if str(value).upper() not in _ATTENTION_BACKENDS:
                names = ", ".join(_ATTENTION_BACKENDS)
                raise SetupError(f"--speculative-config: {key} is one of {names}, not {value!r}")
            value = _ATTENTION_BACKENDS[value.upper()]
        path = _SPECULATIVE_KEYS[key]
        if path == "speculative.method":
            value = str(value).lower()
        if settings.setdefault(path, value) != value:
            raise SetupError(f"--speculative-config gives {path} two values, under two names")
    return settings


def setting_paths(section: type[Section] = Config, prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from setting_paths(type(field.default), f"{prefix}{name}.")
        else:
            yield prefix + name


_PATHS = list(setting_paths())
_SECTIONS = {path.rpartition(".")[0] for path in _PATHS} - {""}
_MAPS = {path for path in _PATHS if path.endswith(".resources")}  # their keys are the user's own


def _read_file(file: Path) -> tuple[Settings, dict[str, int]]:
    """The file's settings, and the line of each."""
    # Text copied from a web page has no-break spaces, which YAML takes for part of a key.
    text = read_text(file).replace("\xa0", " ")
    try:
        tree, root = yaml.load(text, _Loader), yaml.compose(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        tabs = " (indent with spaces, not tabs)" if "'\\t'" in str(error.problem) else ""
        raise SetupError(f"{file}, line {line}: not valid YAML: {error.problem}{tabs}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise SetupError(f"{file}: not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(tree, dict | None):
        raise SetupError(f"{file}, line 1: expected `key: value` lines")
    lines: dict[str, int] = {}
    for path, line in _key_lines(root):
        if path in lines:
            raise SetupError(f"{file}, line {line}: {path} is already set on line {lines[path]}")
        lines[path] = line
    return _flatten(tree or {}), lines


def _key_lines(node: yaml.Node | None, prefix: str = "") -> Iterator[tuple[str, int]]:
    if isinstance(node, yaml.MappingNode):
        for key, value in node.value:
            yield f"{prefix}{key.value}", key.start_mark.line + 1
            yield from _key_lines(value, f"{prefix}{key.value}.")


def _flatten(tree: Mapping[Any, Any], prefix: str = "") -> Settings:
    settings: Settings = {}
    for key, value in tree.items():
        path = f"{prefix}{key}"
        if isinstance(value, dict) and (path in _SECTIONS or path in _MAPS):
            settings |= _flatten(value, f"{path}.")
        else:
            settings[path] = value
    return settings


def _unknown(path: str) -> str:
    if path in _SECTIONS:
        example = next(known for known in _PATHS if known.startswith(f"{path}."))
        return f"{path} is a section, not a value. Set a key in it, such as {example}."
    misplaced = [known for known in _PATHS if known.endswith(f".{path}")]
    near = misplaced or difflib.get_close_matches(path, [*_PATHS, *_SECTIONS], n=1, cutoff=0)
    return f"unknown setting {path}. Did you mean {near[0]}?"


def _explain(errors: list[ErrorDetails]) -> tuple[str, str]:
    """The first bad setting and what it should be. A union reports once for each member."""

    def path_of(error: ErrorDetails) -> str:
        parts = [str(part) for part in error["loc"]]
        return next(path for n in (1, 2, 3) if (path := ".".join(parts[:n])) in _PATHS)

    path = path_of(errors[0])
    wishes = [
        re.sub(r"^(Input|String|Value error,) ", "", error["msg"])
        for error in errors
        if path_of(error) == path
    ]
    return path, f"{', or '.join(wishes)} (got {errors[0]['input']!r})"
