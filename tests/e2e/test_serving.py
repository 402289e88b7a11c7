"""The router serves exact answers through real prefill and decode workers."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from transformers import AutoTokenizer

from tests.support import oracles
from tests.support.checkpoints import BLOCK, MAX_LENGTH
from tests.support.rig import random_prompt
from tests.support.server import (
    eventually,
    ids,
    raw_completion_request,
    streamed_ids,
    trace,
    user,
)

MAX_PROMPT_LEN = 512  # the size of the prefill worker's pool, in conftest.py


def test_token_ids_and_accepted_counts_survive_the_hand_off_over_nixl(server, tiny):
    prompts = [random_prompt(length) for length in (1, 12, 16, 33, 100, 250)]
    max_tokens = 40

    def generate(prompt):
        return server.generate(prompt, max_tokens, ignore_eos=True)

    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(generate, prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        token_ids, accepted_counts = oracles.speculate(
            tiny.drafter, tiny.target, prompt, max_tokens
        )
        assert ids(reply) == token_ids
        assert trace(reply)[: len(accepted_counts)] == accepted_counts
        meta_info = reply["meta_info"]
        assert meta_info["route"] == "disaggregated"
        # The target has 3 layers of 2 KV heads, and the drafter 2 layers of 1.
        transfer = meta_info["transfer"]
        assert transfer["target_bytes"] == 3 * transfer["draft_bytes"] > 0
        # The first token is prefill's, and belongs to no decode step.
        acceptance_length = (max_tokens - 1) / meta_info["spec_verify_ct"]
        assert meta_info["spec_accept_length"] == pytest.approx(acceptance_length)
    server.assert_clean()


def test_the_openai_client_gets_the_same_text_whole_and_streamed(server, tiny):
    tokenizer = AutoTokenizer.from_pretrained(tiny.model)
    messages = user("héllo")
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    text = tokenizer.decode(tiny.ref(prompt, 50), skip_special_tokens=True)
    options = {
        "model": "tiny",
        "max_tokens": 50,
        "temperature": 0,
        "extra_body": {"ignore_eos": True},
    }

    whole = server.client.chat.completions.create(messages=messages, **options)
    assert whole.choices[0].message.content == text
    assert whole.choices[0].finish_reason == "length"
    assert whole.usage.prompt_tokens == len(prompt)
    assert whole.usage.completion_tokens == 50

    chunks = server.client.chat.completions.create(messages=messages, stream=True, **options)
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content or "" for choice in choices) == text
    assert choices[0].delta.role == "assistant"
    assert all(choice.finish_reason is None for choice in choices[:-1])
    assert choices[-1].finish_reason == "length"

    assert server.client.completions.create(prompt=prompt, **options).choices[0].text == text
    chunks = server.client.completions.create(prompt=prompt, stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == text


def test_only_the_served_model_is_listed_and_accepted(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    with pytest.raises(openai.NotFoundError):
        server.client.completions.create(model="other", prompt="a")


def test_health_and_status_show_a_process_for_each_role(server, tiny):
    assert server.http.get("/health").status_code == 200
    assert server.http.get("/live").status_code == 200
    prefill, decode = server.workers()
    assert (prefill["role"], decode["role"]) == ("prefill", "decode")
    assert len({prefill["pid"], decode["pid"], server.process.pid}) == 3
    page_size = tiny.settings["kv_cache.page_size"]
    assert prefill["pages_total"] == MAX_PROMPT_LEN // page_size
    assert decode["pages_total"] == tiny.settings["kv_cache.max_tokens"] // page_size


def test_the_longest_prompt_runs_to_the_longest_sequence(server, tiny):
    prompt = random_prompt(MAX_PROMPT_LEN)
    reply = server.generate(prompt, None, ignore_eos=True)
    assert ids(reply) == tiny.ref(prompt, MAX_LENGTH - MAX_PROMPT_LEN)
    assert reply["usage"]["total_tokens"] == MAX_LENGTH
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("prompt_len", "max_tokens"),
    [(MAX_LENGTH, 1), (MAX_LENGTH + BLOCK, 1), (MAX_PROMPT_LEN + 1, 1), (500, MAX_LENGTH - 499)],
)
def test_a_request_that_cannot_fit_gets_400_before_any_event(server, prompt_len, max_tokens):
    response = server.post(random_prompt(prompt_len), max_tokens=max_tokens, stream=True)
    assert response.status_code == 400
    assert response.json()["error"]["code"] == "context_length_exceeded"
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


def test_clients_that_hang_up_free_their_pages(server, tiny):
    rng = random.Random(0)
    for seed in range(6):
        clients = [server.connect() for _ in range(8)]
        for index, client in enumerate(clients):
            body = {
                "prompt": random_prompt(rng.randint(1, 120), seed),
                "max_tokens": 500,
                "n": 16 if index % 2 else 1,
                "stream": seed % 2 == 0,
                "ignore_eos": True,
            }
            client.sendall(raw_completion_request(body))
        eventually(lambda: server.workers("decode")[0]["running"])
        for client in clients:
            time.sleep(rng.uniform(0, 0.02))
            client.close()
        # Left to run, these 68 answers of 500 tokens would take far longer than this.
        server.assert_clean(timeout_s=5)
    prompt = random_prompt(30)
    assert ids(server.generate(prompt, 12, ignore_eos=True)) == tiny.ref(prompt, 12)


def test_an_answer_of_one_token_needs_no_transfer(server, tiny):
    prompt = random_prompt(40, seed=4)
    chunks = list(server.stream(prompt, 1, ignore_eos=True))
    assert streamed_ids(chunks) == tiny.ref(prompt, 1)
    assert chunks[-1]["meta_info"]["transfer"]["target_bytes"] == 0
    assert trace(chunks[-1]) == []
    server.assert_clean()


def test_a_seed_repeats_an_answer_and_no_seed_does_not(server):
    def sample(**options):
        reply = server.generate(random_prompt(9), 30, temperature=1.5, ignore_eos=True, **options)
        return ids(reply)

    assert sample(seed=7) == sample(seed=7) != sample(seed=8)
    assert sample() != sample()
