"""Sends streamed requests to any OpenAI server, and notes when each piece of text comes."""

import itertools
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from multiprocessing.pool import ThreadPool  # whose threads do not hold up an interrupt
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
    counted: bool = False  # by the server. Otherwise each piece stands for one token.
    error: str = ""

    @property
    def first_token_s(self) -> float:
        return self.pieces[0] - self.sent

    @property
    def token_s(self) -> float:
        """After the first. Unlike the gaps, it does not depend on how tokens are framed."""
        return (self.pieces[-1] - self.pieces[0]) / max(self.tokens - 1, 1)

    @property
    def gaps_s(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.pieces)]


class Target:
    """A server, and the fields that every request to it has."""

    def __init__(self, client: Client, model: str | None, fields: dict[str, Any]) -> None:
        try:
            self.model = model or client.json("/v1/models")["data"][0]["id"]
        except (LookupError, TypeError):
            raise SetupError(f"{client.url}/v1/models names no model") from None
        self._client = client
        self._fields = {"model": self.model, "stream_options": {"include_usage": True}} | fields

    def ask(self, prompt: Prompt, **fields: Any) -> Exchange:
        path, body = "/v1/completions", dict[str, Any](prompt=prompt)
        if isinstance(prompt, str):
            path, body = "/v1/chat/completions", {"messages": [{"role": "user", "content": prompt}]}
        exchange, usage, ended = Exchange(time.perf_counter()), dict[str, int](), ""
        try:
            for event in self._client.events(path, self._fields | body | fields):
                usage = event.get("usage") or usage
                for choice in event.get("choices") or []:
                    ended = choice.get("finish_reason") or ended
                    if _has_text(choice) or (ended and not exchange.pieces):
                        exchange.pieces.append(time.perf_counter())
            if ended in ("", "error", "abort"):
                exchange.error = f"the stream ended with the finish_reason {ended or None}"
        except SetupError as error:
            exchange.error = str(error)
        exchange.prompt_tokens = usage.get("prompt_tokens", 0)
        exchange.counted = bool(usage.get("completion_tokens"))
        exchange.tokens = usage.get("completion_tokens") or len(exchange.pieces)
        return exchange

    def ask_at_once(self, prompts: Sequence[Prompt], concurrency: int) -> list[Exchange]:
        with ThreadPool(concurrency) as pool:
            return pool.map(self.ask, prompts, chunksize=1)

    def ask_at_random(self, prompts: Sequence[Prompt], rate: float, seed: int) -> list[Exchange]:
        """Poisson arrivals. None waits for an earlier answer."""
        draw, due, pending = random.Random(seed), time.perf_counter(), []
        with ThreadPool(len(prompts)) as pool:
            for prompt in prompts:
                due += draw.expovariate(rate)
                time.sleep(max(due - time.perf_counter(), 0))
                pending.append(pool.apply_async(self.ask, [prompt]))
            return [result.get() for result in pending]

    @contextmanager
    def long_prompts(self, tokens: int | None, pause_s: float) -> Iterator[list[Exchange]]:
        """Meanwhile, one more client sends them, with a pause before each."""
        done, sent = threading.Event(), list[Exchange]()

        def send() -> None:
            while tokens and not done.wait(pause_s):
                sent.append(self.ask(random_prompt(tokens), max_tokens=2))

        (sender := threading.Thread(target=send, daemon=True)).start()
        try:
            yield sent
        finally:
            done.set()
        sender.join()


def _has_text(choice: dict[str, Any]) -> bool:
    delta = choice.get("delta") or {}
    return bool(choice.get("text") or any(delta[key] for key in delta if key != "role"))
