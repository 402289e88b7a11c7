"""Workers that are groups of Ray actors."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import DEFAULT_MODEL
from tests.support.checkpoints import edited_copy
from tests.support.rig import Rig, random_prompt
from tests.support.server import (
    Server,
    alive,
    eventually,
    flags,
    ids,
    refusal,
    streamed_ids,
    trace,
    user,
)

FIXED = {"speculative.adaptive": False}
PROMPTS = [random_prompt(length) for length in (12, 70, 200)]


def ranks(prefill, decode):
    return {"prefill.tensor_parallel": prefill, "decode.tensor_parallel": decode}


def assert_exact(server, model, count=24):
    alone = Rig(model.settings | {"prefill.replicas": 0})
    for prompt in PROMPTS:
        reply = server.generate(prompt, count, ignore_eos=True)
        assert ids(reply) == model.ref(prompt, count)
        assert trace(reply) == alone.generate(prompt, count).trace
        assert reply["meta_info"]["route"] == "disaggregated"
        assert reply["meta_info"]["transfer"]["draft_bytes"]


def kill_in_mid_stream(server, model, role, rank, signal_number=signal.SIGKILL):
    """Returns once the whole group has been replaced."""
    (victim,), count = server.ready(role), 400

    def finish(prompt):
        return streamed_ids(server.stream(prompt, count, ignore_eos=True))

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(finish, prompt) for prompt in PROMPTS[1:]]
        stream = server.stream(PROMPTS[0], count, ignore_eos=True)
        chunks = [next(stream) for _ in range(3)]
        eventually(lambda: server.ready("decode")[0]["running"] == len(PROMPTS))
        os.kill(victim["rank_pids"][rank], signal_number)
        answers = [streamed_ids([*chunks, *stream]), *(other.result() for other in others)]
    assert answers == [model.ref(prompt, count) for prompt in PROMPTS]
    server.settle(1, 1)
    assert server.ready(role)[0]["name"] != victim["name"]
    eventually(lambda: not any(map(alive, victim["rank_pids"])))


def test_experts_and_mtp_on_two_ranks_lose_no_request_to_a_dead_rank(glm):
    with Server(glm.settings | FIXED | ranks(1, 2)) as server:
        assert [len(worker["rank_pids"]) for worker in server.workers()] == [1, 2]
        assert_exact(server, glm)
        server.assert_clean()
        kill_in_mid_stream(server, glm, "decode", 1)
        assert_exact(server, glm)
        server.assert_clean()


@pytest.mark.slow
def test_an_error_of_one_rank_reaches_the_user(glm, tmp_path):
    model, lost = edited_copy(glm.model, tmp_path), "model.layers.1.mlp.experts.7.up_proj.weight"
    tensors = load_file(f"{glm.model}/model.safetensors")
    save_file({k: v for k, v in tensors.items() if k != lost}, tmp_path / "model.safetensors")
    assert lost in refusal("serve", "--port=0", *flags({"model": model} | ranks(1, 2)))


@pytest.mark.slow
@pytest.mark.parametrize("sharding", [(1, 2), (2, 1), (2, 2), (2, 4)], ids=str)
@pytest.mark.parametrize("model", ["tiny", "glm"])
def test_every_sharding(request, model, sharding):
    model = request.getfixturevalue(model)
    with Server(model.settings | FIXED | ranks(*sharding)) as server:
        assert_exact(server, model)
        server.assert_clean()


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_any_rank_may_die_or_freeze(tiny):
    with Server(tiny.settings | FIXED | ranks(2, 2) | {"cluster.stall_timeout_s": 5}) as server:
        for role, rank in (("decode", 0), ("prefill", 1), ("prefill", 0)):
            kill_in_mid_stream(server, tiny, role, rank)
        kill_in_mid_stream(server, tiny, "decode", 1, signal.SIGSTOP)
        assert_exact(server, tiny)
        server.assert_clean(fallbacks=None)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_smollm2_on_three_ranks_has_the_unsharded_counts():
    starter = str(Path(__file__).parents[1] / "data" / "starter-dflash")
    settings = FIXED | {"model": DEFAULT_MODEL, "speculative.model": starter, "dtype": "float32"}
    runs = []
    for decode in (1, 3):
        with Server(settings | ranks(1, decode)) as server:
            replies = [server.generate(user(text), 48) for text in read_prompts()[:8]]
            assert {reply["meta_info"]["route"] for reply in replies} == {"disaggregated"}
            server.assert_clean()
        runs.append([(ids(reply), trace(reply)) for reply in replies])
    assert runs[0] == runs[1]
    assert max(count for _, counts in runs[0] for count in counts) > 2
