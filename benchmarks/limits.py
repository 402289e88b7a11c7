"""This sends every request field at its limits to a real server, and prints what each costs.

A field goes at ten times its usual size, at its limit, at its limit with the largest `n`, and just
past its limit. The model is tiny and random, so the figures show the server's own work. The exit
status is 1 if a row is marked as failed.

Run it from the project's root: python -m benchmarks.limits [part of a field's name ...]
"""

import contextlib
import io
import json
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import httpx
import psutil

from splitflash.router.protocol import limits
from splitflash.signals import signals_interrupt
from tests.support.checkpoints import save_target
from tests.support.server import Server, user

MAX_MODEL_LEN = 1024
VOCAB_SIZE = 2048
MAX_N = limits.MAX_CHOICES_PER_PROMPT
MAX_REFUSAL_S = 1
MAX_ROUTER_BYTES = 2 << 30
MAX_PAUSE_S = 0.25
REQUEST_TIMEOUT_S = 100
MB = 1e6
COMPLETIONS = "/v1/completions"
# The limits on a whole body also count the other fields, which take less than this.
SLACK = 100


@dataclass(frozen=True)
class Field:
    """Makes a request's fields for a size. `past` is the size to refuse, if not `limit + 1`."""

    name: str
    make: Callable[[int], dict]
    usual: int
    limit: int
    past: int | None = None
    scales_with_n: bool = True


def token_ids(length):
    return [4 + index % 250 for index in range(length)]


def nested(depth):
    return [nested(depth - 1)] if depth else 0


def distinct_keys(count):
    return {f"{index:x}": 0 for index in range(count)}


def tool(index, **function):
    parameters = {"properties": {"a": {"type": "integer"}}, "additionalProperties": False}
    return {"function": {"name": f"f{index}", "parameters": parameters} | function}


def chat(**fields):
    return {"messages": user("a")} | fields


def optional_strings(count):
    properties = {f"p{index:04}": {"type": "string"} for index in range(count)}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def chain_of_refs(length):
    definitions = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return {"$ref": "#/$defs/0", "$defs": definitions | {str(length): {"type": "null"}}}


def earlier_calls(arguments):
    calls = [{"function": {"name": "f", "arguments": text}} for text in arguments]
    return {"messages": [{"role": "assistant", "tool_calls": calls}]}


def chat_of_parts(count):
    return {"messages": user([{"type": "text", "text": "a"}] * count)}


def forced(tools):
    return chat(tools=tools, tool_choice="required")


def unused_tool(values):
    return chat(tools=[tool(0, parameters={"enum": values})], tool_choice="none")


def choices(count):
    return {"guided_choice": [f"{index:05}" for index in range(count)]}


def described(num_chars):
    return {"guided_json": {"type": "integer", "description": "a" * num_chars}}


def prompts_with_schema(count):
    return described(10_000) | {"prompt": ["a"] * count}


def with_prompt_ids(length):
    return {"prompt": token_ids(length), "return_token_ids": True}


def prompts_with_max_n(count):
    return {"prompt": ["a"] * count, "n": MAX_N}


def to(route, **fields):
    """Name the route of a request that is neither a chat nor a completion."""
    return {"route": route} | fields


def responses(**fields):
    return to("/v1/responses", **{"input": "a"} | fields)


def messages(**fields):
    return to("/v1/messages", **chat(**fields))


def functions(count):
    return [{"type": "function"} | tool(at)["function"] for at in range(count)]


def namespaces(count):
    return [{"type": "namespace", "name": f"n{at}", "tools": functions(128)} for at in range(count)]


def client_tools(count):
    return [{"name": f"f{at}", "input_schema": {"type": "object"}} for at in range(count)]


def chain_of_rules(length):
    rules = "".join(f'r{at} ::= "a" r{at + 1}\n' for at in range(1, length - 1))
    return {"grammar": f'root ::= r1\n{rules}r{length - 1} ::= "b"'}


def tokenize(length):
    return to("/tokenize", prompt="a" * length, return_token_strs=True)


def detokenize(length):
    return to("/detokenize", tokens=token_ids(length))


def metadata_keys(count):
    return responses(metadata=distinct_keys(count))


def compact(value):
    return json.dumps(value, separators=(",", ":"))


ROOM = MAX_MODEL_LEN - 8  # A prompt of this length leaves room for a short answer.
BODY = limits.MAX_BODY_BYTES
VALUES = limits.MAX_JSON_VALUES
CONTAINERS = limits.MAX_JSON_CONTAINERS
GRAMMAR = limits.MAX_GRAMMAR_BYTES
RENDERS_TOOLS = (
    "{% for tool in tools or [] %}{{ (tool | tojson)[:1] }}{% endfor %}"
    "{% for m in messages %}{% for c in m.tool_calls or [] %}{{ (c | tojson)[:56] }}"
    "{% endfor %}{% endfor %}"
)
# Without `ignore_eos` an answer may end early, so its reply is refused only once it has grown.
LONG_ANSWERS = {"max_tokens": 1000, "ignore_eos": True, "logprobs": 20}
SCORED = {"prompt": token_ids(ROOM), "echo": True}

# A chat's fields are limited by the context, which has one token for each character here.
FIELDS = [
    Field("n", lambda n: {"n": n}, 1, MAX_N, scales_with_n=False),
    Field("prompt: token ids", lambda n: {"prompt": token_ids(n)}, 50, ROOM, MAX_MODEL_LEN),
    Field("prompt: characters", lambda n: {"prompt": "a" * n}, 50, ROOM, MAX_MODEL_LEN),
    Field("prompt: list", lambda n: {"prompt": ["a"] * n}, 8, 2048, scales_with_n=False),
    Field("prompt: list, n 128", prompts_with_max_n, 1, 16, scales_with_n=False),
    Field("max_tokens", lambda n: {"max_tokens": n, "ignore_eos": True}, 16, MAX_MODEL_LEN - 1),
    Field("min_tokens, of 64", lambda n: {"min_tokens": n, "max_tokens": 64}, 4, 64),
    Field("logprobs", lambda n: {"logprobs": n}, 1, 20),
    Field("logprobs with echo", lambda n: SCORED | {"logprobs": n}, 1, 20),
    Field("prompt_logprobs", lambda n: {"prompt": token_ids(ROOM), "prompt_logprobs": n}, 1, 20),
    Field("return_token_ids", with_prompt_ids, 50, ROOM, MAX_MODEL_LEN),
    Field("thinking_token_budget", lambda n: chat(thinking_token_budget=n), 100, 2**63 - 1),
    Field("top_logprobs", lambda n: chat(logprobs=True, top_logprobs=n), 1, 20),
    Field("stop: strings", lambda n: {"stop": [f"{at:256}" for at in range(n)]}, 2, 32),
    Field("stop: characters", lambda n: {"stop": "a" * n}, 8, 256),
    Field("stop_token_ids", lambda n: {"stop_token_ids": list(range(1000, 1000 + n))}, 2, 1024),
    Field("logit_bias", lambda n: {"logit_bias": dict.fromkeys(range(n), 1)}, 10, 1024),
    Field("cache_salt", lambda n: {"cache_salt": "a" * n}, 32, 1024),
    Field("seed", lambda n: {"seed": n, "temperature": 1}, 42, 2**64 - 1),
    Field("priority", lambda n: {"priority": n}, 1, 2**63 - 1),
    Field("temperature", lambda n: {"temperature": n, "top_p": 0.99, "min_p": 0.01}, 1, 100),
    Field("top_k: digits", lambda n: {"top_k": 10**n - 1, "temperature": 1}, 2, 400),
    Field("repetition_penalty", lambda n: {"repetition_penalty": n}, 1, 100),
    Field("other penalties", lambda n: {"presence_penalty": n, "frequency_penalty": n}, 0, 2),
    Field("messages", lambda n: {"messages": user("a") * n}, 4, 111, 113),
    Field("content: parts", chat_of_parts, 2, 495, 512),
    Field("tool_calls", lambda n: earlier_calls(["{}"] * n), 1, 17, 19),
    Field("tools", lambda n: forced([tool(at) for at in range(n)]), 4, 128),
    Field("tools: name", lambda n: forced([tool(0, name="f" * n)]), 16, 256),
    Field("tools: values", lambda n: unused_tool([0.1 + 0.2] * n), 20, VALUES - SLACK, VALUES),
    Field("schema: bytes", described, 500, GRAMMAR - 2 * SLACK, GRAMMAR),
    # The parser follows about 500 optional properties. Far more take too long even to compile.
    Field("schema: properties", lambda n: {"guided_json": optional_strings(n)}, 10, 450, 4500),
    Field("schema: prompts", prompts_with_schema, 8, 2048, scales_with_n=False),
    Field("schema: $refs", lambda n: {"guided_json": chain_of_refs(n)}, 4, 255),
    Field("regex: characters", lambda n: {"regex": "a" * n}, 40, GRAMMAR - SLACK, GRAMMAR),
    Field("grammar: rules", chain_of_rules, 10, limits.MAX_GBNF_RULES_AND_GROUPS),
    Field("choice: strings", choices, 4, 13_000, 13_200),
    Field("chat_template_kwargs", lambda n: chat(chat_template_kwargs=distinct_keys(n)), 2, 1024),
    Field("body: bytes", lambda n: {"user": "a" * n}, 1000, BODY - SLACK, BODY),
    Field("body: depth", lambda n: {"metadata": nested(n - 1)}, 4, 64),
    Field("body: arrays", lambda n: {"metadata": [[]] * n}, 20, CONTAINERS - SLACK, CONTAINERS),
]
# These routes take no `n`.
OTHER_ROUTES_FIELDS = [
    Field("/v1/responses: tools", lambda n: responses(tools=functions(n)), 4, 128),
    Field("/v1/responses: input", lambda n: responses(input=user("a") * n), 4, 111, 113),
    Field("/v1/responses: metadata", metadata_keys, 4, limits.MAX_METADATA_ENTRIES),
    Field("/v1/messages: tools", lambda n: messages(tools=client_tools(n)), 4, 128),
    Field("/v1/messages: stop_sequences", lambda n: messages(stop_sequences=["ab"] * n), 2, 32),
    Field("/tokenize: characters", tokenize, 500, limits.MAX_COUNTED_TOKENS),
    Field("/detokenize: tokens", detokenize, 500, VALUES - SLACK, VALUES),
]
FIELDS += [replace(field, scales_with_n=False) for field in OTHER_ROUTES_FIELDS]

# These fields have no limit but the body's, or go as far past their own as a body allows.
OVERSIZED = {
    "prompt: 4M token ids": lambda: {"prompt": [5] * 4_000_000},
    "prompt: 2,048 x 2,000 ids": lambda: {"prompt": [[5] * 2000] * 2048},
    "prompt: 8 MB of text": lambda: {"prompt": "a " * 4_000_000},
    "prompt: 2M strings": lambda: {"prompt": ["a"] * 2_000_000},
    "messages: 60,000": lambda: {"messages": user("a") * 60_000},
    "messages: 250,000 numbers": lambda: {"messages": [1] * 250_000},
    "content: 60,000 parts": lambda: chat_of_parts(60_000),
    "content: 250,000 numbers": lambda: {"messages": user([1] * 250_000)},
    "tool_calls: 30,000": lambda: earlier_calls(["{}"] * 30_000),
    "arguments: 2.4M arrays": lambda: earlier_calls([compact([[]] * 60_000)] * 40),
    "schema: 250,000 floats": lambda: {"guided_json": {"enum": [0.1 + 0.2] * 250_000}},
    "schema: 4M values as text": lambda: {"guided_json": compact({"enum": [0] * 4_000_000})},
    "regex: 8 MB": lambda: {"regex": "a" * 8_000_000},
    "choice: 250,000 numbers": lambda: {"guided_choice": [1] * 250_000},
    "kwargs: 250,000": lambda: chat(chat_template_kwargs=distinct_keys(250_000)),
    "logit_bias: 250,000": lambda: {"logit_bias": distinct_keys(250_000)},
    "stop: 250,000 numbers": lambda: {"stop": [1] * 250_000},
    "stop_token_ids: 4M": lambda: {"stop_token_ids": [1] * 4_000_000},
    "structured_outputs: 250,000 keys": lambda: {"structured_outputs": distinct_keys(250_000)},
    "reply: 43M entries": lambda: prompts_with_max_n(16) | LONG_ANSWERS,
    "model: 8 MB": lambda: {"model": "a" * 8_000_000},
    "grammar: 8 MB": lambda: {"grammar": "root ::= " + '"a" ' * 1_300_000},
    "/v1/responses: 60,000 items": lambda: responses(input=user("a") * 60_000),
    "/v1/responses: 100 namespaces": lambda: responses(tools=namespaces(100)),
    "/v1/responses: 250,000 metadata": lambda: metadata_keys(250_000),
    "/v1/responses: 8 MB of text": lambda: responses(input="a " * 4_000_000),
    "/v1/messages: 60,000 messages": lambda: messages(messages=user("a") * 60_000),
    "/v1/messages: 60,000 blocks": lambda: messages(**chat_of_parts(60_000)),
    "/v1/messages: 250,000 numbers": lambda: messages(messages=user([1] * 250_000)),
    "/tokenize: 8 MB of text": lambda: tokenize(8_000_000),
    "/tokenize: 60,000 messages": lambda: to("/tokenize", messages=user("a") * 60_000),
    "/detokenize: 2M tokens": lambda: detokenize(2_000_000),
    "body: 2.7M arrays": lambda: {"metadata": [[]] * 2_700_000},
}
# The server or the chat template leaves these out of the prompt, so they have to be served.
IGNORED = {
    "unknown: 4M values": lambda: {"metadata": [0] * 4_000_000},
    "unknown: 250,000 fields": lambda: {f"_{key}": 0 for key in distinct_keys(250_000)},
    "unknown: 700,000 fields": lambda: {f"_{key}": 0 for key in distinct_keys(700_000)},
    "unknown: 4M escapes": lambda: {"user": "\\" * 4_000_000},
    "tools: 8 MB description": lambda: chat(tools=[tool(0, description="a" * 8_000_000)]),
    "tools: 19,000 long numbers": lambda: unused_tool([10**399] * 19_000),
    "reasoning_effort: 8 MB": lambda: chat(reasoning_effort="a" * 8_000_000),
    "/v1/responses: 8 MB description": lambda: responses(
        tools=[{"type": "function", "name": "f", "description": "a" * 8_000_000}]
    ),
    "/v1/messages: 250,000 unknown fields": lambda: messages(**distinct_keys(250_000)),
    "message name: 8 MB": lambda: {"messages": [{"role": "user", "name": "a" * 8_000_000}]},
}


def cases():
    """Yield each row's name, its case, a function that makes its fields, and if it is served."""
    for field in FIELDS:
        sizes = {"usual x 10": min(10 * field.usual, field.limit), "limit": field.limit}
        for case, size in sizes.items():
            yield field.name, f"{case}: {size:,}", lambda f=field, s=size: f.make(s), True
        if field.scales_with_n:
            yield field.name, "limit, n 128", lambda f=field: f.make(f.limit) | {"n": MAX_N}, True
        past = field.past or field.limit + 1
        yield field.name, f"past: {past:,}", lambda f=field, s=past: f.make(s), False
    for name, make in OVERSIZED.items():
        yield name, "far past", make, False
    for name, make in IGNORED.items():
        yield name, "ignored", make, True


class Watcher(threading.Thread):
    """Samples memory while a request runs, and times /live, which shows the router's pauses."""

    def __init__(self, client, router, workers):
        super().__init__()
        self._client = client
        self._router = router
        self._workers = workers
        self._done = threading.Event()
        self.samples = [self._sample()]
        self.longest_pause_s = 0

    def run(self):
        while not self._done.wait(0.02):
            started_at = time.monotonic()
            self._client.get("/live")
            self.longest_pause_s = max(self.longest_pause_s, time.monotonic() - started_at)
            self.samples.append(self._sample())

    def finish(self):
        """Return the router's peak, its growth, and the workers' growth, all in bytes."""
        self._done.set()
        self.join()
        router, workers = zip(*self.samples, self._sample(), strict=True)
        return max(router), max(router) - router[0], max(workers) - workers[0]

    def _sample(self):
        worker_bytes = sum(worker.memory_info().rss for worker in self._workers)
        return self._router.memory_info().rss, worker_bytes


def measure(server, probe_client, fields, is_served):
    """Send one request, and return the cells of its row. The last says what failed, if anything."""
    route = fields.pop("route", "/v1/chat/completions" if "messages" in fields else COMPLETIONS)
    defaults = {"max_tokens": 4, "temperature": 0}
    if route == COMPLETIONS:
        defaults["prompt"] = "a"
    data = compact(defaults | fields).encode()
    router = psutil.Process(server.process.pid)
    workers = [psutil.Process(worker["pid"]) for worker in server.workers()]

    watcher = Watcher(probe_client, router, workers)
    watcher.start()
    cpu_s_before = sum(router.cpu_times()[:2])
    started_at = time.monotonic()
    try:
        response = server.http.post(route, content=data, timeout=REQUEST_TIMEOUT_S)
    except httpx.TimeoutException:
        response = httpx.Response(504, json={"error": {"message": "no reply in time"}})
    elapsed_s = time.monotonic() - started_at
    cpu_s = sum(router.cpu_times()[:2]) - cpu_s_before
    peak_bytes, router_growth, worker_growth = watcher.finish()

    was_served = response.status_code == 200
    message = "" if was_served else response.json()["error"]["message"]
    # A compiler cannot be interrupted, so a grammar is only found too slow once it is done.
    may_take_long = is_served or "too slow" in message
    checks = {
        "status": was_served == is_served and response.status_code < 500,
        "slow refusal": may_take_long or elapsed_s < MAX_REFUSAL_S,
        "memory": peak_bytes < MAX_ROUTER_BYTES,
        "pause": watcher.longest_pause_s < MAX_PAUSE_S,
    }
    return [
        str(response.status_code),
        f"{elapsed_s:.2f}",
        f"{cpu_s:.2f}",
        f"{watcher.longest_pause_s:.2f}",
        f"{router_growth / MB:.0f}",
        f"{worker_growth / MB:.0f}",
        message[:60].replace("|", "/"),
        ", ".join(name for name, passed in checks.items() if not passed),
    ]


def print_row(cells):
    print(f"| {' | '.join(cells)} |", file=sys.__stdout__, flush=True)


def save_model(folder):
    save_target(folder, vocab_size=VOCAB_SIZE, max_position_embeddings=MAX_MODEL_LEN)
    # The template writes out each tool, but keeps only its start, so that 128 fit the context.
    template = folder / "chat_template.jinja"
    template.write_text(template.read_text() + RENDERS_TOOLS)


def main(wanted_names):
    num_failed = 0
    with signals_interrupt(), contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        save_model(folder)
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))  # `Server` prints its log.
        settings = {"model": str(folder), "speculative.model": "none", "kv_cache.max_tokens": 2**18}
        server = stack.enter_context(Server(settings))
        probe_client = stack.enter_context(
            httpx.Client(base_url=server.url, timeout=None, trust_env=False)
        )

        headings = ["Field", "Case", "Status", "Seconds", "Router CPU s", "Router pause s"]
        headings += ["Router +MB", "Workers +MB", "Refusal", "Failed"]
        print_row(headings)
        print_row(["---"] * len(headings))
        for name, case, make_fields, is_served in cases():
            if wanted_names and not any(wanted in name for wanted in wanted_names):
                continue
            cells = measure(server, probe_client, make_fields(), is_served)
            print_row([name, case, *cells])
            num_failed += bool(cells[-1])
    return 1 if num_failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
