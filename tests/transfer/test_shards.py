"""Hand-offs between workers of unequal numbers of ranks. Real gloo and NIXL, in one process."""

import functools
import itertools
import time

import pytest
import torch

from splitflash.errors import SetupError
from splitflash.messages import Constraints, MemoryRegion, Offer, SamplingOptions
from splitflash.transfer import nixl_agent
from splitflash.transfer.heads import find_source_ranks
from splitflash.transfer.staging import StagedTransport
from splitflash.transfer.transport import JointRead, TransferError
from tests.support import checkpoints, hybrids, model_variants, oracles
from tests.support.logprobs import check_against_transformers, lookup_settings
from tests.support.rig import ManualRead, Rig, random_prompt
from tests.support.spies import DraftSpy

SHARDINGS = [(1, 2), (2, 1), (2, 2), (2, 4)]
PROMPTS = [random_prompt(12), random_prompt(41)]


@pytest.fixture(autouse=True)
def _loopback(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


def sharded(settings, prefill, decode, transport=nixl_agent.NixlTransport, **options):
    ranks = {"prefill.tensor_parallel": prefill, "decode.tensor_parallel": decode}
    return Rig(settings | ranks, transport=transport, **options)


def serve(rig, count=16):
    spy = DraftSpy(rig)
    results = rig.finish(*[rig.submit(prompt, count) for prompt in PROMPTS])
    assert {result.prefill_stats.route for result in results} == {"disaggregated"}
    rig.assert_clean()
    logits = torch.cat([step for result in results for step in spy.of(result)])
    return [(result.tokens, result.trace) for result in results], logits


@pytest.mark.parametrize(
    ("family", "prefill", "decode"),
    [
        *((family, *ranks) for family in ("dflash", "mtp") for ranks in SHARDINGS),
        *[("mtp", 4, 1), ("eagle3", 2, 1), ("draft_model", 1, 2), ("dspark", 1, 2)],
    ],
)
def test_tokens_equal_transformers_and_drafts_equal_one_ranks(
    tiny, glm, settings_for, family, prefill, decode
):
    settings = settings_for(family) | {"scheduler.prefill_chunk": 20, "scheduler.overlap": True}
    expected, expected_logits = serve(Rig(settings))
    with sharded(settings, prefill, decode) as rig:
        steps, logits = serve(rig)
    reference = (glm if family == "mtp" else tiny).ref
    assert [tokens for tokens, _ in steps] == [reference(prompt, 16) for prompt in PROMPTS]
    assert steps == expected
    assert max(count for _, trace in steps for count in trace) > 1
    torch.testing.assert_close(logits, expected_logits, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "overrides"),
    [
        ("qwen3_moe", checkpoints.QWEN3_MOE),
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_other_models_equal_transformers_when_sharded(tmp_path, family, overrides):
    oracle = checkpoints.save_target(tmp_path, family, **overrides)
    with sharded({"model": str(tmp_path), "kv_cache.max_tokens": 256}, 2, 4) as rig:
        result = rig.generate(PROMPTS[1], 12, logprobs=0)
        rig.assert_clean()
    assert result.tokens == oracles.greedy(oracle, PROMPTS[1], 12)
    logprobs = oracle(torch.tensor([PROMPTS[1] + result.tokens])).logits[0, -13:-1].log_softmax(1)
    ours = torch.tensor([output.logprobs[0].value for output in result.outputs])
    torch.testing.assert_close(ours, logprobs[range(12), result.tokens], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("variant", "prefill", "decode"),
    [("dense", 1, 2), ("dense", 4, 2), ("wrapped-moe-stacked", 2, 1), ("next", 2, 4)],
)
def test_a_recurrent_state_crosses_between_unequal_shardings(tmp_path, variant, prefill, decode):
    """A rank's channels of the convolution are three runs: its q, its k and its v."""
    oracle = hybrids.save(tmp_path, variant, linear_num_key_heads=4, linear_num_value_heads=8)
    with sharded(lookup_settings(tmp_path), prefill, decode) as rig:
        accepted_counts = check_against_transformers(rig, oracle, PROMPTS)
    assert max(accepted_counts) > 1


@pytest.mark.parametrize(
    ("variant", "prefill", "decode"),
    [
        ("muse-glimmer", 2, 1),
        ("muse-spark", 4, 2),
        ("gemma4-experts", 2, 4),
        ("gpt-oss-mxfp4", 1, 2),
        ("minimax-m2", 1, 2),
        ("minimax-m2", 4, 2),  # two ranks hold each KV head, which the norm must count once
    ],
)
def test_every_part_is_exact_between_unequal_shardings(tmp_path, variant, prefill, decode):
    oracle = model_variants.save(tmp_path, variant)
    with sharded(lookup_settings(tmp_path), prefill, decode) as rig:
        accepted_counts = check_against_transformers(rig, oracle, PROMPTS)
    assert max(accepted_counts) > 1


def test_ranks_must_divide_the_key_heads_of_linear_attention(hybrid):
    with pytest.raises(SetupError, match=r"2 key heads of linear attention .* one of \[1, 2\]"):
        sharded({"model": hybrid.model}, 4, 1)


def test_ranks_keep_in_step_under_options_forks_and_preemption(tiny):
    def run(rig):
        options = {"sampling": SamplingOptions(0.7, top_k=20, seed=3, coupled=True)}
        rig.submit(PROMPTS[0], 24, siblings={"second": 4}, prompt_logprobs=1, **options)
        rig.submit(
            PROMPTS[1],
            24,
            constraints=Constraints(frequency_penalty=0.5, grammar="start: /[a-f]+/"),
        )
        return [(r.tokens, r.trace) for r in rig.finish(*rig.results.values())]

    settings = tiny.settings | {"kv_cache.max_tokens": 112}
    with sharded(settings, 2, 2, grammars=True) as rig:
        assert run(rig) == run(Rig(settings, grammars=True))
        assert rig.decode.status().preemptions
        first, second = (rank.runner.slots for rank in rig.ranks["decode"])
        assert torch.equal(first.anchors[:-1], second.anchors[:-1])


@pytest.mark.parametrize(("prefill", "decode"), [*SHARDINGS, (4, 2)])
def test_a_rank_reads_exactly_the_bytes_of_its_own_heads(glm, monkeypatch, prefill, decode):
    """Trace every descriptor that NIXL is given back to the heads that lie there."""
    lists = []
    make = nixl_agent.nixl.nixlXferDList
    with sharded(glm.settings, prefill, decode) as rig:
        monkeypatch.setattr(
            nixl_agent.nixl, "nixlXferDList", lambda *args: lists.append(args[1]) or make(*args)
        )
        result = rig.generate(PROMPTS[1], 2)

    def heads_at(role, address, size):
        for rank, builder in enumerate(rig.ranks[role]):
            for group, cache in builder.runner.caches.items():
                if 0 <= (offset := address - cache.data_ptr()) < cache.nbytes:
                    head_bytes = cache[0, 0].nbytes
                    ranks = len(rig.ranks[role])
                    start, rest = divmod(offset % cache[0].nbytes, head_bytes)
                    assert rest == size % head_bytes == 0
                    assert start + size // head_bytes <= cache.shape[1] == max(1, 2 // ranks)
                    first = rank * 2 // ranks + start
                    return [(rank, group, first + i) for i in range(size // head_bytes)]
        return []

    spans = [(int(address), int(size)) for spans in lists for address, size, _ in spans]
    into, out_of = (
        [h for span in spans for h in heads_at(role, *span)] for role in ("decode", "prefill")
    )
    held = [(r, h) for r in range(decode) for h in ([0, 1] if decode == 1 else [r * 2 // decode])]
    pages = itertools.product(held, ("target", "draft", "draft_hidden_states"), range(3))
    assert sorted(into) == sorted((rank, group, head) for (rank, head), group, _ in pages)
    assert sorted(head[1:] for head in out_of) == sorted(head[1:] for head in into)
    prefill_stats = result.prefill_stats
    assert sum(size for _, size in spans) == 2 * (
        prefill_stats.target_bytes + prefill_stats.draft_bytes
    )


def test_copies_of_a_head_share_the_readers():
    def region(first, count):
        return MemoryRegion(0, 0, 0, None, first, count)

    theirs = [region(rank // 2, 1) for rank in range(4)]
    assert [next(find_source_ranks(own, theirs, rank))[0] for rank, own in enumerate(theirs)] == [
        0,
        1,
        2,
        3,
    ]
    thirds = [region(first, 2) for first in (0, 2, 4)]
    assert list(find_source_ranks(region(3, 3), thirds, 1)) == [(1, range(3, 4)), (2, range(4, 6))]


def test_a_failure_waits_for_the_other_reads():
    failed = ManualRead({}, {}, [], ended=True, failed=True)
    slow = ManualRead({}, {}, [])
    read = JointRead([lambda: failed, lambda: slow])
    assert not read.done()
    slow.finish()
    with pytest.raises(TransferError):
        read.done()


def test_a_followers_failed_read_ends_in_a_recompute(tiny):
    def refuse(*_):
        raise TransferError("no route")

    with sharded(tiny.settings, 1, 2) as rig:
        rig.ranks["decode"][1].transport.read = refuse
        result = rig.generate(PROMPTS[1], 12)
        assert (result.tokens, result.prefill_stats.route) == (tiny.ref(PROMPTS[1], 12), "local")
        rig.assert_clean(fallbacks=1)


def test_a_follower_runs_no_step_after_one_that_failed(tiny):
    """The next one has the same shape, so its collectives would fit the first rank's."""
    settings = {"prefill.replicas": 0, "scheduler.overlap": True, "scheduler.max_batch_tokens": 16}
    with sharded(tiny.settings | settings, 1, 2) as rig:
        follower = rig.ranks["decode"][1].runner
        prepared = []

        def fail_slowly(plan):
            prepared.append(plan)
            time.sleep(0.1)  # so that the next plan is queued behind this one
            raise RuntimeError("this step fails on purpose")

        follower._prepare = fail_slowly
        for seed in (0, 1):
            rig.submit(random_prompt(16, seed), 1)
        rig.executors["decode"].run_one = lambda: None
        rig.tick()
        assert len(rig.decode.engine._in_flight) == 2
        (leader,) = rig.leaders
        assert leader.connections[0].poll(10)
        with pytest.raises(RuntimeError, match="rank 1 is gone"):
            leader.poll()
        assert len(prepared) == 1


def test_no_page_is_offered_before_every_rank_has_written_it(tiny):
    """The drafter's context is stored after the last collective of a chunk's pass."""
    with sharded(tiny.settings, 2, 1) as rig:
        follower = rig.ranks["prefill"][1].runner
        stored = []
        at_offers = []
        store = follower._store_draft_kv

        def store_slowly(forward):
            time.sleep(0.3)
            store(forward)
            stored.append(forward)

        follower._store_draft_kv = store_slowly

        def watch(message):
            if isinstance(message, Offer):
                at_offers.append(len(stored))
            return [message]

        rig.tamper = watch
        rig.generate(PROMPTS[0], 4)
        assert at_offers == [1]


def test_every_rank_stages_its_pages(tiny):
    def staged(name, pools):
        return StagedTransport(pools, functools.partial(nixl_agent.NixlTransport, name))

    with sharded(tiny.settings, 2, 2, transport=staged) as rig:
        assert serve(rig)[0] == serve(Rig(tiny.settings))[0]


@pytest.mark.parametrize(
    ("overrides", "ranks", "named"),
    [
        ({}, 3, r"4 heads .* one of \[1, 2, 4\]"),
        ({"num_attention_heads": 12, "num_key_value_heads": 4}, 6, r"4 KV heads .* \[1, 2, 4\]"),
        ({"num_local_experts": 6}, 4, r"6 experts .* one of \[1, 2\]"),
    ],
)
def test_a_sharding_that_does_not_divide_is_refused(tmp_path, overrides, ranks, named):
    checkpoints.save_target(tmp_path / "whole", "qwen3_moe", **checkpoints.QWEN3_MOE)
    model = checkpoints.edited_copy(
        tmp_path / "whole",
        tmp_path / "bare",
        num_experts=None,
        **{"num_local_experts": 8} | overrides,
    )
    (tmp_path / "bare" / "model.safetensors").unlink()
    with pytest.raises(
        SetupError, match=f"prefill.tensor_parallel={ranks} does not divide .*{named}"
    ):
        sharded({"model": model}, ranks, 1)
