"""Sends streamed requests to any OpenAI-compatible server, and records when each chunk arrives."""

import itertools
import random
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from multiprocessing.pool import ThreadPool  # unlike an executor's, its threads let Ctrl-C exit
from typing import Any

from splitflash.bench.prompts import Chat
from splitflash.client import Client
from splitflash.errors import SetupError

Prompt = str | Chat | list[int]
"""Token ids go to the completions route. The chat route gets a chat, or text as a user's turn."""

_ORDINARY_TOKEN_IDS = range(100, 250)  # every vocabulary has these, even a byte-level one
MAX_SILENCE_S = 600  # after this long without a byte, the client gives up in any case


def random_prompt(num_tokens: int) -> list[int]:
    """Return token ids that differ at every call, so that no server has them cached."""
    return random.choices(_ORDINARY_TOKEN_IDS, k=num_tokens)


@dataclass
class RequestResult:
    """Records one request. Times are from `time.perf_counter`."""

    sent_at: float
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that had text
    num_prompt_tokens: int = 0
    num_output_tokens: int = 0
    has_usage: bool = False  # if the server reported none, each chunk counts as one token
    error: str = ""

    @property
    def time_to_first_token_s(self) -> float:
        return self.chunk_times[0] - self.sent_at

    @property
    def time_per_output_token_s(self) -> float:
        """Return the mean after the first token, which does not depend on how they are chunked."""
        return (self.chunk_times[-1] - self.chunk_times[0]) / max(self.num_output_tokens - 1, 1)

    @property
    def gaps_s(self) -> list[float]:
        """Return the times between chunks, which vLLM calls inter-token latencies."""
        return [later - earlier for earlier, later in itertools.pairwise(self.chunk_times)]


class LoadGenerator:
    """Sends requests to one server. Every request's body has `common_fields`.

    A request fails once its stream has had no output for `silence_limit_s`.
    """

    def __init__(
        self,
        client: Client,
        model: str | None,
        common_fields: dict[str, Any],
        silence_limit_s: float = MAX_SILENCE_S,
    ) -> None:
        try:
            self.model = model or client.json("/v1/models")["data"][0]["id"]
        except (LookupError, TypeError):
            raise SetupError(f"{client.url}/v1/models names no model") from None
        self._client = client
        self._silence_limit_s = silence_limit_s
        self._common_fields = {
            "model": self.model,
            "stream_options": {"include_usage": True},
            **common_fields,
        }

    def send(self, prompt: Prompt, **fields: Any) -> RequestResult:
        """Stream one request to its end. A failure is recorded in the result, and not raised."""
        body = self._common_fields | fields
        if isinstance(prompt, str):
            path = "/v1/chat/completions"
            body["messages"] = [{"role": "user", "content": prompt}]
        elif isinstance(prompt, dict):
            path = "/v1/chat/completions"
            body |= prompt
        else:
            path = "/v1/completions"
            body["prompt"] = prompt

        # Keep-alive comments and empty chunks defeat the socket's timeout, and nothing interrupts
        # a blocked read. So the stream is read on a thread that can be left behind.
        result = RequestResult(sent_at=time.perf_counter())
        reader = threading.Thread(target=self._read, args=(path, body, result), daemon=True)
        reader.start()
        while reader.is_alive():
            last_output_at = result.chunk_times[-1] if result.chunk_times else result.sent_at
            time_left_s = last_output_at + self._silence_limit_s - time.perf_counter()
            if time_left_s <= 0:
                result.error = f"the stream had no output for {self._silence_limit_s:g} s"
                return replace(result)  # a copy, since the reader may yet change its own
            reader.join(time_left_s)
        return result

    def _read(self, path: str, body: dict[str, Any], result: RequestResult) -> None:
        """Fill `result` from a stream. If it is given an error meanwhile, hang up."""
        usage: dict[str, int] = {}
        finish_reason = None
        try:
            for event in self._client.events(path, body):
                if result.error:
                    return
                usage = event.get("usage") or usage
                for choice in event.get("choices") or []:
                    finish_reason = choice.get("finish_reason") or finish_reason
                    # An answer without any text still needs a time for its first token.
                    ends_without_text = finish_reason and not result.chunk_times
                    if _has_text(choice) or ends_without_text:
                        result.chunk_times.append(time.perf_counter())
            if finish_reason in (None, "error", "abort"):
                result.error = f"the stream ended with the finish_reason {finish_reason}"
        except SetupError as error:
            result.error = str(error)
        except (AttributeError, TypeError) as error:
            result.error = f"the stream is not in OpenAI's form: {error}"
        result.num_prompt_tokens = usage.get("prompt_tokens", 0)
        result.has_usage = bool(usage.get("completion_tokens"))
        result.num_output_tokens = usage.get("completion_tokens") or len(result.chunk_times)

    def send_concurrently(self, prompts: Sequence[Prompt], concurrency: int) -> list[RequestResult]:
        """Send all prompts, keeping `concurrency` requests open at a time."""
        with ThreadPool(concurrency) as pool:
            return pool.map(self.send, prompts, chunksize=1)

    def send_at_rate(
        self, prompts: Sequence[Prompt], requests_per_s: float, seed: int
    ) -> list[RequestResult]:
        """Send all prompts as Poisson arrivals. No request waits for an earlier one's answer."""
        delays_s = arrival_times_s(len(prompts), requests_per_s, seed)
        started_at = time.perf_counter()
        pending = []
        with ThreadPool(len(prompts)) as pool:
            for prompt, delay_s in zip(prompts, delays_s, strict=True):
                time.sleep(max(started_at + delay_s - time.perf_counter(), 0))
                pending.append(pool.apply_async(self.send, [prompt]))
            return [result.get() for result in pending]

    @contextmanager
    def long_prompts_in_background(
        self, num_tokens: int | None, pause_s: float
    ) -> Iterator[list[RequestResult]]:
        """Send one long prompt after another while the block runs, with a pause before each.

        The list is complete once the block has ended. If `num_tokens` is None, nothing is sent.
        """
        results: list[RequestResult] = []
        stop = threading.Event()

        def send_until_stopped() -> None:
            while num_tokens and not stop.wait(pause_s):
                results.append(self.send(random_prompt(num_tokens), max_tokens=2))

        sender = threading.Thread(target=send_until_stopped, daemon=True)
        sender.start()
        try:
            yield results
        finally:
            stop.set()
        sender.join()


def arrival_times_s(num_requests: int, requests_per_s: float, seed: int) -> list[float]:
    """Return the times of Poisson arrivals, scaled so that the run as a whole has just that rate.

    Unscaled, 40 arrivals miss their rate by 16% in a typical run, which changes every latency.
    """
    rng = random.Random(seed)
    times = list(itertools.accumulate(rng.expovariate(1) for _ in range(num_requests)))
    duration_s = num_requests / requests_per_s
    return [each / times[-1] * duration_s for each in times]


def _has_text(choice: dict[str, Any]) -> bool:
    """Return whether a chunk has any output. A chat's first chunk may have only the role."""
    delta = choice.get("delta") or {}
    return bool(choice.get("text")) or any(delta[key] for key in delta if key != "role")
