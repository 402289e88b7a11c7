"""Holds the hooks that schemathesis loads, in the clients' environment.

A random body names the wrong model or asks for too many tokens, so it would never reach the engine.
These hooks repair four bodies in five in such respects. A value of the wrong type stays.
"""

import json
import os
import zlib
from pathlib import Path

import schemathesis

VOCAB_SIZE = int(os.environ["FUZZ_VOCAB_SIZE"])
UPPER_BOUNDS = {
    "prompt": VOCAB_SIZE,
    "tokens": VOCAB_SIZE,
    "stop_token_ids": VOCAB_SIZE,
    "n": 4,
    "min_tokens": 3,
}
MAX_TOKENS_FIELDS = {
    "/v1/completions": ("max_tokens", "max_completion_tokens"),
    "/v1/chat/completions": ("max_tokens", "max_completion_tokens"),
    "/v1/responses": ("max_output_tokens",),
    "/v1/messages": ("max_tokens",),
}
# A request may have only one of these.
STRUCTURED_OUTPUT_FIELDS = (
    "response_format",
    "structured_outputs",
    "json_schema",
    "regex",
    "guided_json",
    "guided_regex",
    "guided_choice",
)


def wrap_below(value, bound):
    """Bring a positive integer, or each one in a list, below `bound`."""
    if isinstance(value, list):
        return [wrap_below(item, bound) for item in value]
    if type(value) is int and value > 0:
        return value % bound
    return value


def tools_named_by(tool_choice, path):
    """Return the tools that a choice names. In OpenAI's APIs, it names each in a tool's form."""
    if path.startswith("/v1/messages"):
        return [{"name": tool_choice.get("name", "a"), "input_schema": {"type": "object"}}]
    match tool_choice:
        case {"tools": [*tools]} | {"allowed_tools": {"tools": [*tools]}}:
            return tools
    return [tool_choice]


def repair(path, body, random_number):
    body = body | {"model": "tiny"}
    for key in UPPER_BOUNDS.keys() & body.keys():
        body[key] = wrap_below(body[key], UPPER_BOUNDS[key])
    for key in MAX_TOKENS_FIELDS.get(path, ()):
        max_tokens = body.get(key) or 0
        if type(max_tokens) is int and max_tokens >= 0:
            body[key] = 2 + max_tokens % 10
    if path in MAX_TOKENS_FIELDS and random_number % 4 == 0:
        body.setdefault("stream", True)  # Among so many fields, chance would rarely set this one.
    if body.get("n") == 0:
        body["n"] = 1
    if body.get("prompt") in ("", []):
        body["prompt"] = "a"
    if isinstance(body.get("logit_bias"), dict):
        logit_bias = {}
        for key, bias in body["logit_bias"].items():
            token_id = str(int(key) % VOCAB_SIZE) if key.isdecimal() else key
            logit_bias[token_id] = bias
        body["logit_bias"] = logit_bias
    if body.get("top_logprobs"):
        body["logprobs"] = True

    # A named tool must be among the tools.
    tools = body.get("tools")
    tool_choice = body.get("tool_choice")
    if isinstance(tool_choice, dict) and isinstance(tools, list | None):
        body["tools"] = [*(tools or []), *tools_named_by(tool_choice, path)]

    given = [key for key in STRUCTURED_OUTPUT_FIELDS if body.get(key) is not None]
    for key in given:
        if key != given[random_number % len(given)]:
            del body[key]
    return body


@schemathesis.hook
def before_call(context, case, kwargs):
    # The body's checksum stands in for chance, so that a replayed case is repaired the same way.
    checksum = zlib.crc32(ascii(case.body).encode())
    if isinstance(case.body, dict) and checksum % 5 != 0:
        case.body = repair(case.path, case.body, random_number=checksum // 5)


@schemathesis.hook
def after_call(context, case, response):
    """Record each status. A stream can fail after its status, so its last events are kept too."""
    lines = response.content.split(b"\n")
    events = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: {")]
    last_events = [json.loads(event) for event in events[-2:]]
    record = {"path": case.path, "status": response.status_code, "last_events": last_events}
    with Path(f"responses-{os.getpid()}.jsonl").open("a") as file:
        file.write(json.dumps(record) + "\n")
