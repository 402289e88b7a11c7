"""Loaded by schemathesis, in the clients' environment.

Random bodies name the wrong model, or ask for more tokens than there are, and would never reach the
engine. So most are mended in just those respects. Values of the wrong type stay as they are.
"""

import json
import os
import zlib
from pathlib import Path

import schemathesis

VOCAB = int(os.environ["FUZZ_VOCAB"])
FORMS = (
    "response_format",
    "structured_outputs",
    "json_schema",
    "regex",
    "guided_json",
    "guided_regex",
    "guided_choice",
)


def within(value, size):
    if isinstance(value, list):
        return [within(item, size) for item in value]
    return value % size if type(value) is int and value > 0 else value


def mended(body, luck):
    body = body | {"model": "tiny"}
    sizes = {"prompt": VOCAB, "stop_token_ids": VOCAB, "n": 4, "min_tokens": 3}
    for key in sizes.keys() & body.keys():
        body[key] = within(body[key], sizes[key])
    for key in ("max_tokens", "max_completion_tokens"):
        if type(asked := body.get(key) or 0) is int and asked >= 0:
            body[key] = 2 + asked % 10
    if body.get("n") == 0:
        body["n"] = 1
    if body.get("prompt") in ("", []):
        body["prompt"] = "a"
    if isinstance(bias := body.get("logit_bias"), dict):
        body["logit_bias"] = {
            str(int(key) % VOCAB) if key.isdecimal() else key: value for key, value in bias.items()
        }
    if body.get("top_logprobs"):
        body["logprobs"] = True
    tools, choice = body.get("tools"), body.get("tool_choice")
    if isinstance(choice, dict) and isinstance(tools, list | None):
        body["tools"] = [*(tools or []), choice]
    forms = [key for key in FORMS if body.get(key) is not None]
    for key in forms:
        if key != forms[luck % len(forms)]:
            del body[key]
    return body


@schemathesis.hook
def before_call(context, case, kwargs):
    # By the body's checksum, so that a case is the same when it is replayed.
    luck, lot = divmod(zlib.crc32(ascii(case.body).encode()), 5)
    if isinstance(case.body, dict) and lot != 0:
        case.body = mended(case.body, luck)


@schemathesis.hook
def after_call(context, case, response):
    """A stream fails after its status has gone out, so its last events are recorded too."""
    ending = response.content.split(b"\n\n")[-3:] if response.content[:5] == b"data:" else []
    entry = [case.path, response.status_code, [part.decode() for part in ending]]
    with Path("responses.jsonl").open("a") as file:
        file.write(json.dumps(entry) + "\n")
