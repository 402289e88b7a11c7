"""Constraints and logprobs live in request slots, and keep a batch on graphs and overlap."""

import itertools
import re
from unittest.mock import patch

import pytest
import torch

from splitflash.bench.gpu.check_setup import ALL_FAST_PATHS
from splitflash.engine.sampling.sampler import SamplerNeeds
from splitflash.kernels.cpu.fields import native
from splitflash.kernels.cpu.replay import Recorder
from splitflash.messages import Constraints, SamplingOptions
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import oracles
from tests.support.checkpoints import EOS
from tests.support.constraints import constrain
from tests.support.fake_accelerator import forbid_host_waits
from tests.support.families import FAMILIES
from tests.support.rig import Rig, random_prompt

MAX_TOKENS = 20
OVERLAP = {"scheduler.overlap": True, "scheduler.max_running": 4}
EVERYTHING = Constraints(
    presence_penalty=0.4,
    frequency_penalty=0.3,
    repetition_penalty=1.2,
    logit_bias={EOS: 30.0, 77: 1.5, 78: -100.0},
    min_tokens=14,
)
# These tokens take turns, so each one depends on the drafts just before it.
ROTATING = Constraints(frequency_penalty=20, logit_bias={40: 300.0, 41: 300.0, 42: 300.0})
# The last three take over slots, and ask for less. So whatever was left behind there shows.
FIELDS = [
    {"constraints": EVERYTHING, "logprobs": 3},
    {"constraints": ROTATING},
    {"constraints": Constraints(repetition_penalty=1.5), "logprobs": 0},
    {"constraints": EVERYTHING},
    {"logprobs": 20},
    {"constraints": Constraints(frequency_penalty=-0.2)},
    {},
]
PATTERN = r"id: [0-9]{3}, name: [a-z]{5,20}, (yes|no)"
GRAMMAR = Constraints(grammar=f"start: /{PATTERN}/", presence_penalty=0.5)


def submit(rig, index, max_tokens=MAX_TOKENS, **fields):
    prompt = random_prompt(12 + index)
    return rig.submit(prompt, max_tokens, stop_token_ids=frozenset([EOS]), **fields)


def serve(rig, **shared_fields):
    results = [submit(rig, index, **own, **shared_fields) for index, own in enumerate(FIELDS)]
    rig.finish(*results)
    rig.assert_clean()
    return results


def logprobs_of(result):
    return [entry for output in result.outputs for entry in output.logprobs]


def assert_equals_the_oracle(model, result):
    """Check each token of a greedy answer, and its logprobs, given the tokens before it."""
    job = result.job
    answer = job.output_token_ids + result.tokens
    all_logits = oracles.logits(model, job.prompt_token_ids + answer[:-1])[-len(result.tokens) :]
    expected = [
        constrain(logits, job, answer[:length]).argmax().item()
        for length, logits in enumerate(all_logits, start=len(job.output_token_ids))
    ]
    assert result.tokens == expected
    if job.logprobs is None:
        assert logprobs_of(result) == []
        return
    rows = zip(logprobs_of(result), result.tokens, all_logits.log_softmax(dim=1), strict=True)
    for entry, token_id, row in rows:
        top_values, top_ids = row.topk(job.logprobs)
        assert entry.value == pytest.approx(row[token_id].item(), abs=2e-4)
        assert entry.rank == (row > row[token_id]).sum() + 1
        assert entry.top_ids == top_ids.tolist()
        assert entry.top_values == pytest.approx(top_values.tolist(), abs=2e-4)


class WaitCounter:
    """Counts the waits for the device while a worker launches steps, and forbids all others."""

    def __init__(self, worker):
        self.num_waits = 0
        self.max_steps_in_flight = 0
        self._engine = worker.engine
        self._is_launching = False
        runner = worker.engine.runner
        self._run = forbid_host_waits()(runner.run)
        self._download = runner.device.download
        runner.run = self._watched_run
        runner.device.download = self._watched_download

    def _watched_run(self, *args):
        self.max_steps_in_flight = max(self.max_steps_in_flight, len(self._engine._in_flight))
        self._is_launching = True
        get_output = self._run(*args)
        self._is_launching = False
        return get_output

    def _watched_download(self, tensors):
        wait = self._download(tensors)

        def counted_wait():
            self.num_waits += self._is_launching
            return wait()

        return counted_wait


@pytest.mark.parametrize("drafter", [{}, {"speculative.model": "none"}], ids=["dflash", "none"])
def test_a_constrained_batch_replays_graphs_overlaps_and_never_waits(tiny, drafter):
    rig = Rig(tiny.settings | OVERLAP | drafter, fast=ALL_FAST_PATHS)
    prefill = WaitCounter(rig.prefill)
    decode = WaitCounter(rig.decode)
    results = serve(rig)
    for result in results:
        assert result.prefill_stats.route == "disaggregated"
        assert_equals_the_oracle(tiny.target, result)
    assert (len(results[0].tokens), results[0].finish_reason) == (15, "stop")
    assert rig.decode.status().eager_steps == 0
    assert (prefill.num_waits, decode.num_waits) == (0, 0)
    assert decode.max_steps_in_flight == 2


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_drafter_family_keeps_a_constrained_batch_on_graphs(tiny, settings_for, family):
    rig = Rig(settings_for(family) | OVERLAP, fast=ALL_FAST_PATHS)
    decode = WaitCounter(rig.decode)
    for result in serve(rig):
        assert_equals_the_oracle(tiny.target, result)
    assert (decode.num_waits, rig.decode.status().eager_steps) == (0, 0)


def test_graphs_change_no_draft_and_no_bit_of_a_sampled_answer(tiny):
    def answers_of(rig):
        results = serve(rig, sampling=SamplingOptions(temperature=0.5, top_k=20, seed=1))
        return [(result.tokens, result.trace, logprobs_of(result)) for result in results]

    expected = answers_of(Rig(tiny.settings))
    assert answers_of(Rig(tiny.settings | OVERLAP, fast=ALL_FAST_PATHS)) == expected
    assert {1, 2, 3} <= {count for _, trace, _ in expected for count in trace}


@pytest.mark.parametrize("back_end", ["reference", "cpu"])
def test_preempted_requests_keep_their_counts(tiny, back_end):
    tight = {"kv_cache.max_tokens": 96, "prefill.replicas": 0, "kernels.backend": back_end}
    rig = Rig(tiny.settings | OVERLAP | tight)
    for result in serve(rig):
        assert_equals_the_oracle(tiny.target, result)
    assert rig.decode.status().preemptions > 0


@pytest.mark.parametrize("local", [True, False])
def test_each_choice_counts_only_its_own_tokens(tiny, local):
    def sampling(seed):
        return SamplingOptions(temperature=1.5, seed=seed, coupled=True)

    rig = Rig(tiny.settings | OVERLAP)
    fields = {"constraints": Constraints(presence_penalty=-2, frequency_penalty=-2)}
    submit(rig, 0, local=local, sampling=sampling(0), siblings={"b": 1, "c": 2}, **fields)
    choices = rig.finish(*rig.results.values())
    assert len({choice.tokens[0] for choice in choices}) > 1
    for choice in choices:
        (alone,) = rig.finish(submit(rig, 0, sampling=choice.job.sampling, **fields))
        assert choice.tokens == alone.tokens


def test_an_answer_that_fails_over_brings_its_counts_and_its_length(tiny):
    rig = Rig(tiny.settings)
    (whole,) = rig.finish(submit(rig, 0, **FIELDS[0]))
    (rest,) = rig.finish(submit(rig, 0, local=True, output_token_ids=whole.tokens[:9], **FIELDS[0]))
    assert rest.tokens == whole.tokens[9:]
    assert_equals_the_oracle(tiny.target, rest)


def test_counts_survive_aborts_and_failed_hand_offs(tiny):
    rig = Rig(tiny.settings | OVERLAP, seed=0)
    aborted = [submit(rig, index, 60, constraints=ROTATING, logprobs=5) for index in range(4)]
    rig.until(lambda: all(result.trace for result in aborted))
    assert rig.decode.engine.is_busy
    for result in aborted:
        rig.abort(result)
    results = [submit(rig, index, **fields) for index, fields in enumerate(FIELDS)]
    rig.until(lambda: rig.pending_reads, reads=False)
    rig.pending_reads[0].failed = True
    for result in rig.finish(*results):
        assert_equals_the_oracle(tiny.target, result)
    rig.assert_clean(fallbacks=1)


def test_lookups_count_as_part_of_the_answer(tiny):
    rig = Rig(
        tiny.settings | {"speculative.model": "ngram", "speculative.num_speculative_tokens": 4}
    )
    answers = {len(result.job.prompt_token_ids): result.tokens for result in serve(rig)}
    num_right = itertools.cycle(range(5))

    def look_up(request):
        right = answers[len(request.job.prompt_token_ids)][request.num_output_tokens :]
        return (*right[: next(num_right)], 9)[:4]

    rig.decode.engine.lookup_policy.choose = lambda requests, _: {r: look_up(r) for r in requests}
    results = serve(rig)
    for result in results:
        assert_equals_the_oracle(tiny.target, result)
    assert {1, 2, 3, 4, 5} == set(results[0].trace + results[2].trace + results[4].trace)


def test_every_rank_keeps_the_same_counts_and_masks(tiny):
    settings = tiny.settings | OVERLAP | {"prefill.replicas": 0}
    single = Rig(settings, grammars=True)
    (expected,) = single.finish(submit(single, 9, 60, constraints=GRAMMAR))
    sharded = settings | {"decode.tensor_parallel": 2}
    with Rig(sharded, transport=NixlTransport, grammars=True) as rig:
        structured = submit(rig, 9, 60, constraints=GRAMMAR)
        for result in serve(rig):
            assert_equals_the_oracle(tiny.target, result)
        assert structured.tokens == expected.tokens
        first, second = (rank.runner.slots.anchors[:-1] for rank in rig.ranks["decode"])
        assert torch.equal(first, second)


@pytest.mark.parametrize("drafter", [{}, {"speculative.model": "none"}], ids=["dflash", "none"])
def test_a_grammar_stays_on_graphs_and_waits_only_for_its_drafts(tiny, drafter):
    settings = tiny.settings | OVERLAP | drafter
    plain = Rig(settings, grammars=True)
    (expected,) = plain.finish(submit(plain, 9, 60, constraints=GRAMMAR))

    rig = Rig(settings, grammars=True, fast=ALL_FAST_PATHS)
    decode = WaitCounter(rig.decode)
    structured = submit(rig, 9, 60, constraints=GRAMMAR)
    for result in serve(rig):
        assert_equals_the_oracle(tiny.target, result)
    assert structured.tokens == expected.tokens
    assert re.fullmatch(PATTERN, rig.models.tokenizer.decode(structured.tokens))
    assert rig.decode.status().eager_steps == 0
    if drafter:
        assert decode.num_waits == 0
    else:
        assert decode.num_waits == len(structured.trace)
        assert max(structured.trace) > 1


def test_a_grammar_decodes_beside_a_prompt_on_the_fast_paths(tiny):
    """That step is eager. Its drafts must be on their way to the host before the target's pass."""
    rig = Rig(tiny.settings | OVERLAP | {"prefill.replicas": 0}, grammars=True, fast=ALL_FAST_PATHS)
    (expected,) = rig.finish(submit(rig, 9, 60, constraints=GRAMMAR))
    structured = submit(rig, 9, 60, constraints=GRAMMAR)
    rig.until(lambda: structured.trace)
    other = submit(rig, 0, **FIELDS[0])
    rig.finish(structured, other)
    assert rig.decode.status().eager_steps > 0
    assert structured.tokens == expected.tokens
    assert_equals_the_oracle(tiny.target, other)


def test_a_grammar_whose_later_masks_never_come_gains_a_token_a_step_on_graphs(tiny, monkeypatch):
    rig = Rig(tiny.settings | OVERLAP, grammars=True, fast=ALL_FAST_PATHS)
    (expected,) = rig.finish(submit(rig, 9, 60, constraints=GRAMMAR))
    decode = WaitCounter(rig.decode)
    thread_class = "splitflash.engine.sampling.grammar_threads._GrammarThread"
    monkeypatch.setattr(f"{thread_class}.is_quick", False)
    (slow,) = rig.finish(submit(rig, 9, 60, constraints=GRAMMAR))
    assert slow.tokens == expected.tokens
    assert set(slow.trace) == {1}
    assert (decode.num_waits, rig.decode.status().eager_steps) == (0, 0)


def test_a_plain_batch_calls_neither_op(tiny):
    rig = Rig(tiny.settings | OVERLAP, fast=ALL_FAST_PATHS)
    rig.finish(submit(rig, 0, **FIELDS[0]))
    rig.assert_clean()
    for worker in rig.workers.values():
        kernels = worker.engine.runner.kernels
        kernels.apply_constraints = kernels.gather_logprobs = lambda *_: pytest.fail("it ran")
    (result,) = rig.finish(submit(rig, 1))
    assert_equals_the_oracle(tiny.target, result)


def serve_one_with_logprobs_among_others(tiny, rig):
    results = [submit(rig, index, logprobs=2 if index == 1 else None) for index in range(4)]
    rig.until(lambda: rig.decode.status().running == 4)
    for result in rig.finish(*results):
        assert_equals_the_oracle(tiny.target, result)


def test_an_eager_step_computes_logprobs_only_for_the_request_that_wants_them(tiny):
    rig = Rig(tiny.settings | {"prefill.replicas": 0})
    kernels = rig.decode.engine.runner.kernels
    with patch.object(kernels, "gather_logprobs", wraps=kernels.gather_logprobs) as gather:
        serve_one_with_logprobs_among_others(tiny, rig)
    assert {len(call.args[0]) for call in gather.call_args_list} == {1}


def test_the_host_reads_only_the_wanted_logprobs_of_a_graph(tiny):
    rig = Rig(tiny.settings | OVERLAP | {"prefill.replicas": 0}, fast=ALL_FAST_PATHS)
    device = rig.decode.engine.runner.device
    with patch.object(device, "download", wraps=device.download) as download:
        serve_one_with_logprobs_among_others(tiny, rig)
    tensors = [tensor for call in download.call_args_list for tensor in call.args[0]]
    assert {(len(tensor), tensor.shape[2]) for tensor in tensors if tensor.dim() == 3} == {(1, 2)}


def test_logprobs_follow_their_request_when_a_batch_is_split():
    needs = SamplerNeeds(logprob_rows=(1, 3), max_top_logprobs=2)
    assert needs.select([0, 2]).logprob_rows == ()
    assert needs.select([1, 2, 3]) == SamplerNeeds(logprob_rows=(0, 2), max_top_logprobs=2)


def test_a_constrained_batch_replays_the_recorded_passes_of_a_cpu(tiny, monkeypatch):
    same_steps = {"prefill.replicas": 0, "kv_cache.prefix_reuse": False}
    rig = Rig(tiny.settings | OVERLAP | same_steps | {"kernels.backend": "cpu"})
    serve(rig)
    monkeypatch.setattr(Recorder, "_record", lambda *_: pytest.fail("it was not replayed"))
    replays = []
    replay = native.replay
    monkeypatch.setattr(native, "replay", lambda *args: replays.append(replay(*args)))
    results = serve(rig)
    assert len(replays) >= 2 * max(len(result.trace) for result in results)  # drafter and target
    for result in results:
        assert_equals_the_oracle(tiny.target, result)
