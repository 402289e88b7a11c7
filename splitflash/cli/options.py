"""Declares the flags that several commands share, and turns the model's flags into a `Config`."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from splitflash.cli.vllm_arguments import VllmCommand
from splitflash.config.load import load_config, parse_assignment, parse_topology
from splitflash.config.schema import Config, Settings
from splitflash.config.speculative_config import parse_speculative_config
from splitflash.errors import SetupError

_VLLM_FLAGS_HELP = (
    "vLLM's flags work too, such as --tensor-parallel-size, --gpu-memory-utilization, "
    "--max-num-seqs and --tool-call-parser. docs/from-vllm.md says what each becomes."
)

Url = Annotated[str, Option(help="The server's address.", envvar="SPLITFLASH_URL")]
ApiKey = Annotated[
    str | None, Option(envvar="SPLITFLASH_API_KEY", metavar="KEY", help="The server's API key.")
]
AdminKey = Annotated[
    str | None,
    Option(envvar="SPLITFLASH_ADMIN_KEY", metavar="KEY", help="The key for update and scale."),
]


def _option(help: str, metavar: str, *names: str) -> Any:
    return Option(*names, help=help, metavar=metavar, show_default=False)


class Flags:
    """Holds the flags that choose a model and how it runs.

    The parameters of `__init__` are the flags' declarations: `add_model_command` copies them into a
    command's signature, where typer finds them. Only `vllm_flags` is none: `VllmCommand` fills it.
    """

    def __init__(
        self,
        vllm_flags: dict[str, Any],
        model_argument: Annotated[
            str | None,
            Argument(help="A hub id or a folder.", metavar="MODEL", show_default=False),
        ] = None,
        config: Annotated[Path | None, _option("A YAML file. Flags beat it.", "FILE")] = None,
        model: Annotated[str | None, _option("The same as MODEL.", "ID_OR_DIR")] = None,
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
        quantization: Annotated[
            str | None,
            _option("int8 or int4, for a plain checkpoint.", "NAME", "--quantization", "-q"),
        ] = None,
        device: Annotated[str | None, _option("auto, cpu or cuda.", "NAME")] = None,
        max_model_len: Annotated[
            str | None, _option("Such as 8192, 32K or auto.", "TOKENS")
        ] = None,
        chat_template: Annotated[
            str | None, _option("A Jinja template, in place of the model's.", "FILE")
        ] = None,
        ray_address: Annotated[str | None, _option("Join a running cluster.", "ADDRESS")] = None,
        speculative_config: Annotated[
            str | None, _option("In the keys of vLLM or TensorRT-LLM.", "JSON")
        ] = None,
        assignments: Annotated[
            list[str] | None, _option("Any setting. Repeatable.", "KEY.PATH=VALUE", "--set")
        ] = None,
    ) -> None:
        if model and model_argument and model != model_argument:
            raise SetupError(
                f"the model is given twice, as {model_argument} and as --model {model}"
            )
        self._file = config
        self._assignments = assignments or []
        self._settings: Settings = dict(vllm_flags)
        if speculative_config:
            self._settings |= parse_speculative_config(speculative_config)
        self._settings |= _without_none(
            {
                "model": model if model_argument is None else model_argument,
                "speculative.model": draft,
                "revision": revision,
                "dtype": dtype,
                "quantization": quantization,
                "device": device,
                "max_model_len": max_model_len,
                "chat_template": chat_template,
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
            replicas = parse_topology(topology)
            if "decode.replicas" in replicas and settings.keys() & {"-dp", "--data-parallel-size"}:
                raise SetupError(
                    "--topology already counts the decode workers. Remove --data-parallel-size."
                )
            settings |= replicas
        for assignment in self._assignments:
            settings |= parse_assignment(assignment)
        return load_config(self._file, settings)


def add_model_command(app: Typer, command: Callable[..., None]) -> None:
    """Add a command whose first parameter, a `Flags`, receives the model's flags and vLLM's."""
    model_parameters = inspect.signature(Flags).parameters
    _, *declared_parameters = model_parameters.values()
    _, *command_parameters = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        model_values = {name: values.pop(name) for name in model_parameters}
        command(Flags(**model_values), **values)

    # Only among keyword-only parameters may one without a default follow one with a default.
    parameters = [
        parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY)
        for parameter in (*declared_parameters, *command_parameters)
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    app.command(cls=VllmCommand, epilog=_VLLM_FLAGS_HELP)(wrapper)


def _without_none(settings: Settings) -> Settings:
    return {path: value for path, value in settings.items() if value is not None}
