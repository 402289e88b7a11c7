"""These properties hold for every drafter family, or for every one that has the feature."""

import pytest
import torch

from splitflash.drafters.head import ShortlistHead
from splitflash.engine.plan import DraftLength
from splitflash.errors import SetupError
from splitflash.kernels.interface import UNLISTED_LOGIT
from splitflash.kernels.select import select_kernels
from splitflash.messages import Constraints, SamplingOptions
from splitflash.models.layers.embedding import VocabTable
from tests.support.checkpoints import edited_copy
from tests.support.families import FAMILIES
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy


def spied_rig(settings):
    """Return a rig, and a function that generates on it and also gives the draft logits."""
    rig = Rig(settings)
    spy = DraftSpy(rig)

    def generate(prompt, max_tokens, **fields):
        result = rig.generate(prompt, max_tokens, **fields)
        return result, torch.cat(spy.of(result))

    return rig, generate


def fix_draft_length(rig, draft_length):
    rig.decode.engine.draft_length_policy.choose = lambda num_decodes: draft_length


@pytest.mark.parametrize("family", FAMILIES)
def test_the_hand_off_changes_no_draft(tiny, settings_for, family):
    settings = settings_for(family)
    _, generate_aggregated = spied_rig(settings | {"prefill.replicas": 0})
    rig, generate_with_hand_off = spied_rig(settings | {"scheduler.prefill_chunk": 7})
    _, generate_without_draft_kv = spied_rig(settings | {"transfer.draft_kv": "off"})
    counts = set()
    for prompt_len in (1, 12, 16, 17, 33, 48):
        prompt = random_prompt(prompt_len)
        aggregated, aggregated_logits = generate_aggregated(prompt, 32)
        handed_off, handed_off_logits = generate_with_hand_off(prompt, 32)
        lacking, lacking_logits = generate_without_draft_kv(prompt, 32)

        assert aggregated.tokens == handed_off.tokens == lacking.tokens == tiny.ref(prompt, 32)
        assert handed_off.prefill_stats.route == "disaggregated"
        assert handed_off.trace == aggregated.trace
        assert torch.equal(handed_off_logits, aggregated_logits)
        assert not torch.equal(lacking_logits[0], aggregated_logits[0]), "lost KV would not show"
        counts.update(aggregated.trace)
    assert counts == {1, 2, 3, 4}
    rig.assert_clean()


@pytest.mark.parametrize("family", ["eagle3", "draft_model"])
def test_a_page_made_without_the_prompts_draft_kv_is_not_reused(settings_for, family):
    """The answer starts at a page's start, so only its first token's draft KV lacks anything."""
    settings = settings_for(family) | {"transfer.draft_kv": "off"}
    rig, generate_warm = spied_rig(settings)
    _, generate_cold = spied_rig(settings)
    prompt = random_prompt(32)
    prompt_and_answer = prompt + rig.generate(prompt, 20).tokens
    rig.generate([*prompt, 5], 2, local=True)  # the prompt's own pages gain their draft KV

    warm, warm_logits = generate_warm(prompt_and_answer, 8, local=True)
    _, cold_logits = generate_cold(prompt_and_answer, 8, local=True)
    assert warm.prefill_stats.cached_tokens == len(prompt)
    assert torch.equal(warm_logits, cold_logits)


@pytest.mark.parametrize("family", FAMILIES)
def test_several_choices_with_a_penalty_are_as_without_speculation(tiny, settings_for, family):
    prompt = random_prompt(21)

    def generate_two_choices(settings):
        rig = Rig(settings)
        rig.submit(prompt, 24, constraints=Constraints(repetition_penalty=1.3), siblings={"b": 1})
        return rig.finish(*rig.results.values())

    first, second = generate_two_choices(settings_for(family))
    plain, _ = generate_two_choices(tiny.settings | {"speculative.model": "none"})
    assert first.tokens == second.tokens == plain.tokens
    assert first.trace == second.trace
    assert plain.tokens != tiny.ref(prompt, 24), "the penalty has no effect"


@pytest.mark.parametrize("family", ["dspark", "eagle3", "draft_model"])
def test_low_confidence_ends_a_draft_early_and_changes_no_answer(tiny, settings_for, family):
    rig = Rig(settings_for(family) | {"speculative.adaptive": True})
    policy = rig.decode.engine.draft_length_policy
    assert any(policy.choose(1).verify_threshold for _ in range(2))

    draft_lengths = set()
    for tenths in range(1, 8):
        fix_draft_length(rig, DraftLength(3, verify_threshold=tenths / 10))
        prompt = random_prompt(7 + tenths)
        result = rig.generate(prompt, 32)
        assert result.tokens == tiny.ref(prompt, 32)
        for output in result.outputs:
            assert len(output.token_ids) <= output.num_draft_tokens + 1
        draft_lengths.update(output.num_draft_tokens for output in result.outputs[1:])
    assert len(draft_lengths) > 2


@pytest.mark.parametrize("family", ["dspark", "eagle3", "draft_model"])
def test_each_request_has_the_draft_length_that_it_has_alone(settings_for, family):
    def steps_of(batch_size):
        rig = Rig(settings_for(family) | {"scheduler.pad_batches": True})
        fix_draft_length(rig, DraftLength(3, verify_threshold=0.3))
        results = []
        for seed in range(6):
            sampling = SamplingOptions(temperature=seed % 2 * 0.3, seed=seed)
            results.append(rig.submit(random_prompt(9, seed), 24, sampling=sampling, logprobs=0))
            if len(results) % batch_size == 0:
                rig.finish(*results)
        return [
            [(step.num_draft_tokens, step.token_ids, step.logprobs) for step in result.outputs]
            for result in results
        ]

    alone = steps_of(batch_size=1)
    assert steps_of(batch_size=6) == alone
    assert len({num_drafts for steps in alone for num_drafts, *_ in steps[1:]}) > 1


@pytest.mark.parametrize("family", ["eagle3", "draft_model"])
def test_a_drafter_that_goes_token_by_token_takes_any_k(tiny, settings_for, family):
    rig = Rig(settings_for(family) | {"speculative.num_speculative_tokens": 20})
    result = rig.generate(random_prompt(15), 60)
    assert result.tokens == tiny.ref(random_prompt(15), 60)
    assert result.outputs[1].num_draft_tokens == 20


@pytest.mark.parametrize(
    ("family", "method"),
    [("dflash2", "dflash"), ("eagle3", "Eagle3"), ("draft_model", "DraftTarget")],
)
def test_a_method_must_agree_with_the_checkpoint(settings_for, family, method):
    assert Rig(settings_for(family) | {"speculative.method": method}).decode.engine.runner.proposer
    with pytest.raises(SetupError, match=f"method is dspark, but .* family {family}"):
        Rig(settings_for(family) | {"speculative.method": "dspark"})
    with pytest.raises(SetupError, match="'medusa' is not supported"):
        Rig(settings_for(family) | {"speculative.method": "medusa"})


@pytest.mark.parametrize("family", ["dflash", "dflash2", "dspark", "eagle3"])
def test_shortcuts_apply_only_when_adaptive_and_barely_change_the_drafts(
    tiny, settings_for, tmp_path, family
):
    """The shortcuts are rounded weights, and an LM head that scores only a shortlist."""
    num_common = 200
    settings = settings_for(family)
    lowest_ids = {"shortlist_size": num_common, "shortlist_token_ids": list(range(num_common))}
    drafter = edited_copy(settings["speculative.model"], tmp_path, **lowest_ids)
    settings = settings | {"speculative.model": drafter, "scheduler.pad_batches": True}
    settings["speculative.lookup"] = False

    def first_draft_logits(adaptive):
        rig = Rig(settings | {"speculative.adaptive": adaptive})
        assert isinstance(rig.decode.engine.runner.proposer.head, ShortlistHead) == adaptive
        fix_draft_length(rig, DraftLength(3))
        spy = DraftSpy(rig)
        results = rig.finish(*[rig.submit(random_prompt(length), 30) for length in (9, 20, 31)])
        for result in results:
            assert result.tokens == tiny.ref(result.job.prompt_token_ids, 30)
        assert any(max(result.trace) > 1 for result in results), "no draft was accepted"
        return torch.stack([spy.of(result)[0][0] for result in results])

    exact = first_draft_logits(adaptive=False)
    approximate = first_draft_logits(adaptive=True)
    in_both = (exact > UNLISTED_LOGIT / 2) & (approximate > UNLISTED_LOGIT / 2)
    assert in_both[:, :num_common].any()
    if family != "dflash2":  # its few candidates may all be common tokens
        assert in_both[:, num_common:].any()
    # DFlash 2 lists only its best candidates, whose logits are less spread than all tokens' are.
    # Its error depends much on how the tiny drafter's weights happen to round: 0.16 to 0.29.
    tolerance = 0.4 if family == "dflash2" else 0.1
    assert 0 < (exact - approximate)[in_both].abs().max() < tolerance * exact[in_both].std()


def test_a_shortlist_has_the_common_tokens_and_each_requests_latest():
    vocab_size = 900
    kernels = select_kernels("auto", "cpu", torch.float32, 1)
    # Rounding to eight bits keeps these values exactly, as each token's largest is 127 / 64.
    weight = torch.randint(-127, 128, (vocab_size, 32)) / 64
    weight[:, 0] = 127 / 64
    table = VocabTable(kernels, kernels.pack(weight), vocab_size)
    head = ShortlistHead(table, num_common_tokens=100, num_request_slots=3)
    head.note_tokens(0, [7, 800], new_request=True)
    head.note_tokens(2, range(100, 356), new_request=True)  # these fill the request's list
    head.note_tokens(2, [100, 500])  # 500 replaces 101, which is then the least recently seen
    head.note_tokens(0, [700], new_request=True)
    rare_ids_by_slot = {2: [100, *range(102, 356), 500], 0: [700]}

    hidden_states = torch.randn(2, 3, 32)
    logits = head.logits(hidden_states.flatten(0, 1), torch.tensor(list(rare_ids_by_slot)))
    logits = head.to_target_vocab(logits.unflatten(0, (2, 3)))
    for sequence, rare_ids in enumerate(rare_ids_by_slot.values()):
        listed_ids = [*range(100), *rare_ids]
        expected = torch.full((3, vocab_size), UNLISTED_LOGIT)
        expected[:, listed_ids] = hidden_states[sequence] @ weight[listed_ids].T
        torch.testing.assert_close(logits[sequence], expected, atol=1e-4, rtol=1e-4)
