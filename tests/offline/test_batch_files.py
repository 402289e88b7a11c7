"""`run-batch` reads what people save, and resumes without repeating or losing a line."""

import json
import os
import threading
from pathlib import Path

import pytest

from splitflash.errors import SetupError
from splitflash.offline.batch.input_file import read_input
from splitflash.offline.batch.output_file import Response
from splitflash.offline.batch.run import run_batch
from splitflash.router.protocol.errors import ApiError
from tests.offline.batch_files import read_results, replies_by_custom_id, request_line, write_lines


class EchoBackend:
    """Answers each line with its prompt, and refuses the prompt "bad"."""

    def __init__(self, model_name="echo"):
        self.model_name = model_name
        self.answered = []

    def answer(self, lines, on_response):
        for line in lines:
            self.answered.append(line.custom_id)
            body = json.loads(line.body)
            if body["prompt"] == "bad":
                on_response(line, Response(400, ApiError("That is bad.").body()))
            else:
                on_response(line, Response(200, {"model": self.model_name} | body))


@pytest.fixture
def input_path(tmp_path):
    return tmp_path / "in.jsonl"


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(input_path, output_path):
    """Returns a function that runs these lines, and returns the custom_ids that were answered."""

    def run(lines=None, model_name="echo", **options):
        if lines is not None:
            write_lines(input_path, lines)
        backend = EchoBackend(model_name)
        run_batch(input_path, output_path, lambda: backend, **options)
        return backend.answered

    return run


@pytest.mark.parametrize(
    ("bad_line", "custom_id", "message"),
    [
        ('{"custom_id": "b", "body": {', None, "not valid JSON"),
        ("[" * 100_000, None, "nested too deep"),
        ('"text"', None, "must be a JSON object"),
        ('{"url": "/v1/completions", "body": {}}', None, "custom_id is missing"),
        (request_line(["b"]), None, "custom_id must be"),
        (request_line("a", prompt="again"), None, "'a' is already used on line 1"),
        ('{"custom_id": "b", "url": "/v1/embeddings", "body": {}}', "b", "url must be"),
        ('{"custom_id": "b", "url": ["/v1/completions"], "body": {}}', "b", "url must be"),
        ('{"custom_id": "b", "url": "/v1/completions"}', "b", "body must be"),
        ('{"custom_id": "b", "method": "GET"}', "b", "method must be POST"),
        (request_line("b", prompt="bad"), "b", "That is bad."),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_gets_one_error_with_its_number(run, output_path, bad_line, custom_id, message):
    run([request_line("a"), "", bad_line, request_line(7)])
    results = read_results(output_path)
    (failed,) = [result for result in results if result["error"]]
    assert failed["custom_id"] == custom_id
    assert failed["error"]["line"] == 3
    assert failed["error"]["message"].startswith("line 3: ")
    assert message in failed["error"]["message"]
    assert [result["custom_id"] for result in results if not result["error"]] == ["a", 7]

    saved = output_path.read_bytes()
    assert run() == []
    assert output_path.read_bytes() == saved


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_text_stays_text_however_the_file_was_saved(
    run, input_path, output_path, encoding, newline
):
    prompts = {"é": "日本語 😀", "breaks": "a\u2028b\u2029c\x85d"}
    lines = [request_line(custom_id, prompt=prompt) for custom_id, prompt in prompts.items()]
    input_path.write_bytes(newline.join([lines[0], "", " \t", lines[1]]).encode(encoding))
    run()
    replies = replies_by_custom_id(output_path)
    assert {custom_id: reply["prompt"] for custom_id, reply in replies.items()} == prompts
    assert "日本語 😀" in output_path.read_text()

    respaced = [json.dumps(json.loads(line), separators=(",", ":")) for line in lines]
    assert run(respaced) == [], "the same requests, saved another way, are already answered"


def test_half_a_surrogate_pair_survives_as_an_escape(run, output_path):
    assert run([request_line("\ud800")]) == ["\ud800"]
    assert list(replies_by_custom_id(output_path)) == ["\ud800"]
    assert run() == []


def test_a_line_that_asks_for_a_stream_gets_a_whole_reply(run, output_path):
    run([request_line("a", stream=True, stream_options={"include_usage": True})])
    assert replies_by_custom_id(output_path)["a"].keys() == {"model", "prompt"}


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_list_is_refused_as_a_whole(run, output_path, indent):
    with pytest.raises(SetupError, match="one request on each line"):
        run([json.dumps([json.loads(request_line("a"))], indent=indent)])
    assert not output_path.exists()


def test_an_empty_input_is_refused(run):
    with pytest.raises(SetupError, match="is empty"):
        run([""])


def test_a_run_resumes_from_wherever_a_kill_cut_the_output(run, output_path):
    custom_ids = ["é", "b"]
    run([request_line(custom_id) for custom_id in custom_ids])
    whole = output_path.read_bytes()
    for size in range(len(whole) + 1):
        output_path.write_bytes(whole[:size])
        # A result that lacks only its newline is complete.
        num_saved = whole[: size + 1].count(b"\n")
        assert run() == custom_ids[num_saved:]
        assert output_path.read_bytes() == whole


def test_lines_may_be_added_and_reordered_between_runs(run, output_path):
    run([request_line("a"), request_line("b")])
    assert run([request_line("new"), request_line("b"), request_line("a")]) == ["new"]
    assert list(replies_by_custom_id(output_path)) == ["a", "b", "new"]


def test_the_answer_to_a_mended_line_replaces_its_error(run, output_path):
    run([request_line("a"), "{oops", request_line("c", prompt="bad")])
    output_path.chmod(0o640)
    assert run([request_line("a"), request_line("b"), request_line("c")]) == ["b", "c"]
    assert list(replies_by_custom_id(output_path)) == ["a", "b", "c"]
    assert output_path.stat().st_mode & 0o777 == 0o640
    assert {path.name for path in output_path.parent.iterdir()} == {"in.jsonl", "out.jsonl"}


def test_retry_failed_runs_only_the_failed_lines_again(run, output_path):
    run([request_line("a", prompt="bad"), request_line("b")])
    assert run(retry_failed=True) == ["a"]
    assert [result["custom_id"] for result in read_results(output_path)] == ["b", "a"]


@pytest.mark.parametrize(
    ("earlier_line", "message"),
    [
        (request_line("other"), "'other', which is not in this input"),
        (request_line("other", prompt="bad"), "'other', which is not in this input"),
        (request_line("a", prompt="different"), "'a', which is another request"),
    ],
)
def test_the_output_of_another_input_is_left_alone(run, output_path, earlier_line, message):
    run([earlier_line])
    saved = output_path.read_bytes() + b'{"id": "batch_req_v1_torn'
    output_path.write_bytes(saved)
    with pytest.raises(SetupError, match=message):
        run([request_line("a")])
    assert output_path.read_bytes() == saved


@pytest.mark.parametrize(
    "content",
    [
        b"my notes, with no newline",
        b"\x89PNG\r\n\x1a\n\x00",
        request_line("a").encode() + b"\n",
        b'{"id": "vllm-1", "custom_id": "a", "response": {"body": {}}, "error": null}\n',
        b'{"id": "batch_req_1", "custom_id": "a", "response": null, "error": {"code": "expired"}}',
    ],
)
def test_a_file_that_run_batch_did_not_write_is_left_alone(run, output_path, content):
    output_path.write_bytes(content)
    with pytest.raises(SetupError, match="line 1 is no result of run-batch"):
        run([request_line("a")])
    assert output_path.read_bytes() == content


def test_the_input_cannot_be_the_output_under_any_name(run, input_path, output_path):
    saved = write_lines(input_path, [request_line("a")]).read_bytes()
    output_path.symlink_to(input_path)
    with pytest.raises(SetupError, match="is the input file"):
        run()
    assert input_path.read_bytes() == saved


def test_two_runs_cannot_share_an_output(run, input_path, output_path):
    def open_backend_and_start_another_run():
        with pytest.raises(SetupError, match="another run-batch is writing"):
            run()
        return EchoBackend()

    write_lines(input_path, [request_line("a")])
    run_batch(input_path, output_path, open_backend_and_start_another_run)
    assert list(replies_by_custom_id(output_path)) == ["a"]


def test_resuming_with_another_model_warns(run, caplog):
    run([request_line("a")], model_name="first")
    run([request_line("a"), request_line("b")], model_name="second")
    assert "mixes answers from first and from second" in caplog.text


@pytest.mark.parametrize(
    ("path", "reason"), [("/dev/full", "No space left"), ("missing/out.jsonl", "No such file")]
)
def test_an_output_that_cannot_be_written_is_a_clear_error(tmp_path, input_path, path, reason):
    write_lines(input_path, [request_line("a")])
    with pytest.raises(SetupError, match=f"cannot write .*: {reason}"):
        run_batch(input_path, tmp_path / Path(path), EchoBackend)


def test_the_output_may_be_a_pipe(run, output_path):
    os.mkfifo(output_path)
    results = []
    reader = threading.Thread(target=lambda: results.extend(read_results(output_path)), daemon=True)
    reader.start()
    run([request_line("a")])
    reader.join(timeout=30)
    assert [result["custom_id"] for result in results] == ["a"]


def test_a_lines_id_is_that_of_format_1_whatever_the_order_of_its_keys(input_path):
    """Users' output files hold these ids, so a later release has to make the same."""
    line = {"url": "/v1/completions", "custom_id": "q", "body": {"prompt": "é", "max_tokens": 2}}
    for sort_keys in (False, True):
        input_path.write_text(json.dumps(line, sort_keys=sort_keys))
        (parsed,) = read_input(input_path)
        assert parsed.id == "batch_req_v1_08e7eec77d097516854d0b473258a0a0"
