"""Tensor parallelism with real processes: each rank of a worker is a Ray actor."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from splitflash.bench.prompts import read_prompts
from splitflash.config.schema import DEFAULT_MODEL
from splitflash.messages import SamplingOptions
from tests.support import muse_spark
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

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]

FIXED_K = {"speculative.adaptive": False}
PROMPTS = [random_prompt(length) for length in (12, 70, 200)]


def ranks(prefill, decode):
    return {"prefill.tensor_parallel": prefill, "decode.tensor_parallel": decode}


def assert_exact(server, model):
    """Assert transformers' tokens, and the accepted counts of one unsharded, aggregated worker."""
    unsharded = Rig(model.settings | {"prefill.replicas": 0})
    for prompt in PROMPTS:
        reply = server.generate(prompt, 24, ignore_eos=True)
        assert ids(reply) == model.ref(prompt, 24)
        assert trace(reply) == unsharded.generate(prompt, 24).trace
        assert reply["meta_info"]["route"] == "disaggregated"
        assert reply["meta_info"]["transfer"]["draft_bytes"]


def signal_in_mid_stream(server, model, pid, signal_number):
    """Stream every prompt, send the signal once all are decoding, and check the answers.

    Returns False, with no signal sent, if one answer ended before all were seen decoding.
    """
    max_tokens = 400
    streams = [server.stream(prompt, max_tokens, ignore_eos=True) for prompt in PROMPTS]
    signalled = False
    with ThreadPoolExecutor() as pool:
        readers = [pool.submit(list, stream) for stream in streams[1:]]
        first_chunks = [next(streams[0]) for _ in range(3)]
        readers.insert(0, pool.submit(lambda: [*first_chunks, *streams[0]]))
        while not signalled and not any(reader.done() for reader in readers):
            if server.ready("decode")[0]["running"] == len(PROMPTS):
                os.kill(pid, signal_number)
                signalled = True
    for prompt, reader in zip(PROMPTS, readers, strict=True):
        assert streamed_ids(reader.result()) == model.ref(prompt, max_tokens)
    return signalled


def lose_a_rank(server, model, role, rank, signal_number=signal.SIGKILL):
    """Signal one rank in mid-stream, and wait until its whole worker has been replaced."""
    (victim,) = server.ready(role)
    pid = victim["rank_pids"][rank]
    attempts = (signal_in_mid_stream(server, model, pid, signal_number) for _ in range(5))
    assert any(attempts), "the streams were never seen decoding together"
    eventually(lambda: all(worker["name"] != victim["name"] for worker in server.workers()), 60)
    server.settle(prefill=1, decode=1)
    assert server.ready(role)[0]["name"] != victim["name"]
    eventually(lambda: not any(map(alive, victim["rank_pids"])), 30)


def test_experts_and_mtp_on_two_ranks_lose_no_request_to_a_dead_rank(glm):
    with Server(glm.settings | FIXED_K | ranks(prefill=1, decode=2)) as server:
        assert [len(worker["rank_pids"]) for worker in server.workers()] == [1, 2]
        assert_exact(server, glm)
        server.assert_clean()
        lose_a_rank(server, glm, "decode", rank=1)
        assert_exact(server, glm)
        server.assert_clean()


def test_an_error_of_one_rank_reaches_the_user(glm, tmp_path):
    model = edited_copy(glm.model, tmp_path)
    missing_name = "model.layers.1.mlp.experts.7.up_proj.weight"  # only the last rank reads it
    tensors = load_file(f"{glm.model}/model.safetensors")
    del tensors[missing_name]
    save_file(tensors, tmp_path / "model.safetensors")
    settings = {"model": model} | ranks(prefill=1, decode=2)
    assert missing_name in refusal("serve", "--port=0", *flags(settings))


# The two tests that lose ranks begin with the other two cases: glm at (1, 2), and tiny at (2, 2).
@pytest.mark.parametrize(
    ("model_fixture", "prefill", "decode"),
    [
        ("tiny", 1, 2),
        ("tiny", 2, 1),
        ("tiny", 2, 4),
        ("glm", 2, 1),
        ("glm", 2, 2),
        ("glm", 2, 4),
    ],
)
def test_every_sharding_is_exact(request, model_fixture, prefill, decode):
    model = request.getfixturevalue(model_fixture)
    with Server(model.settings | FIXED_K | ranks(prefill, decode)) as server:
        assert_exact(server, model)
        server.assert_clean()
        assert re.search(r"decode-0 reads from prefill-0 at [\d.]+ GiB/s\n", server.log)


def test_muse_sparks_topology_accepts_what_an_aggregated_worker_does(muse_spark_settings):
    num_tokens = muse_spark.NUM_NEW_TOKENS
    with Server(muse_spark_settings) as server:
        assert [len(worker["rank_pids"]) for worker in server.workers()] == [4, 4]
        replies = [
            server.generate(prompt, num_tokens, temperature=1, seed=seed, ignore_eos=True)
            for seed, prompt in enumerate(muse_spark.PROMPTS)
        ]
        server.assert_clean()

    with Rig(muse_spark_settings | {"prefill.replicas": 0}) as aggregated:
        for seed, (prompt, reply) in enumerate(zip(muse_spark.PROMPTS, replies, strict=True)):
            expected = aggregated.generate(
                prompt, num_tokens, sampling=SamplingOptions(1, seed=seed)
            )
            assert reply["meta_info"]["route"] == "disaggregated"
            assert (ids(reply), trace(reply)) == (expected.tokens, expected.trace)


def test_any_rank_may_die_or_freeze(tiny):
    settings = tiny.settings | FIXED_K | ranks(prefill=2, decode=2)
    with Server(settings | {"cluster.stall_timeout_s": 5}) as server:
        assert_exact(server, tiny)
        server.assert_clean()
        lose_a_rank(server, tiny, "decode", rank=0)
        lose_a_rank(server, tiny, "prefill", rank=1)
        lose_a_rank(server, tiny, "prefill", rank=0)
        lose_a_rank(server, tiny, "decode", rank=1, signal_number=signal.SIGSTOP)
        assert_exact(server, tiny)
        server.assert_clean(fallbacks=None)


def test_smollm2_on_three_ranks_has_the_unsharded_tokens_and_counts():
    settings = FIXED_K | {
        "model": DEFAULT_MODEL,
        "speculative.model": "ngram",  # three ranks cannot divide the bundled drafters' heads
        "dtype": "float32",
    }

    def serve_prompts(num_decode_ranks):
        with Server(settings | ranks(prefill=1, decode=num_decode_ranks)) as server:
            replies = [server.generate(user(text), 48) for text in read_prompts()[:8]]
            assert {reply["meta_info"]["route"] for reply in replies} == {"disaggregated"}
            server.assert_clean()
        return replies

    unsharded = serve_prompts(1)
    sharded = serve_prompts(3)
    assert list(map(ids, sharded)) == list(map(ids, unsharded))
    assert list(map(trace, sharded)) == list(map(trace, unsharded))
    assert max(max(trace(reply)) for reply in unsharded) > 2
