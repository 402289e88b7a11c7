"""Translates `--speculative-config`, a JSON object in the keys of vLLM or of TensorRT-LLM.

Each of their keys becomes a setting, or is passed over because it only tunes their speed, or is
refused.
"""

import difflib
import json
import logging
from typing import Any

from splitflash.config.schema import Settings
from splitflash.errors import SetupError

log = logging.getLogger(__name__)

_PATH_OF_KEY = {
    "method": "speculative.method",
    "decoding_type": "speculative.method",
    "model": "speculative.model",
    "speculative_model": "speculative.model",
    "speculative_model_dir": "speculative.model",
    "revision": "speculative.revision",
    "num_speculative_tokens": "speculative.num_speculative_tokens",
    "max_draft_len": "speculative.num_speculative_tokens",
    "num_nextn_predict_layers": "speculative.num_speculative_tokens",
    "enable_adaptive_verification": "speculative.adaptive",
    "sa_config": "speculative.lookup",
    "attention_backend": "speculative.kv_layout",
}
# Each of their methods that match a suffix of the text is served by our lookups.
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "suffix", "sa")
# TensorRT-LLM's back ends imply a layout of the draft KV, while vLLM's only choose a kernel.
_KV_LAYOUT_OF_BACKEND = {"VANILLA": "dense", "TRTLLM": "paired", "FA4": "paired", "AUTO": "auto"}
_VLLM_BACKENDS = ("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION")

# None of these can change an answer's distribution.
_SPEED_KEYS = (
    # Where and how the drafter runs
    "draft_tensor_parallel_size",
    "draft_decode_context_parallel_size",
    "max_model_len",  # the drafter's, past which vLLM stops drafting
    "code_revision",
    "enforce_eager",
    "moe_backend",
    "disable_padded_drafter_batch",
    "use_local_argmax_reduction",
    "draft_sample_method",
    "eagle3_one_model",
    "use_mtp_vanilla",
    # When to draft less
    "speculative_token_schedule",
    "num_speculative_tokens_per_batch_size",
    "draft_len_schedule",
    "max_concurrency",
    "acceptance_rate_window_size",
    "acceptance_rate_threshold",
    # Trees of drafts
    "use_dynamic_tree",
    "dynamic_tree_max_topK",
    "max_total_draft_tokens",
    # Lookups
    "prompt_lookup_max",
    "prompt_lookup_min",
    "max_matching_ngram_size",
    "is_public_pool",
    "is_keep_all",
    "is_use_oldest",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
    "suffix_decoding_max_spec_factor",
    "suffix_decoding_min_token_prob",
)
# At these values, a key that is otherwise refused asks only for what we do anyway.
_HARMLESS_VALUES: dict[str, tuple[object, ...]] = {
    "rejection_sample_method": ("standard", "block"),
    "use_relaxed_acceptance_for_thinking": (False,),
    "use_heterogeneous_vocab": (False,),
    "parallel_drafting": (False,),
}
_LOSSY = "it would accept drafts that the model rejects, which changes answers"
_FROM_CHECKPOINT = "it is read from the drafter's config.json"
_REASON_OF_REFUSED_KEY = {
    "rejection_sample_method": _LOSSY,
    "synthetic_acceptance_rates": _LOSSY,
    "synthetic_acceptance_length": _LOSSY,
    "fly_window_size": _LOSSY,
    "fly_entropy_threshold": _LOSSY,
    "fly_entropy_top_k": _LOSSY,
    "use_relaxed_acceptance_for_thinking": _LOSSY,
    "relaxed_topk": _LOSSY,
    "relaxed_delta": _LOSSY,
    "mask_token_id": _FROM_CHECKPOINT,
    "target_layer_ids": _FROM_CHECKPOINT,
    "eagle3_layers_to_capture": _FROM_CHECKPOINT,
    "quantization": _FROM_CHECKPOINT,
    "use_heterogeneous_vocab": "a drafter must have the model's tokenizer",
    "parallel_drafting": "only DFlash and DSpark draft in parallel, and they need no such key",
    "subfolder": "download that folder, and give its path as the model",
}
KNOWN_KEYS = (*_PATH_OF_KEY, *_SPEED_KEYS, *_REASON_OF_REFUSED_KEY)


def parse_speculative_config(text: str) -> Settings:
    """Return the settings that the JSON gives. One log line names the keys that have no effect."""
    try:
        fields = json.loads(text)
    except ValueError as error:
        raise SetupError(f"--speculative-config is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise SetupError("--speculative-config takes a JSON object")

    settings: Settings = {}
    keys_without_effect = []
    for key, value in fields.items():
        _check_known(key)
        if value is None:  # in both projects, null leaves a key unset
            continue
        if _has_no_effect(key, value):
            keys_without_effect.append(key)
            continue
        if key in _REASON_OF_REFUSED_KEY:
            raise SetupError(
                f"--speculative-config sets {key} to {value!r}, which is not supported: "
                f"{_REASON_OF_REFUSED_KEY[key]}."
            )
        path = _PATH_OF_KEY[key]
        setting = _translate(path, value)
        if settings.setdefault(path, setting) != setting:
            raise SetupError(f"--speculative-config gives {path} two values, under two names")
        if key == "sa_config":
            keys_without_effect += [f"{key}.{option}" for option in value]

    if keys_without_effect:
        log.warning(
            "These keys of --speculative-config have no effect here, and change no answer: %s",
            ", ".join(keys_without_effect),
        )
    return settings


def _check_known(key: str) -> None:
    if key in KNOWN_KEYS:
        return
    advice = "docs/configuration.md lists the keys."
    if suggestions := difflib.get_close_matches(key, KNOWN_KEYS, n=1, cutoff=0.7):
        advice = f"Did you mean {suggestions[0]}?"
    raise SetupError(f"--speculative-config: unknown key {key!r}. {advice}")


def _has_no_effect(key: str, value: Any) -> bool:
    if key == "attention_backend":
        return str(value).upper() in _VLLM_BACKENDS
    return key in _SPEED_KEYS or value in _HARMLESS_VALUES.get(key, ())


def _translate(path: str, value: Any) -> Any:
    """Return the value of our setting for the value of their key."""
    match path:
        case "speculative.method":
            method = str(value).lower()
            return "ngram" if method in _LOOKUP_METHODS else method
        case "speculative.model":
            return "ngram" if value == "[ngram]" else value
        case "speculative.lookup":
            if not isinstance(value, dict):
                raise SetupError(f"--speculative-config: sa_config is an object, not {value!r}")
            return True
        case "speculative.kv_layout":
            if str(value).upper() not in _KV_LAYOUT_OF_BACKEND:
                names = ", ".join([*_KV_LAYOUT_OF_BACKEND, *_VLLM_BACKENDS])
                raise SetupError(
                    f"--speculative-config: attention_backend is one of {names}, not {value!r}"
                )
            return _KV_LAYOUT_OF_BACKEND[str(value).upper()]
        case _:
            return value
