"""Large, stalled and slow requests wait for each other, and a small one waits for none of them."""

import asyncio
import gc
import json
import logging
import threading
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fastapi import Request

from splitflash.config.schema import Router
from splitflash.router.api import bodies, intake
from splitflash.router.api.bodies import ByteBudget
from splitflash.router.api.intake import Intake
from splitflash.router.protocol.chat import ChatRequest
from splitflash.router.protocol.errors import ApiError
from splitflash.router.protocol.requests import CompletionRequest
from tests.router.test_input_processor import load_served_model
from tests.support.server import user

PART_BYTES = 256 << 10
PADDING = "a" * 8_000_000


@pytest.fixture(scope="module")
def model(tiny):
    return load_served_model(tiny.model)


class Upload:
    """Plays a client that sends a body in parts. It stalls after `num_sent_parts` of them."""

    def __init__(self, data, num_sent_parts=None):
        starts = range(0, len(data), PART_BYTES)
        self._data = data
        self._starts = list(starts)[:num_sent_parts]
        self.has_hung_up = False
        headers = [(b"content-length", str(len(data)).encode())]
        self.request = Request({"type": "http", "headers": headers}, self._receive)

    async def _receive(self):
        if not self._starts:
            if self.has_hung_up:
                return {"type": "http.disconnect"}
            await asyncio.Future()
        await asyncio.sleep(0)
        start = self._starts.pop(0)
        end = start + PART_BYTES
        part = self._data[start:end]
        return {"type": "http.request", "body": part, "more_body": end < len(self._data)}


def encode(**fields):
    return json.dumps({"prompt": "a"} | fields).encode()


def start(router, model, upload, body_type=CompletionRequest):
    return asyncio.create_task(router.prepare(upload.request, body_type, model, "id"))


async def serve(router, model, **fields):
    """Prepare a request. The timeout only ends a test that would otherwise hang."""
    body_type = ChatRequest if "messages" in fields else CompletionRequest
    return await asyncio.wait_for(start(router, model, Upload(encode(**fields)), body_type), 20)


async def settle():
    for _ in range(200):
        await asyncio.sleep(0)


@pytest.fixture
def gate():
    """Gives an event that holds threads back until the test sets it, or ends."""
    event = threading.Event()
    yield event
    event.set()


def test_120_large_bodies_stay_within_the_budget_while_smaller_ones_pass(model, monkeypatch, gate):
    parse_body = intake.parse_body
    router = Intake(Router())
    bytes_in_flight = []

    def slow_parse(data, body_type):
        if len(data) < len(PADDING):
            return parse_body(data, body_type)
        gate.wait()
        bytes_in_flight.append(router.bodies.num_bytes_in_flight)
        return parse_body(encode(), body_type)

    monkeypatch.setattr(intake, "parse_body", slow_parse)

    async def scenario():
        data = encode(user=PADDING)
        large = [start(router, model, Upload(data)) for _ in range(120)]
        await settle()
        assert (await serve(router, model)).jobs
        assert (await serve(router, model, user="a" * 500_000)).jobs
        assert not any(task.done() for task in large)
        gate.set()
        assert all(request.jobs for request in await asyncio.gather(*large))

    asyncio.run(scenario())
    # Beyond the budget, one body may finish, and every other has the part that it last read.
    assert max(bytes_in_flight) <= bodies._BUDGET_BYTES + len(PADDING) + 120 * PART_BYTES
    assert router.bodies.num_bytes_in_flight == 0


def test_stalled_uploads_hold_only_what_they_have_sent(model):
    async def scenario():
        router = Intake(Router())
        data = encode(user=PADDING)
        stalled = [start(router, model, Upload(data, num_sent_parts=1)) for _ in range(50)]
        await settle()
        assert router.bodies.num_bytes_in_flight == 50 * PART_BYTES
        assert (await serve(router, model, user=PADDING)).jobs
        assert not any(task.done() for task in stalled)

    asyncio.run(scenario())


def test_a_stalled_upload_gets_408_and_gives_its_bytes_back(model):
    async def scenario():
        router = Intake(Router(client_timeout_s=0.05))
        with pytest.raises(ApiError) as refusal:
            await start(router, model, Upload(encode(user=PADDING), num_sent_parts=2))
        assert refusal.value.status == 408
        assert router.bodies.num_bytes_in_flight == 0

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("part_bytes", "others_wait", "num_parts_read"),
    [(1, False, 4), (20_000, False, 50), (20_000, True, 8)],
)
def test_an_upload_may_be_slow_but_may_not_trickle_or_keep_others_waiting(
    monkeypatch, part_bytes, others_wait, num_parts_read
):
    parts = []
    reader = bodies.BodyReader(timeout_s=30, max_waiting=1)
    reader._large_budget._num_waiting = int(others_wait)
    monkeypatch.setattr(bodies, "time", SimpleNamespace(monotonic=lambda: 8 * len(parts)))

    async def receive_every_8_s():
        await asyncio.sleep(0)
        await asyncio.sleep(0)
        parts.append(bytes(part_bytes))
        return {"type": "http.request", "body": parts[-1], "more_body": len(parts) < 50}

    async def scenario():
        request = Request({"type": "http", "headers": []}, receive_every_8_s)
        try:
            async with reader.read(request):
                pass
        except ApiError as error:
            assert error.status == 408

    asyncio.run(scenario())
    assert len(parts) == num_parts_read


def test_only_so_many_uploads_wait_for_room():
    async def scenario():
        budget = ByteBudget(max_bytes=1, max_waiting=1)
        await budget.add("first", 2)
        second = asyncio.create_task(budget.add("second", 2))
        await settle()
        with pytest.raises(ApiError) as refusal:
            await budget.add("third", 2)
        assert refusal.value.status == 429
        assert not second.done()
        budget.release("first")
        await second

    asyncio.run(scenario())


def test_heavy_grammars_fill_no_thread_that_others_need(model, monkeypatch, gate):
    checked_sizes = []

    def slow_check(_, grammar):
        checked_sizes.append(len(grammar.source))
        if len(grammar.source) > 5000:
            gate.wait()

    monkeypatch.setattr(intake, "check_grammar", slow_check)

    async def scenario():
        router = Intake(Router())
        uploads = [Upload(encode(regex="a" * (5000 + index))) for index in range(40)]
        heavy = [start(router, model, upload) for upload in uploads]
        await settle()
        assert (await serve(router, model)).jobs
        for _ in range(3):
            assert (await serve(router, model, regex="b")).jobs
        for upload in uploads:
            upload.has_hung_up = True
        gate.set()
        await asyncio.gather(*heavy, return_exceptions=True)

    asyncio.run(scenario())
    assert sum(size < 5000 for size in checked_sizes) == 1, "a known grammar is not compiled again"
    assert sum(size > 5000 for size in checked_sizes) < 5, "nor is one whose client has gone"


def test_a_bad_grammar_is_refused_every_time(model):
    async def scenario():
        router = Intake(Router())
        for _ in range(2):
            with pytest.raises(ApiError, match="cannot be enforced"):
                await serve(router, model, regex="(a")

    asyncio.run(scenario())


@pytest.mark.parametrize("num_messages", [2, 600], ids=["served", "refused"])
def test_messages_are_freed_off_the_loop_without_the_collector(model, monkeypatch, num_messages):
    parse_body = intake.parse_body
    freed_on = []

    def watching_parse(data, body_type):
        body = parse_body(data, body_type)
        weakref.finalize(body.messages[0], lambda: freed_on.append(threading.current_thread()))
        return body

    monkeypatch.setattr(intake, "parse_body", watching_parse)

    async def scenario():
        serving = serve(Intake(Router()), model, messages=user("a") * num_messages)
        (result,) = await asyncio.gather(serving, return_exceptions=True)
        assert isinstance(result, ApiError) == (num_messages == 600)
        assert [thread.name[:6] for thread in freed_on] == ["intake"]

    gc.disable()
    try:
        asyncio.run(scenario())
    finally:
        gc.enable()


def test_prompts_are_logged_off_the_loop_and_on_one_line(model, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("splitflash"), "propagate", True)
    caplog.set_level(logging.INFO, "splitflash")
    asyncio.run(serve(Intake(Router(log_prompts=True)), model, prompt="a\nb"))
    (record,) = caplog.records
    assert record.getMessage().endswith(r"prompt: 'a\nb'")
    assert record.threadName.startswith("intake")


def test_a_text_that_cannot_fit_is_not_tokenized_to_its_end(model, monkeypatch):
    lengths = []
    encode_text = model.tokenizer.encode

    def counting_encode(text, **options):
        lengths.append(len(text))
        return encode_text(text, **options)

    monkeypatch.setattr(model.tokenizer, "encode", counting_encode)
    monkeypatch.setattr(model.tokenizer, "max_token_chars", 128)
    long_model = replace(model, max_prompt_tokens=100_000)
    with pytest.raises(ApiError, match="at least 100001 tokens > 100000 maximum"):
        long_model.encode_prompt(PADDING, add_special_tokens=False)
    assert sum(lengths) < 200_000

    # This fits exactly, although the pieces cut its tokens in two.
    long_model = replace(model, max_prompt_tokens=20_000)
    assert len(long_model.encode_prompt("<|im_end|>" * 20_000, add_special_tokens=False)) == 20_000
