"""Sends streamed requests to any OpenAI server, and notes when each piece of text comes."""

import itertools
import random
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from splitflash.client import Client
from splitflash.errors import SetupError

Prompt = str | list[int]
"""A user's turn of a chat, or token ids to complete."""

_ORDINARY_IDS = range(100, 250)  # in every vocabulary, byte-level ones included


def random_prompt(tokens: int) -> list[int]:
    """Never the same, so that no server finds it cached."""
    return random.choices(_ORDINARY_IDS, k=tokens)


@dataclass
class Exchange:
    sent: float
    pieces: list[float] = field(default_factory=list)
    prompt_tokens: int = 0
    tokens: int = 0
    error: str = ""

    @property
    def first_token_s(self) -> float:
        return self.pieces[0] - self.sent

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.pieces)]


class Target:
    """A server, and the fields that every request to it has."""

    def __init__(self, client: Client, fields: dict[str, Any]) -> None:
        try:
            model = client.json("/v1/models")["data"][0]["id"]
        except (LookupError, TypeError):
            raise SetupError(f"{client.url}/v1/models names no model") from None
        self._client = client
        self._fields = {"model": model, "stream_options": {"include_usage": True}} | fields

    def ask(self, prompt: Prompt, **fields: Any) -> Exchange:
        path, body = "/v1/completions", dict[str, Any](prompt=prompt)
        if isinstance(prompt, str):
            path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}
        exchange, usage, ended = Exchange(time.perf_counter()), dict[str, int](), False
        try:
            for event in self._client.events(path, self._fields | body | fields):
                usage = event.get("usage") or usage
                for choice in event.get("choices") or []:
                    ended |= bool(choice.get("finish_reason"))
                    if _has_text(choice) or (ended and not exchange.pieces):
                        exchange.pieces.append(time.perf_counter())
            exchange.error = "" if ended else "the stream ended without a finish_reason"
        except SetupError as error:
            exchange.error = str(error)
        exchange.prompt_tokens = usage.get("prompt_tokens", 0)
        exchange.tokens = usage.get("completion_tokens", len(exchange.pieces))
        return exchange

    def ask_at_once(self, prompts: Sequence[Prompt], concurrency: int) -> list[Exchange]:
        pool = ThreadPoolExecutor(concurrency)
        try:
            return list(pool.map(self.ask, prompts))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def ask_at_random(self, prompts: Sequence[Prompt], rate: float, seed: int) -> list[Exchange]:
        """Poisson arrivals. None waits for an earlier answer."""
        draw, due, pending = random.Random(seed), time.perf_counter(), []
        with ThreadPoolExecutor(len(prompts)) as pool:
            for prompt in prompts:
                due += draw.expovariate(rate)
                time.sleep(max(due - time.perf_counter(), 0))
                pending.append(pool.submit(self.ask, prompt))
        return [future.result() for future in pending]

    @contextmanager
    def long_prompts(self, tokens: int | None, pause_s: float) -> Iterator[list[Exchange]]:
        """Meanwhile, one more client sends them, with a pause before each."""
        done, sent = threading.Event(), list[Exchange]()

        def send() -> None:
            while tokens and not done.wait(pause_s):
                sent.append(self.ask(random_prompt(tokens), max_tokens=2))

        with ThreadPoolExecutor(1) as pool:
            pool.submit(send)
            try:
                yield sent
            finally:
                done.set()


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(delta[key] for key in delta if key != "role"))
