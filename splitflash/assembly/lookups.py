"""Decides whether a decode worker has lookup drafts, and how many in one step."""

from pathlib import Path

from splitflash.config.schema import Speculative
from splitflash.errors import SetupError

LOOKUP_METHOD = "ngram"  # as vLLM and TensorRT-LLM call it
_DEFAULT_MAX_TOKENS = 15


def names_only_lookups(settings: Speculative) -> bool:
    """Return whether the settings ask for lookups in place of a drafter."""
    if settings.model is None:
        return (settings.method or "").lower() == LOOKUP_METHOD
    # A folder goes before a built-in name.
    return settings.model == LOOKUP_METHOD and not Path(settings.model).is_dir()


def max_lookup_tokens(settings: Speculative, has_drafter: bool) -> int:
    """Return how many lookups a request may get in one step. It is 0 if they are off."""
    if names_only_lookups(settings):
        if settings.lookup is False:
            raise SetupError(
                "speculative.lookup is false, but the drafter is ngram, which has only lookups. "
                "Leave speculative.lookup unset, or use --draft none."
            )
    elif settings.lookup == "auto":
        if not settings.adaptive or settings.model == "none":
            return 0
    elif not settings.lookup:
        return 0
    elif has_drafter:
        return _DEFAULT_MAX_TOKENS  # lookups were asked for by name, so K is the drafter's alone
    return settings.num_speculative_tokens or _DEFAULT_MAX_TOKENS
