"""Plays the worst neighbours that a shared server can have: legal clients that ask for a lot.

`benchmarks/neighbours.py` times what each costs a bystander, and chaos has them among its traffic.
This module imports no torch, so that a process of its own starts at once.
"""

import contextlib
import http.client
import json
import random
import resource
import socket
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

COMPLETIONS = "/v1/completions"
CHAT = "/v1/chat/completions"
REPLY_TIMEOUT_S = 200
LARGE_BODY_BYTES = 8_000_000
READ_BYTES = 1 << 20


class Target(NamedTuple):
    """Says what a neighbour has to know of a server on loopback."""

    port: int
    max_model_len: int  # prompts and answers are shortened to fit
    lone_byte_token_id: int  # this token decodes to U+FFFD, however often it is repeated
    patience_s: float  # a silent client hangs up by itself after this long


class Outcome(NamedTuple):
    """Says what became of one request or connection."""

    status: int | None  # there is none if the server sent no reply
    detail: str = ""


def find_lone_byte_token_id(tokenizer):
    """Return the id of the byte 0x80 in a byte-level BPE. It can only continue a character."""
    return tokenizer.convert_tokens_to_ids("\N{LATIN CAPITAL LETTER G WITH CEDILLA}")


def encode(body):
    return json.dumps(body, separators=(",", ":")).encode()


def post(target, route, payload):
    """Send a request, and read its reply to the end without keeping it."""
    connection = http.client.HTTPConnection("127.0.0.1", target.port, timeout=REPLY_TIMEOUT_S)
    with contextlib.closing(connection):
        # A server may refuse a body before it has all of it, and its reply can still be read.
        with contextlib.suppress(ConnectionError):
            connection.request("POST", route, payload, {"Content-Type": "application/json"})
        return read_reply(connection.sock)


def read_reply(connection):
    response = http.client.HTTPResponse(connection)
    with contextlib.closing(response):
        try:
            response.begin()
            if response.status != 200:
                return Outcome(response.status, response.read().decode())
            while response.read(READ_BYTES):
                pass
        except TimeoutError:
            return Outcome(None, "left open")
        except (ConnectionError, http.client.IncompleteRead):
            return Outcome(None, "closed")
    return Outcome(200)


def complete(target, **body):
    return post(target, COMPLETIONS, encode(body))


def random_token_ids(num_tokens):
    """Return a prompt that is in no prefix cache, of ids that every test vocabulary has."""
    return random.Random().choices(range(20, 250), k=num_tokens)


def optional_strings_schema(num_properties):
    properties = {f"p{index}": {"type": "string"} for index in range(num_properties)}
    return {"type": "object", "properties": properties}


# Each neighbour takes a `Target`, and returns the outcome of everything that it sent.


def large_schema(target):
    """It asks for 64 choices under a schema of 2,000 optional strings."""
    schema = optional_strings_schema(2000)
    return [complete(target, prompt="JSON:", n=64, max_tokens=8, json_schema=schema)]


def prompt_logprobs(target):
    """It asks for 128 choices that each echo 4,000 token ids, with 20 logprobs for each."""
    prompt = random_token_ids(min(4000, target.max_model_len - 1))
    return [complete(target, prompt=prompt, echo=True, logprobs=20, n=128, max_tokens=1)]


def slow_masks(target):
    """It asks for 8 choices under a schema whose masks are quick at first, and then slow."""
    schema = {
        "type": "object",
        "properties": {"kind": {"enum": ["a", "b"]}, "fields": optional_strings_schema(2400)},
        "required": ["kind", "fields"],
    }
    return [complete(target, prompt="JSON:", n=8, max_tokens=48, json_schema=schema)]


def many_token_ids(target):
    """It sends one prompt of 4 million token ids."""
    return [complete(target, prompt=[7] * 4_000_000)]


def many_messages(target):
    """It sends one conversation of 60,000 messages."""
    messages = [{"role": role, "content": "Hello"} for role in ("user", "assistant")] * 30_000
    return [post(target, CHAT, encode({"messages": messages}))]


def large_bodies(target):
    """It sends 120 bodies of 8 MB at once."""
    num_bodies = 120
    payload = encode({"prompt": "word " * (LARGE_BODY_BYTES // 5)})
    with ThreadPoolExecutor(num_bodies) as pool:
        return list(pool.map(lambda _: post(target, COMPLETIONS, payload), range(num_bodies)))


def silent_connections(target):
    """It opens 200 connections that send nothing, and 20 whose uploads stall."""
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: a\r\nContent-Length: 1000\r\n\r\n{{".encode()
    with open_connections(target, 220) as connections:
        for connection in connections[:20]:
            connection.sendall(head)
        deadline = time.monotonic() + target.patience_s
        outcomes = []
        for connection in connections:
            connection.settimeout(max(deadline - time.monotonic(), 0.001))
            outcomes.append(read_reply(connection))
        return outcomes


def connection_flood(target):
    """It holds 1,100 silent connections, and then asks for /health."""
    with open_connections(target, 1101) as (*_, probe):
        probe.settimeout(target.patience_s)
        with contextlib.suppress(ConnectionError):
            probe.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n")
        return [read_reply(probe)]


def many_prompts(target):
    """It sends 2,048 prompts in one request."""
    prompts = [random_token_ids(8) for _ in range(2048)]
    return [complete(target, prompt=prompts, max_tokens=2)]


def long_prompt(target):
    """It sends a prompt of 1,853 tokens, and one of 32 just after it."""
    long_len = min(1853, target.max_model_len - 2)
    with ThreadPoolExecutor(1) as pool:
        long = pool.submit(complete, target, prompt=random_token_ids(long_len), max_tokens=2)
        time.sleep(0.02)
        short = complete(target, prompt=random_token_ids(32), max_tokens=2)
        return [long.result(), short]


def invalid_text(target):
    """It streams 2,000 tokens that each decode to U+FFFD."""
    outcome = complete(
        target,
        prompt=random_token_ids(8),
        max_tokens=min(2000, target.max_model_len - 8),
        logit_bias={target.lone_byte_token_id: 100},
        stream=True,
    )
    return [outcome]


@contextlib.contextmanager
def open_connections(target, num_connections):
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(socket.create_connection(("127.0.0.1", target.port)))
            for _ in range(num_connections)
        ]


NEIGHBOURS: dict[str, Callable[[Target], list[Outcome]]] = {
    neighbour.__name__: neighbour
    for neighbour in (
        large_schema,
        prompt_logprobs,
        slow_masks,
        many_token_ids,
        many_messages,
        large_bodies,
        silent_connections,
        connection_flood,
        many_prompts,
        long_prompt,
        invalid_text,
    )
}
