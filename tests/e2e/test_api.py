"""A real server follows OpenAI's API: stops, choices, logprobs, tools, limits, logs and metrics."""

import asyncio
import itertools
import re
import socket
import subprocess
from pathlib import Path
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
import torch
from transformers import AutoTokenizer

from tests.support.checkpoints import BLOCK
from tests.support.rig import random_prompt
from tests.support.server import (
    COMMAND,
    eventually,
    ids,
    raw_completion_request,
    streamed_ids,
    trace,
    user,
)

ROOT = Path(__file__).parents[2]
# The tiny model has a token for each byte. When a grammar forces this text, every step accepts all
# its drafts, and so ends in the middle of a character.
FORCED_TEXT = "añb 日本 😀!"
FORCED_BYTES = FORCED_TEXT.encode()


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "東京"]
    windy: bool


def generate_forced_text(server, max_tokens, **options):
    """Return the text, the number of tokens and the finish reason, which a stream must match."""
    options["guided_choice"] = [FORCED_TEXT]
    reply = server.generate("a", max_tokens, **options)
    chunks = list(server.stream("a", max_tokens, **options))
    (choice,) = reply["choices"]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
    assert streamed_ids(chunks) == ids(reply)
    assert chunks[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    assert 1 + sum(trace(reply)) == reply["usage"]["completion_tokens"] == len(ids(reply))
    return choice["text"], len(ids(reply)), choice["finish_reason"]


def test_max_tokens_may_fall_anywhere_in_a_step(server):
    assert max(trace(server.generate("a", 40, guided_choice=[FORCED_TEXT]))) == BLOCK
    for max_tokens in range(1, len(FORCED_BYTES) + 4):
        if max_tokens > len(FORCED_BYTES):
            expected = (FORCED_TEXT, len(FORCED_BYTES) + 1, "stop")  # one more for EOS
        else:
            expected = (FORCED_BYTES[:max_tokens].decode(errors="replace"), max_tokens, "length")
        assert generate_forced_text(server, max_tokens) == expected
    server.assert_clean()


def test_a_stop_string_may_fall_anywhere_in_a_step(server):
    for start, end in itertools.combinations(range(len(FORCED_TEXT) + 1), 2):
        stop = FORCED_TEXT[start:end]
        text = FORCED_TEXT[: FORCED_TEXT.index(stop)]
        num_tokens = len((text + stop).encode())
        assert generate_forced_text(server, 40, stop=stop) == (text, num_tokens, "stop")
    server.assert_clean()


def test_the_first_token_may_be_a_stop_token(server, tiny):
    prompt = random_prompt(20)
    (first_token_id,) = tiny.ref(prompt, 1)
    (choice,) = server.generate(prompt, 9, stop_token_ids=[first_token_id])["choices"]
    assert choice["token_ids"] == [first_token_id]
    assert choice["text"] == ""
    assert choice["stop_reason"] == first_token_id
    server.assert_clean()


def test_four_choices_cost_one_prompt_and_one_transfer(server):
    prompt = random_prompt(50, seed=77)
    max_tokens = 12
    num_choices = 4
    num_output_tokens = num_choices * max_tokens
    options = {"temperature": 1.5, "seed": 5, "ignore_eos": True}

    before = server.metrics()
    reply = server.generate(prompt, max_tokens, n=num_choices, **options)
    growth = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    answers = [choice["token_ids"] for choice in reply["choices"]]
    assert len(set(map(tuple, answers))) == num_choices
    assert reply["usage"]["prompt_tokens"] == len(prompt)
    assert reply["usage"]["completion_tokens"] == num_output_tokens
    assert growth["vllm:prompt_tokens_total"] == len(prompt)
    assert growth["vllm:generation_tokens_total"] == num_output_tokens
    assert growth["vllm:nixl_bytes_transferred_count"] == 1
    # The prompt fills 4 pages of 16 tokens, and a token has 1 KiB of target and draft KV.
    assert growth["splitflash:transfer_bytes_total"] == 4 * 16 * 1024
    # Every output token is an accepted draft, except for one in each step and each choice's first.
    num_steps = reply["meta_info"]["spec_verify_ct"]
    num_accepted = num_output_tokens - num_choices - num_steps
    assert growth["vllm:spec_decode_num_drafts_total"] == num_steps
    assert growth["vllm:spec_decode_num_accepted_tokens_per_pos_total"] == num_accepted

    assert ids(server.generate(prompt, max_tokens, **options)) == answers[0]
    *chunks, usage_chunk = server.stream(
        prompt, max_tokens, n=num_choices, stream_options={"include_usage": True}, **options
    )
    assert usage_chunk["choices"] == []
    assert usage_chunk["usage"]["total_tokens"] == len(prompt) + num_output_tokens
    for index, answer in enumerate(answers):
        its_chunks = [chunk for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert streamed_ids(its_chunks) == answer
    assert len(server.generate(prompt, 1, n=3, **options)["choices"]) == 3
    server.assert_clean()


@pytest.mark.parametrize("max_tokens", [0, 1, 7])
def test_echo_gives_transformers_logprobs_for_a_list_of_prompts(server, tiny, max_tokens):
    tokenizer = AutoTokenizer.from_pretrained(tiny.model)
    prompts = ["héllo there", "b" * 70]
    reply = server.generate(prompts, max_tokens, echo=True, logprobs=2, ignore_eos=True)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        assert len(choice["token_ids"]) == max_tokens
        assert choice["text"].startswith(prompt)

        token_ids = torch.tensor(tokenizer.encode(prompt) + choice["token_ids"])
        with torch.no_grad():
            expected = tiny.target(token_ids[None]).logits[0, :-1].log_softmax(dim=1)
        expected_chosen = expected.gather(1, token_ids[1:, None])[:, 0].tolist()
        expected_best = expected.amax(dim=1).tolist()

        # Nothing predicts the first token, so it has no logprobs.
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"][0] is None
        assert logprobs["top_logprobs"][0] is None
        assert logprobs["token_logprobs"][1:] == pytest.approx(expected_chosen, abs=1e-3)
        best = [max(top.values()) for top in logprobs["top_logprobs"][1:]]
        assert best == pytest.approx(expected_best, abs=1e-3)
    # "é" is one character of two tokens.
    assert reply["choices"][0]["logprobs"]["text_offset"][:5] == [0, 1, 1, 2, 3]


@pytest.mark.parametrize("is_chat", [False, True])
def test_prompt_logprobs_have_transformers_values_and_ranks(server, tiny, is_chat):
    tokenizer = AutoTokenizer.from_pretrained(tiny.model)
    text = "héllo there " * 7
    if is_chat:
        token_ids = tokenizer.apply_chat_template(user(text), add_generation_prompt=True)[
            "input_ids"
        ]
        positions = server.generate(user(text), 1, prompt_logprobs=2)["prompt_logprobs"]
    else:
        token_ids = tokenizer.encode(text)
        positions = server.generate(text, 1, prompt_logprobs=2)["choices"][0]["prompt_logprobs"]
    with torch.no_grad():
        expected = tiny.target(torch.tensor([token_ids])).logits[0, :-1].log_softmax(dim=1)

    assert positions[0] is None
    for row, token_id, position in zip(expected, token_ids[1:], positions[1:], strict=True):
        assert next(iter(position)) == str(token_id)
        assert {1, 2} <= {entry["rank"] for entry in position.values()}
        for key, entry in position.items():
            value = row[int(key)].item()
            assert entry["logprob"] == pytest.approx(value, abs=1e-3)
            assert (row > value + 1e-3).sum() < entry["rank"] <= (row > value - 1e-3).sum()
            assert entry["decoded_token"] == tokenizer.decode([int(key)])


def test_chat_logprobs_carry_each_tokens_bytes(server):
    reply = server.client.chat.completions.create(
        model="tiny",
        messages=user("a"),
        logprobs=True,
        top_logprobs=3,
        max_completion_tokens=3,
        extra_body={"guided_choice": ["日本"]},
    )
    entries = reply.choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries) == "日".encode()
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert entry.top_logprobs[0].logprob >= entry.logprob


def test_the_async_client_parses_structured_answers(server):
    async def ask_four_times():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            request = {"model": "tiny", "messages": user("a"), "response_format": Weather}
            calls = [client.chat.completions.parse(**request) for _ in range(4)]
            return await asyncio.gather(*calls)

    for reply in asyncio.run(ask_four_times()):
        assert isinstance(reply.choices[0].message.parsed, Weather)


def test_a_tool_call_is_the_same_whole_and_streamed(server):
    request = {
        "model": "tiny",
        "messages": user("a"),
        "tools": [openai.pydantic_function_tool(Weather)],
        "tool_choice": "required",
        "parallel_tool_calls": False,
        "max_tokens": 100,
        "seed": 1,
    }
    whole = server.client.chat.completions.parse(**request).choices[0]
    with server.client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0]
    arguments = whole.message.tool_calls[0].function.parsed_arguments
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert choice.finish_reason == "tool_calls"
        assert call.function.name == "Weather"
        assert call.function.parsed_arguments == arguments


def test_responses_and_messages_get_the_call_that_a_chat_gets(server):
    tool = openai.pydantic_function_tool(Weather)
    function = tool["function"]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "temperature": 0}
    chat = server.client.chat.completions.parse(
        model="tiny", messages=user("a"), tools=[tool], max_tokens=100, **options
    )
    weather = chat.choices[0].message.tool_calls[0].function.parsed_arguments

    with server.client.responses.stream(model="tiny", input="a", tools=[tool], **options) as stream:
        assert stream.get_final_response().output[-1].parsed_arguments == weather

    with (
        anthropic.Anthropic(base_url=server.url, api_key="none") as client,
        client.messages.stream(
            model="tiny",
            messages=user("a"),
            tools=[{"name": "Weather", "input_schema": function["parameters"], "strict": True}],
            tool_choice={"type": "any", "disable_parallel_tool_use": True},
            max_tokens=32_000,
            extra_body={"temperature": 0},
        ) as stream,
    ):
        assert Weather(**stream.get_final_message().content[-1].input) == weather
    server.assert_clean()


def test_reasoning_is_the_same_whole_and_streamed(server):
    forced = {"guided_choice": ["<think>\nSo.\n</think>\n\nYes."]}
    message = server.generate(user("a"), 50, **forced)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(user("a"), 50, **forced)]
    for field, text in {"reasoning_content": "So.", "content": "Yes."}.items():
        assert message[field] == text
        assert "".join(delta.get(field, "") for delta in deltas) == text


def test_a_stream_that_is_never_read_stalls_no_other(server, tiny):
    body = {
        "prompt": "a",
        "n": 8,
        "max_tokens": 200,
        "logprobs": 20,
        "stream": True,
        "ignore_eos": True,
    }
    with socket.socket() as never_read:
        never_read.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        never_read.connect(("127.0.0.1", server.http.base_url.port))
        never_read.sendall(raw_completion_request(body))
        eventually(lambda: server.workers("decode")[0]["running"])
        for seed in range(5):
            prompt = random_prompt(9, seed)
            assert streamed_ids(server.stream(prompt, 20, ignore_eos=True)) == tiny.ref(prompt, 20)
        server.assert_clean(timeout_s=60)  # the unread tokens wait in the router, and hold no page


def test_every_process_logs_the_request_id_and_none_the_prompt(server):
    body = {"prompt": "a secret of some length", "max_tokens": 5, "ignore_eos": True}
    response = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "trace-me"})
    assert response.headers["x-request-id"] == "trace-me"
    assert response.json()["id"] == "cmpl-trace-me"
    for word in ("answered", "prefill-0", "decode-0"):
        log_line = re.compile(rf"\[cmpl-trace-me\S*\] {word}")
        eventually(lambda log_line=log_line: log_line.search(server.log))
    assert "secret" not in server.log


def test_a_body_over_the_limit_is_refused_unread(server):
    with server.connect() as client:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n\r\n"
        client.sendall(head)
        assert client.recv(12) == b"HTTP/1.1 413"
    chunked_body = (b" " * 2**20 for _ in range(9))
    assert server.http.post("/v1/completions", content=chunked_body).status_code == 413


def test_the_dashboard_and_the_manual_name_real_metrics(server):
    def metrics_named_in(path):
        return set(re.findall(r"(?:vllm|splitflash):\w+", (ROOT / path).read_text()))

    server.generate(random_prompt(40, seed=9), 30, ignore_eos=True)
    sample_names = {name for name in server.metrics() if "_created" not in name}
    metric_names = {re.sub(r"_(bucket|count|sum)$", "", name) for name in sample_names}
    assert metrics_named_in("deploy/grafana-dashboard.json") <= sample_names
    assert metrics_named_in("docs/metrics.md") == metric_names


def test_the_chat_command_shows_each_answers_speed(server):
    command = [*COMMAND, "chat", f"--url={server.url}", "--max-tokens=20", "--temperature=0"]
    output = subprocess.check_output(command, input="hello\nagain\n", text=True, errors="replace")
    assert len(re.findall(r"\d+ tokens/s, \d\.\d\d tokens a step", output)) == 2


def test_the_status_command_lists_the_workers(server):
    server.assert_clean()
    output = subprocess.check_output([*COMMAND, "status", f"--url={server.url}"], text=True)
    assert re.search(r"prefill-0 +yes.* 0/32 .*\n.*decode-0 +yes", output)
