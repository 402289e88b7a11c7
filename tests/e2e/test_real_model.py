"""SmolLM2-135M-Instruct with the bundled drafter, and with a DFlash one."""

import ipaddress
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from dflash.model import DFlashDraftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import DEFAULT_MODEL
from tests.support import oracles
from tests.support.rig import Rig
from tests.support.server import Server, ids, streamed_ids, trace, user

PROMPTS = read_prompts()
STARTER = str(Path(__file__).parents[1] / "data" / "starter-dflash")


@pytest.fixture(scope="module")
def encode():
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    return lambda text: tokenizer.apply_chat_template(user(text), add_generation_prompt=True)[
        "input_ids"
    ]


@pytest.fixture
def spare_cores(worker_id):
    """Beside another test process, a second thread would mostly wait for its core."""
    torch.set_num_threads(2 if worker_id == "master" else 1)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("spare_cores")
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("count", [20, pytest.param(128, marks=pytest.mark.slow)])
def test_float32_equals_the_dflash_package_step_for_step(encode, count):
    settings = {"dtype": "float32", "speculative.model": STARTER, "speculative.adaptive": False}
    with Server(settings) as server, ThreadPoolExecutor(4) as pool:
        replies = list(pool.map(lambda text: server.generate(user(text), count), PROMPTS[:20]))
        server.assert_clean()
    target = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    drafter = DFlashDraftModel.from_pretrained(STARTER, dtype=torch.float32)
    for text, reply in zip(PROMPTS, replies, strict=False):
        tokens, steps = oracles.speculate(drafter, target, encode(text), count, stop=[2])
        assert (ids(reply), trace(reply)[: len(steps)]) == (tokens, steps)
        assert reply["meta_info"]["route"] == "disaggregated"
    assert max(max(trace(reply)) for reply in replies) > 2


def test_the_default_server(encode):
    """In bfloat16: one answer alone and in company, in any topology, with or without drafts."""
    prompts, count = [encode(text) for text in PROMPTS[:17]], 24
    endless = {"ignore_eos": True}
    plain = Rig({"prefill.replicas": 0, "speculative.model": "none"}, checked=False)
    expected = [plain.generate(prompt, count).tokens for prompt in prompts]
    for settings in ({"prefill.replicas": 0}, {"speculative.model": "none"}):
        rig = Rig(settings, checked=False)
        results = rig.finish(*(rig.submit(prompt, count) for prompt in prompts))
        assert [result.tokens for result in results] == expected

    with Server() as server, ThreadPoolExecutor(17) as pool:
        assert ids(server.generate(prompts[0], count, **endless)) == expected[0]
        together = pool.map(lambda prompt: ids(server.generate(prompt, count, **endless)), prompts)
        assert list(together) == expected

        short = server.generate(user("Say yes."), 200)
        assert (ids(short)[-1], short["choices"][0]["finish_reason"]) == (2, "stop")
        assert "<|im_end|>" not in short["choices"][0]["message"]["content"]
        server.assert_clean()

        family = server.family()
        assert sum(process.memory_info().rss for process in family) < 4 << 30
        for connection in (c for process in family for c in process.net_connections()):
            for end in filter(None, (connection.laddr, connection.raddr)):
                assert ipaddress.ip_address(end.ip.removeprefix("::ffff:")).is_loopback

        stream = server.stream(prompts[1], count, **endless)
        first = next(stream)
        server.process.send_signal(signal.SIGTERM)
        assert streamed_ids([first, *stream]) == expected[1]
        assert server.process.wait(30) == 0
        assert "Traceback" not in server.log
