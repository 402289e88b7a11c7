"""Turns a checkpoint's config files into a `ModelSpec`, without reading any weights.

This module imports transformers, so workers never import it.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.families import MISSING_PARTS, architecture_names, find_family
from splitflash.models.spec import ModelSpec
from splitflash.models.wrapper import text_config

_DTYPES = ("bfloat16", "float16", "float32")


def describe_model(checkpoint: Checkpoint) -> ModelSpec:
    """Return a model's spec, or raise a `SetupError` that names what we would compute wrongly."""
    with reporting_invalid_config(checkpoint):
        raw_config = checkpoint.json("config.json")
        name = architecture_name(raw_config)
        family_class = find_family(name)
        if family_class is None:
            known = ", ".join(architecture_names())
            reason = f", because it needs {MISSING_PARTS[name]}" if name in MISSING_PARTS else ""
            raise SetupError(
                f"{checkpoint.name} has the architecture {name}, which is not supported{reason}. "
                f"These are: {known}."
            )
        if family_class.is_wrapped_as(name):
            if not raw_config.get("text_config"):
                raise SetupError(
                    f"{checkpoint.name} is a {name}, but its config has no text_config"
                )
            raw_config = text_config(raw_config)
        # With this key, transformers makes the attention of any family bidirectional.
        if not raw_config.get("is_causal", True):
            raise checkpoint.unsupported("is_causal", raw_config["is_causal"])

        if family_class.wrapper:
            checkpoint = replace(checkpoint, unused_modules=family_class.wrapper.towers)

        family = family_class(checkpoint, raw_config)
        dtype = str(family.config.dtype).removeprefix("torch.")
        generation_config = checkpoint.json("generation_config.json")
        return ModelSpec(
            checkpoint=checkpoint,
            architecture=family.architecture(),
            tie_word_embeddings=family.config.tie_word_embeddings,
            dtype=dtype if dtype in _DTYPES else family.default_dtype,
            max_positions=family.max_positions(),
            eos_token_ids=_eos_token_ids(raw_config) | _eos_token_ids(generation_config),
            generation_config=generation_config,
            names=family.names,
            wrapper_names=family.wrapper.names if family.wrapper else None,
            mtp_layers=family.mtp_layers(),
        )


def _eos_token_ids(config: dict[str, Any]) -> frozenset[int]:
    eos = config.get("eos_token_id")
    return frozenset([eos] if isinstance(eos, int) else eos or [])


def architecture_name(raw_config: dict[str, Any]) -> str:
    """Return a config's first `architectures` entry, or its `model_type` if it has none."""
    names = raw_config.get("architectures") or [raw_config.get("model_type")]
    return str(names[0])


@contextmanager
def reporting_invalid_config(checkpoint: Checkpoint) -> Iterator[None]:
    """Turn any error into a `SetupError` that blames the checkpoint's config.

    A config may hold a value of any type under any key, and transformers raises many types.
    """
    try:
        yield
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"{checkpoint.name}: config.json is not valid: {error}") from None
