"""Declares the flags that several commands share, and turns the model's flags into a `Config`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from splitflash.config.load import (
    Settings,
    load_config,
    parse_assignment,
    parse_topology,
)
from splitflash.config.schema import Config
from splitflash.config.speculative_config import parse_speculative_config

Url = Annotated[str, Option(help="The server's address.", envvar="SPLITFLASH_URL")]
ApiKey = Annotated[
    str | None, Option(envvar="SPLITFLASH_API_KEY", metavar="KEY", help="The server's API key.")
]


def _option(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


class Flags:
    """Holds the flags that choose a model and how it runs.

    The parameters of `__init__` are the flags' declarations: `with_model_flags` copies them into a
    command's signature, where typer finds them.
    """

    def __init__(
        self,
        config: Annotated[Path | None, _option("A YAML file. Flags beat it.", "FILE")] = None,
        model: Annotated[str | None, _option("A hub id or a folder.", "ID_OR_DIR")] = None,
        draft: Annotated[
            str | None,
            _option(
                "A drafter of any family, dflash or eagle3 for a bundled one, "
                "mtp for the model's own layer, ngram for lookups, or none.",
                "ID_OR_DIR",
            ),
        ] = None,
        revision: Annotated[
            str | None, _option("The model's branch, tag or commit.", "REV")
        ] = None,
        dtype: Annotated[str | None, _option("auto, bfloat16, float16 or float32.", "NAME")] = None,
        device: Annotated[str | None, _option("auto, cpu or cuda.", "NAME")] = None,
        ray_address: Annotated[str | None, _option("Join a running cluster.", "ADDRESS")] = None,
        speculative_config: Annotated[
            str | None, _option("In the keys of vLLM or TensorRT-LLM.", "JSON")
        ] = None,
        assignments: Annotated[
            list[str] | None, _option("Any setting. Repeatable.", "KEY.PATH=VALUE", "--set")
        ] = None,
    ) -> None:
        self._file = config
        self._assignments = assignments or []
        self._settings: Settings = {}
        if speculative_config:
            self._settings |= parse_speculative_config(speculative_config)
        self._settings |= _without_none(
            {
                "model": model,
                "speculative.model": draft,
                "revision": revision,
                "dtype": dtype,
                "device": device,
                "cluster.ray_address": ray_address,
            }
        )

    def load(self, topology: str | None = None, **command_settings: Any) -> Config:
        """Return the config. `command_settings` has the values of the command's own flags.

        A value of None means that its flag was not given. Flags beat the file, and `--set` beats
        every other flag.
        """
        settings = self._settings | _without_none(command_settings)
        if topology:
            settings |= parse_topology(topology)
        for assignment in self._assignments:
            settings |= parse_assignment(assignment)
        return load_config(self._file, settings)


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command the model's flags, which it receives as a `Flags` in its first parameter."""
    model_parameters = inspect.signature(Flags).parameters
    _, *command_parameters = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        model_values = {name: values.pop(name) for name in model_parameters}
        command(Flags(**model_values), **values)

    # Only among keyword-only parameters may one without a default follow one with a default.
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*model_parameters.values(), *command_parameters)
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _without_none(settings: Settings) -> Settings:
    return {path: value for path, value in settings.items() if value is not None}
