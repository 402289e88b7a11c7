"""Every sampling option means the same with speculation as without, at every draft position."""

import re

import pytest
import torch
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)

from splitflash.messages import Constraints, Fetch, LogprobTable, SamplingOptions
from tests.support.checkpoints import EOS
from tests.support.constraints import openai_penalties
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy, on_each_plan

PROMPT = random_prompt(21)
MAX_TOKENS = 60
PLAIN = {"prefill.replicas": 0, "speculative.model": "none"}
BUSY = {
    "scheduler.overlap": True,
    "scheduler.pad_batches": True,
    "scheduler.prefill_chunk": 9,
    "kv_cache.max_tokens": 160,
}


@torch.no_grad()
def step_by_step(model, process, stops=()):
    """Return transformers' greedy answer, with `process` applied to the logits of each token."""
    token_ids = torch.tensor([PROMPT])
    for _ in range(MAX_TOKENS):
        logits = process(token_ids, model(token_ids).logits[:, -1])
        token_ids = torch.cat([token_ids, logits.argmax(dim=1, keepdim=True)], dim=1)
        if token_ids[0, -1] in stops:
            break
    return token_ids[0, len(PROMPT) :].tolist()


def generate_while_preempted(tiny, **fields):
    """Run beside others in a pool so small that the request's slot is set up again."""
    rig = Rig(tiny.settings | BUSY, seed=0, grammars=True)
    others = [rig.submit(random_prompt(10, seed), 70) for seed in range(2)]
    result = rig.submit(PROMPT, MAX_TOKENS, **fields)
    rig.finish(result, *others)
    rig.assert_clean()
    return result


def test_penalties_bias_and_min_tokens_equal_their_oracles(tiny):
    plain = tiny.ref(PROMPT, MAX_TOKENS)
    bias = {plain[0]: -100.0, 77: 2.5}
    stop = torch.tensor([plain[0]])
    cases = [
        (Constraints(repetition_penalty=3), RepetitionPenaltyLogitsProcessor(3.0), []),
        (Constraints(frequency_penalty=1.9), openai_penalties(len(PROMPT), 1.9, 0), []),
        (Constraints(presence_penalty=2), openai_penalties(len(PROMPT), 0, 2), []),
        (
            Constraints(logit_bias=bias),
            SequenceBiasLogitsProcessor({(k,): v for k, v in bias.items()}),
            [],
        ),
        (
            Constraints(min_tokens=9),
            MinNewTokensLengthLogitsProcessor(len(PROMPT), 9, stop),
            [plain[0]],
        ),
    ]
    for constraints, process, stops in cases:
        result = generate_while_preempted(
            tiny, constraints=constraints, stop_token_ids=frozenset(stops)
        )
        assert result.tokens == step_by_step(tiny.target, process, stops) != plain, constraints
        assert max(result.trace) > 1


def test_min_tokens_ends_at_exactly_its_count(tiny):
    rig = Rig(tiny.settings)
    eager = {EOS: 100.0}
    for count in range(12):
        constraints = Constraints(logit_bias=eager, min_tokens=count)
        result = rig.generate(
            PROMPT, MAX_TOKENS, constraints=constraints, stop_token_ids=frozenset([EOS])
        )
        assert (len(result.tokens), result.finish_reason) == (count + 1, "stop")


@pytest.mark.parametrize(
    "sampling", [SamplingOptions(), SamplingOptions(1.0, seed=3, coupled=True)]
)
def test_a_grammar_gives_the_answer_that_it_gives_without_drafts(tiny, sampling):
    pattern = r"id: [0-9]{3}, name: [a-z]{5,20}, (yes|no)"
    constraints = Constraints(grammar=f"start: /{pattern}/", min_tokens=MAX_TOKENS)
    fields = {"constraints": constraints, "sampling": sampling, "stop_token_ids": frozenset([EOS])}
    plain = Rig(tiny.settings | PLAIN, grammars=True)
    result = generate_while_preempted(tiny, **fields)
    assert result.tokens == plain.generate(PROMPT, MAX_TOKENS, **fields).tokens
    assert re.fullmatch(pattern, plain.models.tokenizer.decode(result.tokens))
    assert result.finish_reason == "stop"
    assert result.trace[0] == 4, "what a grammar forces is drafted right"


def test_a_grammar_that_fails_ends_its_request_alone(tiny):
    rig = Rig(tiny.settings, grammars=True)
    broken = rig.submit(PROMPT, 9, constraints=Constraints(grammar="start: oops"))
    sound = rig.submit(PROMPT, 9)
    rig.finish(broken, sound)
    assert (broken.finish_reason, broken.tokens) == ("error", [])
    assert "oops" in broken.outputs[0].error
    assert sound.tokens == tiny.ref(PROMPT, 9)
    rig.assert_clean()


@pytest.mark.parametrize("temperature", [1.0, 2.0])
def test_min_p_keeps_what_transformers_keeps(tiny, temperature):
    rig = Rig(tiny.settings, checked=False)
    sampling = [SamplingOptions(temperature, min_p=0.3, seed=seed) for seed in range(40)]
    ranks = set()
    for result in rig.finish(*(rig.submit(PROMPT, 12, sampling=each) for each in sampling)):
        with torch.no_grad():
            logits = tiny.target(torch.tensor([PROMPT + result.tokens])).logits[
                0, len(PROMPT) - 1 : -1
            ]
        kept = MinPLogitsWarper(0.3)(None, logits / temperature)
        chosen = kept.gather(1, torch.tensor(result.tokens)[:, None])
        assert chosen.isfinite().all()
        ranks.update((kept > chosen).sum(dim=1).tolist())
    assert len(ranks) > 3


def test_logprobs_of_the_prompt_and_the_answer_equal_transformers(tiny):
    sampling = SamplingOptions(0.7, top_k=5, seed=1)
    constraints = Constraints(repetition_penalty=1.2)
    rig = Rig(tiny.settings | BUSY, seed=0)
    rig.generate(PROMPT, 2)  # a cached prefix must not cost the prompt its logprobs
    result = rig.generate(
        PROMPT,
        MAX_TOKENS,
        sampling=sampling,
        constraints=constraints,
        logprobs=3,
        prompt_logprobs=3,
    )
    ours = result.outputs[0].prompt_logprobs[:]
    ours += [lp for out in result.outputs for lp in out.logprobs]
    sequence = torch.tensor(PROMPT + result.tokens)
    with torch.no_grad():
        expected = tiny.target(sequence[None]).logits[0, :-1].log_softmax(dim=1)
    chosen = expected.gather(1, sequence[1:, None])[:, 0]
    top = expected.topk(3)
    assert [lp.value for lp in ours] == pytest.approx(chosen.tolist(), abs=1e-3)
    assert [lp.top_ids for lp in ours] == top.indices.tolist()
    torch.testing.assert_close(
        torch.tensor([lp.top_values for lp in ours]), top.values, atol=1e-3, rtol=0
    )


def test_workers_pack_a_prompts_logprobs_chunk_by_chunk_and_never_unpack_them(tiny, monkeypatch):
    num_packed = []
    extend = LogprobTable.extend

    def counted_extend(table, logprobs):
        num_packed.append(len(logprobs))
        extend(table, logprobs)

    monkeypatch.setattr(LogprobTable, "extend", counted_extend)
    monkeypatch.delattr(LogprobTable, "__getitem__")
    Rig(tiny.settings | {"scheduler.prefill_chunk": 9}).generate(PROMPT, 3, prompt_logprobs=3)
    assert num_packed == [9, 9, 2]


def test_a_prompt_that_starts_over_has_each_logprob_once(tiny):
    rig = Rig(tiny.settings | PLAIN | {"scheduler.prefill_chunk": 9})
    expected = rig.generate(PROMPT, 3, prompt_logprobs=3).outputs[0].prompt_logprobs
    scheduler = rig.decode.scheduler
    commit = scheduler.commit

    def commit_and_preempt(*arguments):
        scheduler.commit = commit
        outputs = commit(*arguments)
        scheduler.requeue(scheduler.running[0])
        return outputs

    scheduler.commit = commit_and_preempt
    assert rig.generate(PROMPT, 3, prompt_logprobs=3).outputs[0].prompt_logprobs == expected


WINDOW = {"speculative.window": 10}
FORKS = {
    "paired": {},
    "aggregated-overlap": {"prefill.replicas": 0, "scheduler.overlap": True},
    "few-slots": {"scheduler.max_running": 2},
    "few-pages": BUSY,
    "unpaired-window": WINDOW | {"transfer.draft_kv": "window", "speculative.page_size": 32},
    "dense-ring": WINDOW | BUSY | {"speculative.kv_layout": "dense", "prefill.replicas": 0},
    "dense-generation-only": {"speculative.kv_layout": "dense"},
}


@pytest.mark.parametrize("length", [32, 45])
@pytest.mark.parametrize("name", FORKS)
def test_choices_share_one_prefill_and_equal_solo_runs(tiny, name, length):
    settings = tiny.settings | FORKS[name] | {"kv_cache.prefix_reuse": False}
    rig = Rig(settings, seed=length)
    solo = Rig(settings)
    prompt = random_prompt(length)
    spies = (DraftSpy(rig), DraftSpy(solo))
    computed = []
    for worker in rig.workers.values():
        on_each_plan(worker, lambda plan: computed.extend(plan.chunks))
    # The first choice stops at its first token, and its siblings must outlive it.
    stops = frozenset(solo.generate(prompt, 1, sampling=SamplingOptions(1.5, seed=0)).tokens)
    fields = {"stop_token_ids": stops, "constraints": Constraints(frequency_penalty=0.2)}
    siblings = {f"sibling-{seed}": seed for seed in (1, 2, 3)}
    rig.submit(prompt, 30, sampling=SamplingOptions(1.5, seed=0), siblings=siblings, **fields)
    results = rig.finish(*rig.results.values())
    rig.assert_clean()

    assert len({tuple(result.tokens) for result in results}) > 2
    for seed, result in enumerate(results):
        alone = solo.generate(prompt, 30, sampling=SamplingOptions(1.5, seed=seed), **fields)
        assert (result.tokens, result.trace) == (alone.tokens, alone.trace)
        assert all(map(torch.equal, spies[0].of(result), spies[1].of(alone)))
    assert sum(isinstance(message, Fetch) for message in rig.sent) == bool(rig.prefill)
    if "few" not in name and name != "dense-ring":
        assert sum(len(chunk.token_ids) for chunk in computed) == length
