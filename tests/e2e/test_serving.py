"""The router over real workers."""

import json
import random
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import oracles
from tests.support.checkpoints import BLOCK, MAX_LENGTH
from tests.support.rig import random_prompt
from tests.support.server import eventually, ids, streamed_ids, trace, user

ENDLESS = {"ignore_eos": True}


def test_a1_ids_and_accepted_counts_cross_nixl_whole(server, tiny):
    prompts = [random_prompt(length) for length in (1, 12, 16, 33, 100, 250)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(lambda p: server.generate(p, 40, **ENDLESS), prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens, steps = oracles.speculate(tiny.drafter, tiny.target, prompt, 40)
        meta = reply["meta_info"]
        assert (ids(reply), trace(reply)[: len(steps)]) == (tokens, steps)
        assert meta["route"] == "disaggregated"
        assert meta["transfer"]["target_bytes"] == 3 * meta["transfer"]["draft_bytes"] > 0
        assert meta["spec_accept_length"] == pytest.approx(39 / meta["spec_verify_ct"])
    server.assert_clean()


def test_the_openai_client_streams_what_it_is_given_whole(server, tiny):
    tokenizer, messages = AutoTokenizer.from_pretrained(tiny.model), user("héllo")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    options = {"model": "tiny", "max_tokens": 50, "temperature": 0, "extra_body": ENDLESS}
    text = tokenizer.decode(tiny.ref(prompt, 50), skip_special_tokens=True)

    whole = server.client.chat.completions.create(messages=messages, **options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (text, "length")
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (len(prompt), 50)
    chunks = list(server.client.chat.completions.create(messages=messages, stream=True, **options))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == text
    assert chunks[0].choices[0].delta.role == "assistant"
    assert [c.choices[0].finish_reason for c in chunks] == [None] * (len(chunks) - 1) + ["length"]

    assert server.client.completions.create(prompt=prompt, **options).choices[0].text == text
    chunks = server.client.completions.create(prompt=prompt, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_models_health_and_status(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    assert server.http.get("/health").status_code == server.http.get("/live").status_code == 200
    prefill, decode = server.workers()
    assert (prefill["role"], decode["role"]) == ("prefill", "decode")
    assert len({prefill["pid"], decode["pid"], server.process.pid}) == 3
    assert (prefill["pages_total"], decode["pages_total"]) == (32, 128)
    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model="other", prompt="a")


def test_b5_exactly_the_longest_sequence(server, tiny):
    prompt = random_prompt(512)
    reply = server.generate(prompt, None, **ENDLESS)
    assert ids(reply) == tiny.ref(prompt, MAX_LENGTH - 512)
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (640, "length")


@pytest.mark.parametrize(
    ("length", "max_tokens"), [(MAX_LENGTH, 1), (MAX_LENGTH + BLOCK, 1), (513, 1), (500, 141)]
)
def test_c4_what_cannot_fit_gets_400_before_any_event(server, length, max_tokens):
    response = server.post(random_prompt(length), max_tokens=max_tokens, stream=True)
    assert (response.status_code, response.json()["error"]["code"]) == (
        400,
        "context_length_exceeded",
    )
    server.assert_clean()


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"[]",
        b'{"prompt": "a"',
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "\xff"}',
        b'{"prompt": ""}',
        b'{"prompt": []}',
        b'{"prompt": [260]}',
        b'{"prompt": [-1]}',
        b'{"prompt": "a", "max_tokens": -1}',
        b'{"prompt": "a", "temperature": NaN}',
        b'{"prompt": "a", "top_p": 1.5}',
        b'{"prompt": "a", "seed": "x"}',
    ],
)
def test_an_invalid_body_gets_400(server, body):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"


def test_d1_clients_that_hang_up_free_their_pages(server, tiny):
    rng, (host, port) = random.Random(0), server.url.removeprefix("http://").split(":")
    for round in range(6):
        clients = []
        for _ in range(8):
            prompt = random_prompt(rng.randint(1, 120), round)
            body = json.dumps(
                {"prompt": prompt, "max_tokens": 500, "stream": round % 2 == 0} | ENDLESS
            )
            head = (
                f"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n"
            )
            clients.append(client := socket.create_connection((host, int(port))))
            client.sendall((head + body).encode())
        eventually(lambda: server.workers("decode")[0]["running"])
        for client in clients:
            time.sleep(rng.uniform(0, 0.02))
            client.close()
        # These answers would take seconds more to end by themselves.
        server.assert_clean(timeout_s=1)
    assert ids(server.generate(random_prompt(30), 12, **ENDLESS)) == tiny.ref(random_prompt(30), 12)


def test_e4_one_token_needs_no_transfer(server, tiny):
    prompt = random_prompt(40, seed=4)
    chunks = list(server.stream(prompt, 1, **ENDLESS))
    assert streamed_ids(chunks) == tiny.ref(prompt, 1)
    assert chunks[-1]["meta_info"]["transfer"]["target_bytes"] == 0
    assert chunks[-1]["meta_info"]["spec_accepted_per_step"] == []
    server.assert_clean()


def test_a_seed_repeats_and_no_seed_does_not(server):
    def sample(**options):
        return ids(server.generate(random_prompt(9), 30, temperature=1.5, **options, **ENDLESS))

    assert sample(seed=7) == sample(seed=7) != sample(seed=8)
    assert sample() != sample()
