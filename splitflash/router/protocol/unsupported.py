"""This module refuses the options of other servers that we lack, so that none is ignored.

It lists those of OpenAI, vLLM, SGLang and llama.cpp that would change a reply. Front ends send many
of them with every request, so each passes at the values that change nothing. An option that only
tunes another, as `mirostat_tau` does, needs no entry. Other unknown fields are ignored.
"""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

from splitflash.router.protocol.errors import ApiError

_MAX_SAMPLERS = 32
# llama.cpp names a sampler by a word in a list, or by a letter in a string.
_USUAL_SAMPLER_ORDERS = (["top_k", "top_p", "min_p", "temperature"], ["k", "p", "m", "t"])


@dataclass(frozen=True)
class _Option:
    is_harmless: Callable[[Any], bool]
    # These are our names for the same thing. It is harmless to repeat the value that one has.
    synonyms: tuple[str, ...] = ()
    advice: str = ""


def _unless(*harmless_values: Any, synonyms: tuple[str, ...] = (), advice: str = "") -> _Option:
    return _Option(lambda value: value in harmless_values, synonyms, advice)


def _is_negative(value: Any) -> bool:
    return isinstance(value, int | float) and value < 0


def _is_usual_sampler_order(samplers: Any) -> bool:
    """Look only at the samplers that we have. The others differ by version, and must be off."""
    if not isinstance(samplers, list | str) or len(samplers) > _MAX_SAMPLERS:
        return False
    return not samplers or any(
        [name for name in samplers if name in order] == order for order in _USUAL_SAMPLER_ORDERS
    )


_USE_TRUNCATION = "The nearest options are top_p, top_k and min_p."
_USE_PENALTIES = "The nearest options are repetition_penalty and frequency_penalty."
_USE_TOKENIZE = "/tokenize gives a prompt's tokens."
_USE_MERGED_MODEL = "Merge the adapter into the model, and serve that."
_REASONING_IS_APART = "A chat's reasoning always comes apart from its content."
_USE_CHAT = "Use /v1/chat/completions."

_OPENAI_OPTIONS = {
    "audio": _unless(),
    "best_of": _unless(1, synonyms=("n",)),
    "function_call": _unless("none", advice="Use tool_choice."),
    "functions": _unless([], advice="Use tools."),
    "modalities": _unless(["text"]),
    "suffix": _unless(""),
    "web_search_options": _unless(),
}
_VLLM_OPTIONS = {
    "allowed_token_ids": _unless([], advice="The nearest option is logit_bias."),
    "bad_words": _unless([], advice="The nearest option is logit_bias."),
    "chat_template": _unless("", advice="Start the server with --chat-template."),
    "documents": _unless([], advice="Pass documents in a message."),
    "enable_response_messages": _unless(False),
    "guided_whitespace_pattern": _unless(),
    "kv_transfer_params": _unless({}, advice="The server moves KV between its workers itself."),
    "length_penalty": _unless(1),
    "logits_processors": _unless([]),
    "logprob_token_ids": _unless([], advice="Ask for the top logprobs."),
    "no_repeat_ngram_size": _unless(0, advice=_USE_PENALTIES),
    "previous_input_messages": _unless([], advice="Send the whole conversation in input."),
    "prompt_embeds": _unless(),
    "repetition_detection": _unless({}, advice=_USE_PENALTIES),
    "return_prompt_text": _unless(False, advice=_USE_TOKENIZE),
    "return_tokens_as_token_ids": _unless(False, advice="Use return_token_ids."),
    "structural_tag": _unless(advice="The nearest option is structured_outputs."),
    "truncate_prompt_tokens": _unless(advice=_USE_TOKENIZE),
    "use_beam_search": _unless(False),
    "vllm_xargs": _unless({}),
    "watermarking": _unless(False),
}
_SGLANG_OPTIONS = {
    "custom_logit_processor": _unless(),
    "custom_params": _unless({}),
    "extra_key": _unless("", synonyms=("cache_salt",)),
    "input_ids": _unless([], advice="/v1/completions takes token ids as its prompt."),
    "lora_path": _unless("", advice=_USE_MERGED_MODEL),
    "no_stop_trim": _unless(False, synonyms=("include_stop_str_in_output",)),
    "return_hidden_states": _unless(False),
    "return_prompt_token_ids": _unless(False, synonyms=("return_token_ids",)),
    "return_routed_experts": _unless(False),
    "return_sampling_mask": _unless(False),
    "separate_reasoning": _unless(True, advice=_REASONING_IS_APART),
    "session_params": _unless({}, advice="Send the whole prompt: its prefix is cached."),
    "stop_regex": _unless([], advice="The nearest option is stop."),
    "task": _unless(),
    "watermark": _unless({"enabled": False}),
}
_LLAMA_CPP_OPTIONS = {
    "adaptive_target": _Option(_is_negative, advice=_USE_TRUNCATION),
    "dry_multiplier": _unless(0, advice=_USE_PENALTIES),
    "dynatemp_range": _unless(0, advice="The nearest option is temperature."),
    "grammar_lazy": _unless(False, advice="A grammar holds from the answer's first token."),
    "lora": _unless([], advice=_USE_MERGED_MODEL),
    "min_keep": _unless(0, 1),
    "mirostat": _unless(0, advice=_USE_TRUNCATION),
    "n_cmpl": _unless(1, synonyms=("n",)),
    "n_indent": _unless(0, advice="The nearest option is stop."),
    "n_predict": _unless(-1, synonyms=("max_tokens", "max_completion_tokens")),
    "n_probs": _unless(0, synonyms=("top_logprobs", "logprobs")),
    "post_sampling_probs": _unless(False, advice="Logprobs are always the model's own."),
    "preserved_tokens": _unless([], advice="The nearest option is skip_special_tokens."),
    "reasoning_budget_message": _unless(""),
    "reasoning_budget_tokens": _unless(-1, synonyms=("thinking_token_budget",)),
    "reasoning_format": _unless("auto", "deepseek", advice=_REASONING_IS_APART),
    "repeat_penalty": _unless(1, synonyms=("repetition_penalty",)),
    "samplers": _Option(_is_usual_sampler_order, advice="The order of samplers is fixed."),
    "t_max_predict_ms": _unless(-1, 0, advice="The nearest option is max_tokens."),
    "thinking_budget_tokens": _unless(-1, synonyms=("thinking_token_budget",)),
    "top_n_sigma": _Option(lambda value: value == 0 or _is_negative(value), advice=_USE_TRUNCATION),
    "typical_p": _unless(1, advice=_USE_TRUNCATION),
    "xtc_probability": _unless(0, advice=_USE_TRUNCATION),
}
# A completion lacks these. Options of the chat template are not here: no server applies one to it.
_CHAT_OPTIONS = {
    "thinking_token_budget": _unless(-1, advice=_USE_CHAT),
    "tool_choice": _unless("none", "auto", advice=_USE_CHAT),
    "tools": _unless([], advice=_USE_CHAT),
    "top_logprobs": _unless(0, synonyms=("logprobs",)),
}
_OPTIONS = _OPENAI_OPTIONS | _VLLM_OPTIONS | _SGLANG_OPTIONS | _LLAMA_CPP_OPTIONS | _CHAT_OPTIONS
UNSUPPORTED_FIELD_NAMES = list(_OPTIONS)


def refuse_unsupported_options(body: dict[str, Any], route_fields: Collection[str]) -> None:
    """Raise `ApiError` for the first option that asks for something that this route cannot do."""
    for name, option in _OPTIONS.items():
        value = body.get(name)
        if value is None or name in route_fields or option.is_harmless(value):
            continue
        synonyms = [synonym for synonym in option.synonyms if synonym in route_fields]
        if any(body.get(synonym) == value for synonym in synonyms):
            continue
        place = " on this route" if name in _CHAT_OPTIONS else ""
        advice = f"Use {synonyms[0]}." if synonyms else option.advice
        raise ApiError(f"{name} is not supported{place}. {advice}".rstrip(), name)
