"""splitflash is an LLM server that splits prefill from decode and keeps its speculative speed.

`LLM` and `SamplingParams` run a model in the caller's own process, without a server.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from splitflash.offline.llm import LLM
    from splitflash.offline.sampling_params import SamplingParams

__all__ = ["LLM", "SamplingParams"]


def __getattr__(name: str) -> Any:
    """Import these two on first use, so that commands such as `--help` need not load torch."""
    if name == "LLM":
        from splitflash.offline.llm import LLM

        return LLM
    if name == "SamplingParams":
        from splitflash.offline.sampling_params import SamplingParams

        return SamplingParams
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
