"""The flags that choose a model and how it runs, shared by `serve` and the benchmarks."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from splitflash.config.load import (
    load_config,
    parse_assignment,
    parse_speculative_config,
    parse_topology,
)
from splitflash.config.schema import Config

Url = Annotated[str, Option(help="The server's address.", envvar="SPLITFLASH_URL")]
ApiKey = Annotated[
    str | None, Option(envvar="SPLITFLASH_API_KEY", metavar="KEY", help="The server's API key.")
]


def _flag(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


class Flags:
    """Declares the shared flags, and makes settings of them."""

    def __init__(
        self,
        config: Annotated[Path | None, _flag("A YAML file. Flags beat it.", "FILE")] = None,
        model: Annotated[str | None, _flag("A hub id or a folder.", "ID_OR_DIR")] = None,
        draft: Annotated[
            str | None, _flag("A drafter of any family, or none.", "ID_OR_DIR")
        ] = None,
        revision: Annotated[str | None, _flag("The model's branch, tag or commit.", "REV")] = None,
        dtype: Annotated[str | None, _flag("auto, bfloat16, float16 or float32.", "NAME")] = None,
        device: Annotated[str | None, _flag("auto, cpu or cuda.", "NAME")] = None,
        ray_address: Annotated[str | None, _flag("Join a running cluster.", "ADDRESS")] = None,
        speculative_config: Annotated[
            str | None, _flag("In the keys of vLLM or TensorRT-LLM.", "JSON")
        ] = None,
        assignments: Annotated[
            list[str] | None, _flag("Any setting. Repeatable.", "KEY.PATH=VALUE", "--set")
        ] = None,
    ) -> None:
        self._file, self._assignments = config, assignments or []
        self._settings = parse_speculative_config(speculative_config) if speculative_config else {}
        self._settings |= _given(
            {
                "model": model,
                "speculative.model": draft,
                "revision": revision,
                "dtype": dtype,
                "device": device,
                "cluster.ray_address": ray_address,
            }
        )

    def load(self, topology: str | None = None, **own: Any) -> Config:
        """`own` is a command's further flags. `--set` beats them all."""
        settings = self._settings | _given(own) | (parse_topology(topology) if topology else {})
        for assignment in self._assignments:
            settings |= parse_assignment(assignment)
        return load_config(self._file, settings)


def with_model_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces a command's first parameter, a `Flags`, with the flags themselves."""
    shared = inspect.signature(Flags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        command(Flags(**{name: values.pop(name) for name in shared}), **values)

    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (*shared.values(), *own)]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _given(settings: dict[str, Any]) -> dict[str, Any]:
    return {path: value for path, value in settings.items() if value is not None}
