"""An option of another server passes where it changes nothing, and is otherwise refused by name."""

import json

import pytest

from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.parsing import parse_body
from splitflash.router.protocol.requests import CompletionRequest
from tests.support.server import user

CHAT = (ChatRequest, {"messages": user("a")})
COMPLETION = (CompletionRequest, {"prompt": "a"})
LLAMA_CPP_DEFAULTS = {
    "n_predict": -1,
    "n_keep": 0,
    "n_probs": 0,
    "min_keep": 0,
    "typical_p": 1.0,
    "top_n_sigma": -1.0,
    "xtc_probability": 0.0,
    "xtc_threshold": 0.1,
    "dynatemp_range": 0.0,
    "dynatemp_exponent": 1.0,
    "repeat_penalty": 1.0,
    "repeat_last_n": 64,
    "dry_multiplier": 0.0,
    "dry_base": 1.75,
    "dry_sequence_breakers": ["\n", ":"],
    "adaptive_target": -1.0,
    "mirostat": 0,
    "mirostat_tau": 5.0,
    "reasoning_format": "auto",
    "cache_prompt": True,
    "samplers": ["penalties", "dry", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
}


def parse(route, **fields):
    body_type, required = route
    return parse_body(json.dumps(required | fields).encode(), body_type)


@pytest.mark.parametrize("route", [CHAT, COMPLETION])
@pytest.mark.parametrize(
    "fields",
    [
        LLAMA_CPP_DEFAULTS,
        {"samplers": "edkypmxt", "top_n_sigma": 0},
        {"separate_reasoning": True, "stream_reasoning": True, "no_stop_trim": False},
        {"use_beam_search": False, "spaces_between_special_tokens": True, "bad_words": []},
        {"reasoning": None, "tools": [], "tool_choice": "auto", "include_reasoning": True},
        # A front end for many servers sends one setting under each of its names.
        {"max_tokens": 9, "n_predict": 9, "repetition_penalty": 1.1, "repeat_penalty": 1.1},
        {"n": 3, "best_of": 3, "n_cmpl": 3},
        # A client may send one body to both routes.
        {"prompt": "a", "messages": user("a"), "include_reasoning": False},
        {"chat_template_kwargs": {"enable_thinking": False}, "reasoning_effort": "low"},
        {"add_generation_prompt": False, "thinking": {"type": "disabled"}},
    ],
)
def test_values_that_change_nothing_pass(route, fields):
    parse(route, **fields)


@pytest.mark.parametrize(
    ("route", "name", "value", "advice"),
    [
        (CHAT, "n_predict", 8, "Use max_tokens."),
        (CHAT, "repeat_penalty", 1.1, "Use repetition_penalty."),
        (CHAT, "n_probs", 5, "Use top_logprobs."),
        (COMPLETION, "n_probs", 5, "Use logprobs."),
        (CHAT, "mirostat", 1, "top_p"),
        (CHAT, "dry_multiplier", 0.8, "repetition_penalty"),
        (CHAT, "xtc_probability", 0.5, "min_p"),
        (CHAT, "top_n_sigma", 1, "min_p"),
        (CHAT, "adaptive_target", "high", "min_p"),
        (CHAT, "samplers", ["temperature", "top_k", "top_p", "min_p"], "order"),
        (CHAT, "samplers", "kt", "order"),
        (CHAT, "samplers", 7, "order"),
        (CHAT, "reasoning_format", "none", "apart"),
        (CHAT, "separate_reasoning", False, "apart"),
        (CHAT, "reasoning_budget_tokens", 0, "Use thinking_token_budget."),
        (CHAT, "logprob_token_ids", [5], "top logprobs"),
        (COMPLETION, "tools", [{}], "/v1/chat/completions"),
        (COMPLETION, "thinking_token_budget", 0, "/v1/chat/completions"),
        (COMPLETION, "top_logprobs", 3, "Use logprobs."),
    ],
)
def test_other_values_are_refused_with_our_nearest_option(route, name, value, advice):
    with pytest.raises(ApiError, match=f"^{name} is not supported.*{advice}") as refusal:
        parse(route, max_tokens=9, top_p=1, **{name: value})
    assert (refusal.value.status, refusal.value.param) == (400, name)


@pytest.mark.parametrize(
    ("fields", "vllm_fields"),
    [
        ({"reasoning": {}, "thinking": {}}, {}),
        ({"reasoning": {"effort": "low", "enabled": True}}, {"reasoning_effort": "low"}),
        ({"reasoning": {"enabled": False}}, {"reasoning_effort": "none"}),
        ({"reasoning": {"enabled": True}}, {"chat_template_kwargs": {"enable_thinking": True}}),
        ({"thinking": {"type": "disabled"}}, {"reasoning_effort": "none"}),
        (
            {"thinking": {"type": "enabled", "budget_tokens": 9}},
            {"chat_template_kwargs": {"enable_thinking": True}, "thinking_token_budget": 9},
        ),
        ({"reasoning": {"effort": "low"}, "reasoning_effort": "max"}, {"reasoning_effort": "max"}),
    ],
)
def test_other_servers_reasoning_switches_are_followed(fields, vllm_fields):
    switches = {"reasoning", "thinking"}
    expected = parse(CHAT, **vllm_fields).model_dump(exclude=switches)
    assert parse(CHAT, **fields).model_dump(exclude=switches) == expected
