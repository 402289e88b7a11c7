"""Serves SmolLM2-135M-Instruct's real weights, with the bundled drafters."""

import functools
import ipaddress
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from dflash.model import DFlash2DraftModel
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

from splitflash.assembly.models import find_models
from splitflash.bench.prompts import read_prompts
from splitflash.config.load import load_config
from splitflash.config.schema import DEFAULT_MODEL
from splitflash.drafters.describe import BUNDLED_DFLASH, BUNDLED_EAGLE3
from tests.support import oracles
from tests.support.rig import Rig
from tests.support.server import Server, ids, streamed_ids, trace, user

TEXTS = read_prompts()
EOS_TOKEN_ID = 2
AGGREGATED = {"prefill.replicas": 0}
NO_DRAFTER = {"speculative.model": "none"}


@functools.cache
def load_tokenizer():
    return PreTrainedTokenizerFast.from_pretrained(DEFAULT_MODEL)


def encode_chat(text):
    return load_tokenizer().apply_chat_template(user(text), add_generation_prompt=True)["input_ids"]


@pytest.fixture
def two_threads_if_alone(worker_id):
    """Give the oracle a second thread, unless it would wait for another test process's core."""
    torch.set_num_threads(2 if worker_id == "master" else 1)
    yield
    torch.set_num_threads(1)


@pytest.mark.slow
@pytest.mark.usefixtures("two_threads_if_alone")
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("max_tokens", [20, 128], ids=["short_answers", "long_answers"])
def test_float32_equals_the_dflash_package_step_for_step(max_tokens):
    texts = TEXTS[:20]
    settings = {"dtype": "float32", "speculative.adaptive": False}
    with Server(settings) as server, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda text: server.generate(user(text), max_tokens), texts))
        server.assert_clean()

    target = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    drafter = DFlash2DraftModel.from_pretrained(BUNDLED_DFLASH.folder, dtype=torch.float32)
    for text, reply in zip(texts, replies, strict=True):
        token_ids, accepted_counts = oracles.speculate(
            drafter, target, encode_chat(text), max_tokens, stop=[EOS_TOKEN_ID]
        )
        assert ids(reply) == token_ids
        assert trace(reply)[: len(accepted_counts)] == accepted_counts
        assert reply["meta_info"]["route"] == "disaggregated"
    assert max(max(trace(reply)) for reply in replies) > 2


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, BUNDLED_DFLASH),
        ({"model": "dflash"}, BUNDLED_DFLASH),
        ({"method": "dflash", "num_speculative_tokens": 7}, BUNDLED_DFLASH),
        ({"model": "eagle3"}, BUNDLED_EAGLE3),
        ({"method": "eagle3"}, BUNDLED_EAGLE3),
        ({"num_speculative_tokens": 8}, BUNDLED_EAGLE3),
    ],
)
def test_the_settings_choose_between_the_bundled_drafters(settings, expected):
    flags = {f"speculative.{key}": value for key, value in settings.items()}
    drafters = find_models(load_config(flags=flags)).drafters
    assert drafters["prefill"].checkpoint == drafters["decode"].checkpoint == expected


@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(
    ("key", "value"), [("num_speculative_tokens", 8), ("method", "eagle3"), ("model", "eagle3")]
)
def test_one_roles_call_for_eagle3_changes_the_other_roles_default(role, key, value):
    drafters = find_models(load_config(flags={f"{role}.speculative.{key}": value})).drafters
    assert drafters["prefill"].checkpoint == drafters["decode"].checkpoint == BUNDLED_EAGLE3


def assert_only_loopback_sockets(process):
    for connection in process.net_connections():
        for address in filter(None, (connection.laddr, connection.raddr)):
            assert ipaddress.ip_address(address.ip.removeprefix("::ffff:")).is_loopback


def generate_in_one_batch(settings, prompts, max_tokens):
    rig = Rig(settings, checked=False)
    results = rig.finish(*(rig.submit(prompt, max_tokens) for prompt in prompts))
    return [result.tokens for result in results]


@pytest.mark.slow
def test_bfloat16_is_the_same_alone_or_batched_in_any_topology_with_or_without_drafts():
    prompts = [encode_chat(text) for text in TEXTS[:17]]
    one_at_a_time = Rig(AGGREGATED | NO_DRAFTER, checked=False)
    expected = [one_at_a_time.generate(prompt, 24).tokens for prompt in prompts]
    assert generate_in_one_batch(AGGREGATED, prompts, 24) == expected
    assert generate_in_one_batch({"speculative.model": "eagle3"}, prompts, 24) == expected
    assert generate_in_one_batch(NO_DRAFTER, prompts, 24) == expected


def test_the_default_server_is_exact_stays_on_loopback_and_drains_on_sigterm():
    """These checks share one test, because the real model takes long to start."""
    prompts = [encode_chat(text) for text in TEXTS[:17]]
    max_tokens = 24
    expected = generate_in_one_batch(AGGREGATED | NO_DRAFTER, prompts, max_tokens)

    with Server() as server, ThreadPoolExecutor(len(prompts)) as pool:

        def answer(prompt):
            return ids(server.generate(prompt, max_tokens, ignore_eos=True))

        assert answer(prompts[0]) == expected[0]
        assert list(pool.map(answer, prompts)) == expected

        (choice,) = server.generate(user("Say yes."), 200)["choices"]
        assert choice["token_ids"][-1] == EOS_TOKEN_ID
        assert choice["finish_reason"] == "stop"
        assert "<|im_end|>" not in choice["message"]["content"]
        server.assert_clean()

        processes = server.family()
        assert sum(process.memory_info().rss for process in processes) < 4 << 30
        for process in processes:
            assert_only_loopback_sockets(process)

        stream = server.stream(prompts[1], max_tokens, ignore_eos=True)
        first_chunk = next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert streamed_ids([first_chunk, *stream]) == expected[1]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
