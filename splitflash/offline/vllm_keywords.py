"""This module translates the keywords of vLLM's `LLM` into our settings."""

from typing import Any

from splitflash.errors import SetupError

_SETTING_OF_KEYWORD = {
    "block_size": "kv_cache.page_size",
    "enable_prefix_caching": "kv_cache.prefix_reuse",
    "gpu_memory_utilization": "kv_cache.gpu_memory_fraction",
    "max_num_batched_tokens": "scheduler.max_batch_tokens",
    "max_num_seqs": "scheduler.max_running",
    "tensor_parallel_size": "decode.tensor_parallel",
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_ADVICE_FOR_KEYWORD = {
    "seed": "Give each request its own, with SamplingParams(seed=...).",
    "tokenizer": "The tokenizer is always the one in the model's checkpoint.",
}


def translate_vllm_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords as settings. Those that are not vLLM's pass through unchanged."""
    settings: dict[str, Any] = {}
    for keyword, value in keywords.items():
        if keyword in _ADVICE_FOR_KEYWORD:
            raise SetupError(f"`LLM` takes no {keyword}. {_ADVICE_FOR_KEYWORD[keyword]}")
        if keyword == "trust_remote_code":
            continue  # No code from a checkpoint is ever run, so there is nothing to trust.
        if keyword == "enforce_eager":
            settings["kernels.graphs"] = not value
        elif keyword == "dtype":
            name = str(value).removeprefix("torch.")
            settings["dtype"] = _DTYPE_ALIASES.get(name, name)
        else:
            settings[_SETTING_OF_KEYWORD.get(keyword, keyword)] = value
    return settings
