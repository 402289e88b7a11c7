"""`run-batch` answers with the tiny model in this process."""

import pytest

from splitflash.config.load import load_config
from splitflash.offline.batch.local import LocalBackend
from splitflash.offline.batch.output_file import OutputFile
from splitflash.offline.batch.run import run_batch
from splitflash.offline.settings import single_worker_config
from tests.offline.batch_files import read_results, replies_by_custom_id, request_line, write_lines
from tests.support.rig import random_prompt
from tests.support.server import ids, user

MAX_RUNNING = 4
NUM_LINES = 30


@pytest.fixture(scope="module")
def backend(tiny):
    settings = tiny.settings | {"scheduler.max_running": MAX_RUNNING, "decode.threads": 1}
    return LocalBackend(single_worker_config(load_config(flags=settings)), concurrency=None)


@pytest.fixture
def batch(tiny, tmp_path):
    """Returns an input whose lines differ in length, and the token ids that each should get."""
    lines = []
    expected = {}
    for index in range(NUM_LINES):
        prompt = random_prompt(8, index)
        max_tokens = 2 + index * 7 % 13
        body = {"prompt": prompt, "max_tokens": max_tokens, "return_token_ids": True}
        lines.append(request_line(f"line-{index}", temperature=0, **body))
        expected[f"line-{index}"] = tiny.ref(prompt, max_tokens)
    return write_lines(tmp_path / "in.jsonl", lines), expected


def token_ids_by_custom_id(output_path):
    return {custom_id: ids(reply) for custom_id, reply in replies_by_custom_id(output_path).items()}


def test_the_batch_stays_full_and_the_queue_stays_bounded(backend, batch, tmp_path, monkeypatch):
    input_path, expected = batch
    worker = backend.engine.worker
    statuses = []
    monkeypatch.setattr(worker.engine, "on_plan", lambda plan: statuses.append(worker.status()))
    run_batch(input_path, tmp_path / "out.jsonl", lambda: backend)
    assert token_ids_by_custom_id(tmp_path / "out.jsonl") == expected

    # The batch is full from the first step, and shrinks only when the lines have run out.
    batch_sizes = [status.running for status in statuses]
    assert batch_sizes[0] == MAX_RUNNING
    assert batch_sizes == sorted(batch_sizes, reverse=True)
    assert max(status.waiting for status in statuses) <= MAX_RUNNING


def test_an_interrupted_run_keeps_its_results_and_resumes(backend, batch, tmp_path, monkeypatch):
    input_path, expected = batch
    output_path = tmp_path / "out.jsonl"
    append = OutputFile.append

    def append_or_interrupt(output, line, response):
        if len(read_results(output_path)) == NUM_LINES // 3:
            raise KeyboardInterrupt
        append(output, line, response)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(OutputFile, "append", append_or_interrupt)
        run_batch(input_path, output_path, lambda: backend)
    saved = output_path.read_bytes()

    run_batch(input_path, output_path, lambda: backend)
    assert output_path.read_bytes().startswith(saved)
    assert token_ids_by_custom_id(output_path) == expected
    assert backend.engine.worker.status().pages_in_use == 0


def test_a_body_that_the_api_refuses_gets_the_apis_error(backend, tmp_path):
    bodies = {
        "chat": {"messages": user("hi"), "max_tokens": 3},
        "too hot": {"temperature": 1000},
        "other model": {"model": "gpt"},
        "too long": {"prompt": "a" * 700},
        "surrogate": {"prompt": "\ud800"},
        "several": {"prompt": ["a", "b"], "n": 2},
    }
    lines = [request_line(custom_id, **body) for custom_id, body in bodies.items()]
    run_batch(write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", lambda: backend)

    results = {result["custom_id"]: result for result in read_results(tmp_path / "out.jsonl")}
    statuses = [results[custom_id]["response"]["status_code"] for custom_id in bodies]
    assert statuses == [200, 400, 404, 400, 400, 200]
    assert results["too hot"]["error"]["message"].startswith("line 2: temperature")
    assert results["too long"]["error"]["code"] == "context_length_exceeded"
    assert results["chat"]["response"]["body"]["object"] == "chat.completion"
    choices = results["several"]["response"]["body"]["choices"]
    assert [choice["index"] for choice in choices] == [0, 1, 2, 3]


def test_a_line_of_the_responses_api_gets_the_answer_of_the_same_chat(backend, tmp_path):
    lines = [
        request_line("chat", messages=user("hi"), max_tokens=9, temperature=0),
        request_line("response", input="hi", max_output_tokens=9, temperature=0),
    ]
    run_batch(write_lines(tmp_path / "in.jsonl", lines), tmp_path / "out.jsonl", lambda: backend)
    replies = replies_by_custom_id(tmp_path / "out.jsonl")
    (item,) = replies["response"]["output"]
    assert item["content"][0]["text"] == replies["chat"]["choices"][0]["message"]["content"]
