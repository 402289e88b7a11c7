"""The rest of OpenAI's API, through its own client where that has a way to ask."""

import asyncio
import json
import re
import socket
import subprocess
from pathlib import Path
from typing import Literal

import openai
import pydantic
import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families
from transformers import AutoTokenizer

from tests.support.rig import random_prompt
from tests.support.server import COMMAND, eventually, ids, streamed_ids, trace, user

ENDLESS = {"ignore_eos": True}
ROOT = Path(__file__).parents[2]


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "東京"]
    windy: bool


def metrics(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    totals = {}
    for sample in (sample for family in families for sample in family.samples):
        totals[sample.name] = totals.get(sample.name, 0) + sample.value
    return totals


def test_e1_e2_stops_and_lengths_fall_within_blocks(server):
    """A grammar forces the text, so every step accepts a whole block of split characters."""
    text = "añb 日本 😀!"
    forced, size = {"guided_choice": [text]}, len(text.encode())
    assert max(trace(server.generate("a", 40, **forced))) == 4

    def both_ways(count, **options):
        reply, chunks = (
            server.generate("a", count, **options),
            list(server.stream("a", count, **options)),
        )
        (choice,), last = reply["choices"], chunks[-1]["choices"][0]
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == choice["text"]
        assert (streamed_ids(chunks), last["finish_reason"]) == (
            ids(reply),
            choice["finish_reason"],
        )
        assert 1 + sum(trace(reply)) == reply["usage"]["completion_tokens"] == len(ids(reply))
        return choice["text"], len(ids(reply)), choice["finish_reason"]

    for count in range(1, size + 4):
        cut = text.encode()[:count].decode(errors="replace")
        expected = (text, size + 1, "stop") if count > size else (cut, count, "length")
        assert both_ways(count, **forced) == expected
    for stop in {text[i:j] for i in range(len(text)) for j in range(i + 1, len(text) + 1)}:
        before = text[: text.index(stop)]
        assert both_ways(40, stop=stop, **forced) == (before, len((before + stop).encode()), "stop")
    server.assert_clean()


def test_e4_a_stop_token_first(server, tiny):
    prompt = random_prompt(20)
    (first,) = tiny.ref(prompt, 1)
    (choice,) = server.generate(prompt, 9, stop_token_ids=[first])["choices"]
    assert (choice["token_ids"], choice["text"], choice["stop_reason"]) == ([first], "", first)
    server.assert_clean()


def test_d4_four_choices_cost_one_prompt(server):
    prompt, options = random_prompt(50, seed=77), {"temperature": 1.5, "seed": 5} | ENDLESS
    before, reply = metrics(server), server.generate(prompt, 12, n=4, **options)
    grown = {name: value - before.get(name, 0) for name, value in metrics(server).items()}
    answers = [choice["token_ids"] for choice in reply["choices"]]
    assert len(set(map(tuple, answers))) == 4
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (50, 48)
    assert grown["vllm:nixl_bytes_transferred_count"] == 1
    assert grown["splitflash:transfer_bytes_total"] == 64 * 1024
    assert (grown["vllm:prompt_tokens_total"], grown["vllm:generation_tokens_total"]) == (50, 48)
    steps = reply["meta_info"]["spec_verify_ct"]
    assert grown["vllm:spec_decode_num_drafts_total"] == steps
    assert grown["vllm:spec_decode_num_accepted_tokens_per_pos_total"] == 44 - steps

    assert ids(server.generate(prompt, 12, **options)) == answers[0]
    *chunks, last = server.stream(
        prompt, 12, n=4, stream_options={"include_usage": True}, **options
    )
    assert (last["choices"], last["usage"]["total_tokens"]) == ([], 98)
    for index, answer in enumerate(answers):
        assert streamed_ids(c for c in chunks if c["choices"][0]["index"] == index) == answer
    assert len(server.generate(prompt, 1, n=3, **options)["choices"]) == 3
    server.assert_clean()


@pytest.mark.parametrize("max_tokens", [0, 1, 7])
def test_f3_echo_scores_a_list_of_prompts(server, tiny, max_tokens):
    prompts, tokenizer = ["héllo there", "b" * 70], AutoTokenizer.from_pretrained(tiny.model)
    reply = server.generate(prompts, max_tokens, echo=True, logprobs=2, **ENDLESS)
    for prompt, choice in zip(prompts, reply["choices"], strict=True):
        tokens, table = (
            torch.tensor(tokenizer.encode(prompt) + choice["token_ids"]),
            choice["logprobs"],
        )
        with torch.no_grad():
            rows = tiny.target(tokens[None]).logits[0, :-1].log_softmax(dim=1)
        assert len(choice["token_ids"]) == max_tokens
        assert choice["text"].startswith(prompt)
        assert table["token_logprobs"][0] is table["top_logprobs"][0] is None
        expected = rows.gather(1, tokens[1:, None])[:, 0].tolist()
        assert table["token_logprobs"][1:] == pytest.approx(expected, abs=1e-3)
        best = [max(top.values()) for top in table["top_logprobs"][1:]]
        assert best == pytest.approx(rows.amax(dim=1).tolist(), abs=1e-3)
    assert reply["choices"][0]["logprobs"]["text_offset"][:5] == [0, 1, 2, 2, 3]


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
    assert bytes(byte for entry in entries for byte in entry.bytes) == "日".encode()
    assert all(len(e.top_logprobs) == 3 and e.top_logprobs[0].logprob >= e.logprob for e in entries)


def test_parse_with_the_async_client(server):
    async def ask():
        async with openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
            options = {"model": "tiny", "messages": user("a"), "response_format": Weather}
            return await asyncio.gather(
                *(client.chat.completions.parse(**options) for _ in range(4))
            )

    assert all(isinstance(r.choices[0].message.parsed, Weather) for r in asyncio.run(ask()))


def test_e3_reasoning_and_calls_stream_as_they_come_whole(server):
    tools = [openai.pydantic_function_tool(Weather)]
    options = {"model": "tiny", "messages": user("a"), "tools": tools, "seed": 1}
    options |= {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 100}
    whole = server.client.chat.completions.parse(**options).choices[0]
    with server.client.chat.completions.stream(**options) as stream:
        joined = stream.get_final_completion().choices[0]
    for choice in (whole, joined):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "Weather")
        assert (
            call.function.parsed_arguments == whole.message.tool_calls[0].function.parsed_arguments
        )

    forced = {"guided_choice": ["<think>\nSo.\n</think>\n\nYes."]}
    message = server.generate(user("a"), 50, **forced)["choices"][0]["message"]
    deltas = [chunk["choices"][0]["delta"] for chunk in server.stream(user("a"), 50, **forced)]
    for key, text in {"reasoning_content": "So.", "content": "Yes."}.items():
        assert "".join(delta.get(key, "") for delta in deltas) == message[key] == text


def test_d5_a_stream_that_is_never_read_stalls_nobody(server, tiny):
    body = json.dumps(
        {"prompt": "a", "n": 8, "max_tokens": 200, "logprobs": 20, "stream": True} | ENDLESS
    )
    head = f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
    with socket.socket() as idle:
        idle.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        idle.connect(("127.0.0.1", server.http.base_url.port))
        idle.sendall((head + body).encode())
        eventually(lambda: server.workers("decode")[0]["running"])
        for seed in range(5):
            prompt = random_prompt(9, seed)
            assert streamed_ids(server.stream(prompt, 20, **ENDLESS)) == tiny.ref(prompt, 20)
        server.assert_clean(timeout_s=60)  # its tokens wait in the router, and hold no page


def test_one_request_id_in_every_log_and_no_prompt(server):
    body = {"prompt": "a secret of some length", "max_tokens": 5, "ignore_eos": True}
    response = server.http.post("/v1/completions", json=body, headers={"X-Request-Id": "trace-me"})
    assert (response.headers["x-request-id"], response.json()["id"]) == (
        "trace-me",
        "cmpl-trace-me",
    )
    for source in ("answered", "prefill-0", "decode-0"):
        eventually(lambda: re.search(rf"\[cmpl-trace-me\S*\] {source}", server.log))  # noqa: B023
    assert "secret" not in server.log


def test_a_body_over_the_limit_is_refused_unread(server):
    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
        client.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: 9000000\r\n\r\n"
        )
        assert client.recv(12) == b"HTTP/1.1 413"
    endless = (b" " * 2**20 for _ in range(9))
    assert server.http.post("/v1/completions", content=endless).status_code == 413


def test_the_dashboard_and_the_manual_name_real_metrics(server):
    server.generate(random_prompt(40, seed=9), 30, **ENDLESS)
    names, pattern = set(metrics(server)), r"(?:vllm|splitflash):\w+"
    assert set(re.findall(pattern, (ROOT / "deploy/grafana-dashboard.json").read_text())) <= names
    documented = set(re.findall(pattern, (ROOT / "docs/metrics.md").read_text()))
    assert documented == {
        re.sub(r"_(bucket|count|sum)$", "", n) for n in names if "_created" not in n
    }


def test_chat_and_status_commands(server):
    def run(*arguments, **options):
        return subprocess.check_output(
            [*COMMAND, *arguments, f"--url={server.url}"], text=True, **options
        )

    shown = run(
        "chat", "--max-tokens=20", "--temperature=0", input="hello\nagain\n", errors="replace"
    )
    assert len(re.findall(r"\d+ tokens/s, \d\.\d\d tokens a step", shown)) == 2
    assert re.search(r"prefill-0 +yes.* 0/32 .*\n.*decode-0 +yes", run("status"))
