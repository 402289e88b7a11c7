"""A reply of any size is made in bounded pieces. These tests count the work in each loop pass."""

import asyncio
import contextlib
import gc
import json
import logging
import re
import time
from collections import Counter

import pytest

from splitflash.messages import JobOutput, Logprob, LogprobTable, PrefillStats
from splitflash.router.api.http import GenerationResponse
from splitflash.router.api.request_handler import RequestHandler
from splitflash.router.metrics import Metrics
from splitflash.router.protocol import limits
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import CompletionRequest
from splitflash.router.text.input_processor import prepare_request
from splitflash.router.text.output_processor import ChoiceState
from splitflash.router.text.served_model import ServedModel
from tests.router.test_input_processor import NOW_CALL, NOW_TOOL, load_served_model
from tests.support.scripted_workers import STATS, scripted_cluster, settle
from tests.support.server import user

LETTERS = "abcdefghijklmnopqrstuvwxyz"


@pytest.fixture(scope="module")
def model(tiny):
    """This is the tiny model, with one token for each byte and room for long prompts."""
    short = load_served_model(tiny.model)
    return ServedModel(**vars(short) | {"max_prompt_tokens": 1 << 17, "max_model_len": 1 << 17})


def table_of(logprobs):
    table = LogprobTable()
    table.extend(logprobs)
    return table


class Exchange:
    """Runs one request's response, as uvicorn would, and keeps what is sent."""

    def __init__(self, model, dispatcher, worker, fields):
        body = (ChatRequest if "messages" in fields else CompletionRequest)(**fields)
        self.worker = worker
        self.request = prepare_request(model, body, "test")
        self.job_ids = [choice.id for job in self.request.jobs for choice in job.choices()]
        self.hang_up = asyncio.Event()
        self.status = None
        self.headers = {}
        self.pieces = []
        metrics = Metrics(model.name, dispatcher)
        handler = RequestHandler(self.request, model, dispatcher, metrics, time.monotonic())
        response = GenerationResponse(handler, "test", stream=body.stream)
        scope = {"type": "http", "path": "/v1/completions"}
        self.done = asyncio.create_task(response(scope, self._receive, self._send))

    def answer(self, token_ids, logprob=None, prompt_logprobs=None):
        """Give every choice these tokens, one in each step, before the router has read any."""
        for step, token_id in enumerate(token_ids):
            for job_id in self.job_ids:
                output = JobOutput(
                    job_id,
                    [token_id],
                    finish_reason="stop" if step == len(token_ids) - 1 else None,
                    prefill_stats=STATS if step == 0 else None,
                    logprobs=[logprob] if logprob else [],
                    prompt_logprobs=prompt_logprobs if job_id == self.job_ids[0] else None,
                )
                self.worker.emit(output)

    async def replies(self):
        """Return the whole reply, or each event of a stream."""
        await self.done
        body = b"".join(self.pieces)
        if not self.request.body.stream:
            return [json.loads(body)]
        *events, last, _ = body.split(b"\n\n")
        assert last == b"data: [DONE]"
        return [json.loads(event.removeprefix(b"data: ")) for event in events]

    async def _receive(self):
        await self.hang_up.wait()
        return {"type": "http.disconnect"}

    async def _send(self, message):
        if message["type"] == "http.response.start":
            self.status = message["status"]
            self.headers = dict(message["headers"])
        else:
            self.pieces.append(message["body"])


@contextlib.asynccontextmanager
async def start(model, **fields):
    async with scripted_cluster() as (dispatcher, worker):
        yield Exchange(model, dispatcher, worker, fields)


def count_calls_by_pass(monkeypatch, owner, name):
    """Return a counter of a method's calls, by the pass of the event loop that made them."""
    loop = asyncio.get_running_loop()
    counts = Counter()
    passes = [0]
    method = getattr(owner, name)

    def tick():
        passes[0] += 1
        loop.call_soon(tick)

    def counted(*arguments, **keywords):
        counts[passes[0]] += 1
        return method(*arguments, **keywords)

    loop.call_soon(tick)
    monkeypatch.setattr(owner, name, counted)
    return counts


def top_letters(model, num_top):
    top_values = [-1.0 - rank for rank in range(num_top)]
    return Logprob(-0.5, model.tokenizer.encode(LETTERS[:num_top]), top_values)


def test_an_echoed_table_is_rendered_once_for_128_choices_and_in_pieces(model, monkeypatch):
    async def scenario():
        prompt = model.tokenizer.encode("z" * 4000)
        logprob = top_letters(model, 20)
        async with start(model, prompt=prompt, echo=True, logprobs=20, n=128) as exchange:
            lookups = count_calls_by_pass(monkeypatch, ServedModel, "token_bytes")
            exchange.answer(prompt[:1], logprob, table_of([logprob] * 3999))
            await exchange.done
        assert lookups.total() <= (4000 + 128) * 23
        assert max(lookups.values()) < 15_000
        assert sum(map(len, exchange.pieces)) > 100 << 20
        assert max(map(len, exchange.pieces)) < 128 << 10

    asyncio.run(scenario())


@pytest.mark.parametrize("stream", [False, True])
def test_every_choice_has_the_prompts_table_and_then_its_own(model, stream):
    async def scenario():
        prompt, answer = "é" + LETTERS * 5, LETTERS * 50
        logprob = top_letters(model, 2)
        fields = {"echo": True, "logprobs": 2, "n": 2, "max_tokens": 2000, "stream": stream}
        fields |= {"return_token_ids": True, "return_meta_info": True}
        async with start(model, prompt=prompt, **fields) as exchange:
            answer_ids = model.tokenizer.encode(answer)
            exchange.answer(answer_ids, logprob, table_of([logprob] * 131))
            replies = await exchange.replies()

        tokens = ["bytes:\\xc3", "bytes:\\xa9", *prompt[1:], *answer]
        expected_columns = {
            "tokens": tokens,
            "token_logprobs": [None, *[-0.5] * (len(tokens) - 1)],
            "top_logprobs": [None, *({token: -0.5, "a": -1.0, "b": -2.0} for token in tokens[1:])],
            "text_offset": [0, *range(len(prompt + answer))],
        }
        for index in range(2):
            parts = [each for reply in replies for each in reply["choices"]]
            parts = [each for each in parts if each["index"] == index]
            assert "".join(part["text"] for part in parts) == prompt + answer
            assert [each for part in parts for each in part["token_ids"]] == answer_ids
            for name, column in expected_columns.items():
                assert [each for part in parts for each in part["logprobs"][name]] == column
        assert replies[-1]["meta_info"]["spec_accepted_per_step"] == [1] * 2 * (len(answer) - 1)
        assert replies[-1]["meta_info"]["spec_accept_length"] == 1

    asyncio.run(scenario())


def test_prompt_logprobs_are_rendered_once_for_all_choices_and_in_pieces(model, monkeypatch):
    async def scenario():
        prompt = model.tokenizer.encode("z" * 4000)
        logprob = top_letters(model, 5)
        async with start(model, prompt=prompt, prompt_logprobs=5, n=3) as exchange:
            lookups = count_calls_by_pass(monkeypatch, ServedModel, "token_bytes")
            exchange.answer(prompt[:1], prompt_logprobs=table_of([logprob] * 3999))
            (reply,) = await exchange.replies()
        assert lookups.total() == 3999 * 6
        assert max(lookups.values()) < lookups.total() / 5
        assert [len(choice["prompt_logprobs"]) for choice in reply["choices"]] == [4000] * 3

    asyncio.run(scenario())


@pytest.mark.parametrize(("logprobs", "prompt_logprobs"), [(1, 3), (3, 1)])
def test_echo_and_prompt_logprobs_each_get_their_own_number(model, logprobs, prompt_logprobs):
    async def scenario():
        fields = {"echo": True, "logprobs": logprobs, "prompt_logprobs": prompt_logprobs}
        async with start(model, prompt="yz", **fields) as exchange:
            assert exchange.request.jobs[0].prompt_logprobs == 3
            exchange.answer([7], top_letters(model, logprobs), table_of([top_letters(model, 3)]))
            (reply,) = await exchange.replies()
        (choice,) = reply["choices"]
        assert list(choice["logprobs"]["top_logprobs"][1]) == [*LETTERS[:logprobs], "z"]
        tokens = [entry["decoded_token"] for entry in choice["prompt_logprobs"][1].values()]
        assert tokens == ["z", *LETTERS[:prompt_logprobs]]

    asyncio.run(scenario())


def test_a_long_chat_answer_is_scored_in_pieces(model, monkeypatch):
    async def scenario():
        token_ids = model.tokenizer.encode("Well." + NOW_CALL * 50)
        fields = {"tools": [NOW_TOOL], "logprobs": True, "top_logprobs": 5}
        async with start(model, messages=user("a"), **fields) as exchange:
            lookups = count_calls_by_pass(monkeypatch, ServedModel, "token_bytes")
            exchange.answer(token_ids, top_letters(model, 5))
            (reply,) = await exchange.replies()
        (choice,) = reply["choices"]
        assert (choice["message"]["content"], choice["finish_reason"]) == ("Well.", "tool_calls")
        assert len(choice["message"]["tool_calls"]) == 50
        text = "".join(entry["token"] for entry in choice["logprobs"]["content"])
        assert text == "Well." + NOW_CALL * 50
        assert max(lookups.values()) < lookups.total() / 5

    asyncio.run(scenario())


def test_a_backlog_is_packed_and_worked_off_in_batches(model, monkeypatch):
    async def scenario():
        options = {"include_usage": True, "continuous_usage_stats": True}
        fields = {"n": 4, "max_tokens": 1000, "stream": True, "stream_options": options}
        async with start(model, prompt="a", logprobs=1, **fields) as exchange:
            updates = count_calls_by_pass(monkeypatch, ChoiceState, "update")
            gc.collect(0)
            gc.disable()
            try:
                exchange.answer(model.tokenizer.encode("b" * 1000), top_letters(model, 1))
                num_new_objects = len(gc.get_objects(0))
            finally:
                gc.enable()
            events = await exchange.replies()
        assert num_new_objects < 2000
        assert max(updates.values()) == 64
        assert [event["usage"]["completion_tokens"] for event in events] == [*range(1, 4001), 4000]

    asyncio.run(scenario())


def test_large_replies_take_turns(model, monkeypatch):
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            fields = {"prompt": "a", "max_tokens": 200}
            exchanges = [Exchange(model, dispatcher, worker, fields) for _ in range(10)]
            updates = count_calls_by_pass(monkeypatch, ChoiceState, "update")
            for exchange in exchanges:
                exchange.answer(model.tokenizer.encode("b" * 200))
            await asyncio.gather(*(exchange.done for exchange in exchanges))
        assert (max(updates.values()), updates.total()) == (64, 2000)

    asyncio.run(scenario())


def test_choices_are_set_up_only_as_their_prompts_answer(model, monkeypatch):
    async def scenario():
        setups = count_calls_by_pass(monkeypatch, ChoiceState, "__init__")
        async with start(model, prompt=["a"] * 2048) as exchange:
            while not exchange.done.done():
                for job_id in list(exchange.worker.jobs):
                    exchange.worker.finish(job_id)
                await settle(1)
            (reply,) = await exchange.replies()
        assert [choice["index"] for choice in reply["choices"]] == list(range(2048))
        assert max(setups.values()) <= 64

    asyncio.run(scenario())


def test_a_small_reply_is_sent_at_once_with_its_length(model):
    async def scenario():
        async with start(model, prompt="a", n=3) as exchange:
            exchange.answer(model.tokenizer.encode("bc"))
            await exchange.done
        (body,) = exchange.pieces
        assert int(exchange.headers[b"content-length"]) == len(body)

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("fields", "is_refused"),
    [
        ({"prompt": [5] * 8000, "echo": True, "logprobs": 20}, True),
        ({"prompt": [5] * 8000, "prompt_logprobs": 20}, True),
        ({"messages": user("a" * 8000), "prompt_logprobs": 20}, False),
        ({"prompt": "a", "logprobs": 20, "max_tokens": 8000, "min_tokens": 8000}, True),
        ({"prompt": "a", "logprobs": 20, "max_tokens": 8000, "ignore_eos": True}, True),
        ({"prompt": "a", "logprobs": 20, "max_tokens": 8000}, False),
        ({"messages": user("a"), "logprobs": True, "top_logprobs": 20}, False),
        ({"prompt": [[5] * 8192] * 64, "n": 1, "echo": True, "logprobs": 1}, False),
    ],
)
def test_only_a_reply_that_must_be_too_large_is_refused_in_advance(model, fields, is_refused):
    async def scenario():
        async with scripted_cluster() as (dispatcher, worker):
            refusal = pytest.raises(ApiError, match=r"reply is too large.* 16,777,216 ")
            with refusal if is_refused else contextlib.nullcontext():
                Exchange(model, dispatcher, worker, {"n": 128} | fields)
            assert bool(worker.jobs) != is_refused

    asyncio.run(scenario())


def test_prompt_logprobs_cannot_be_streamed(model):
    body = CompletionRequest(prompt="a", prompt_logprobs=1, stream=True)
    with pytest.raises(ApiError, match="prompt_logprobs cannot be streamed"):
        prepare_request(model, body, "test")


@pytest.mark.parametrize(("num_tokens", "status"), [(10, 200), (11, 400)])
def test_a_reply_that_grows_too_large_is_stopped(model, monkeypatch, num_tokens, status):
    async def scenario():
        monkeypatch.setattr(limits, "MAX_REPLY_ENTRIES", 2 * 10 * 3)
        async with start(model, prompt="a", n=2, logprobs=2) as exchange:
            exchange.answer(model.tokenizer.encode("b" * num_tokens), top_letters(model, 2))
            assert exchange.worker.aborted_ids == (
                set(exchange.job_ids) if status == 400 else set()
            )
            await exchange.done
        assert exchange.status == status

    asyncio.run(scenario())


@pytest.mark.parametrize("stream", [False, True])
def test_a_choice_whose_grammar_fails_ends_its_request(model, caplog, stream):
    async def scenario():
        async with start(model, prompt=["a", "b"], n=2, stream=stream) as exchange:
            await settle()
            first, second, *others = exchange.job_ids
            exchange.worker.emit(JobOutput(first, [7], prefill_stats=STATS))
            exchange.worker.emit(JobOutput(second, [], "error", error="it is too slow to follow"))
            error = (await exchange.replies())[-1]["error"]
        assert error["message"] == "The grammar cannot be used: it is too slow to follow."
        assert exchange.status == (200 if stream else 400)
        assert exchange.worker.aborted_ids == {first, *others}

    caplog.set_level(logging.INFO, "splitflash")
    asyncio.run(scenario())
    assert "[cmpl-test] failed with 400 after" in caplog.text


@pytest.mark.parametrize(
    ("finish_reason", "outcome"), [("length", "answered"), (None, "abandoned")]
)
def test_the_log_line_has_the_outcome_and_the_phases(model, caplog, finish_reason, outcome):
    async def scenario():
        async with start(model, prompt=["a", "b"]) as exchange:
            await settle()
            for job_id, queue_s in zip(exchange.job_ids, (1, 1000), strict=True):
                stats = PrefillStats("disaggregated", 0, queue_s, prefill_s=2, handoff_s=3)
                exchange.worker.emit(JobOutput(job_id, [7], finish_reason, stats))
            await settle()
            exchange.hang_up.set()
            await exchange.done

    caplog.set_level(logging.INFO, "splitflash")
    asyncio.run(scenario())
    assert re.search(
        rf"{outcome} after \S+ s: 2 prompt and 2 generated tokens \(preparing \S+ s, "
        r"queue 10\d\d\.\d+ s, prefill 2.000 s, handoff 3.000 s, decode 0.000 s\)",
        caplog.text,
    )
