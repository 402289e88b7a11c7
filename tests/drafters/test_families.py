"""What holds for every family."""

import pytest
import torch

from splitflash.drafters.head import ShortlistHead
from splitflash.engine.plan import DraftLength
from splitflash.errors import SetupError
from splitflash.kernels.base import UNLISTED
from splitflash.kernels.select import select_kernels
from splitflash.messages import Constraints
from splitflash.models.layers.embedding import VocabTable
from tests.support.checkpoints import edited_copy
from tests.support.families import FAMILIES
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

AGGREGATED = {"prefill.replicas": 0}


@pytest.mark.parametrize("family", FAMILIES)
def test_a1_the_hand_off_changes_no_draft(tiny, settings_for, family):
    cases = (AGGREGATED, {"scheduler.prefill_chunk": 7}, {"transfer.draft_kv": "off"})
    rigs = [Rig(settings_for(family) | case) for case in cases]
    spies, counts = [DraftSpy(rig) for rig in rigs], set()
    for prompt in map(random_prompt, (1, 12, 16, 17, 33, 48)):
        local, sent, blind = results = [rig.generate(prompt, 32) for rig in rigs]
        assert local.tokens == sent.tokens == blind.tokens == tiny.ref(prompt, 32)
        assert (local.trace, sent.prefill_stats.route) == (sent.trace, "disaggregated")
        logits = [torch.cat(spy.of(r)) for spy, r in zip(spies, results, strict=True)]
        assert torch.equal(logits[0], logits[1])
        assert not torch.equal(logits[0][0], logits[2][0]), "the test is blind"
        counts.update(local.trace)
    assert counts == {1, 2, 3, 4}
    rigs[1].assert_clean()


@pytest.mark.parametrize("family", ["eagle3", "draft_model"])
def test_a_page_made_without_the_prompts_draft_kv_is_not_reused(settings_for, family):
    """The answer starts on a page's edge, so that only its first row misses anything."""
    rigs = [Rig(settings_for(family) | {"transfer.draft_kv": "off"}) for _ in range(2)]
    spies, prompt = [DraftSpy(rig) for rig in rigs], random_prompt(32)
    longer = prompt + rigs[0].generate(prompt, 20).tokens
    rigs[0].generate([*prompt, 5], 2, local=True)  # the prompt's own pages gain their draft KV
    warm, cold = (rig.generate(longer, 8, local=True) for rig in rigs)
    assert warm.prefill_stats.cached_tokens == 32
    assert torch.equal(torch.cat(spies[0].of(warm)), torch.cat(spies[1].of(cold)))


@pytest.mark.parametrize("family", FAMILIES)
def test_siblings_and_steering_leave_answers_exact(tiny, settings_for, family):
    fields = {"constraints": Constraints(repetition_penalty=1.3), "siblings": {"b": 1}}
    rigs = Rig(settings_for(family)), Rig(tiny.settings | {"speculative.model": "none"})
    for rig in rigs:
        rig.submit(random_prompt(21), 24, **fields)
    (first, second), (plain, _) = (rig.finish(*rig.results.values()) for rig in rigs)
    assert first.tokens == second.tokens == plain.tokens != tiny.ref(random_prompt(21), 24)
    assert first.trace == second.trace


@pytest.mark.parametrize("family", ["dspark", "eagle3", "draft_model"])
def test_confidence_ends_blocks_early_and_changes_no_answer(tiny, settings_for, family):
    rig, widths = Rig(settings_for(family) | {"speculative.adaptive": True}), set()
    assert any(rig.decode.engine.draft_length_policy.choose(1).verify_threshold for _ in range(2))
    for tenths in range(1, 8):
        rig.decode.engine.draft_length_policy.choose = lambda blocks, bar=tenths / 10: DraftLength(
            3, bar
        )
        prompt = random_prompt(7 + tenths)
        result = rig.generate(prompt, 32)
        assert result.tokens == tiny.ref(prompt, 32)
        assert all(
            len(output.token_ids) <= output.num_draft_tokens + 1 for output in result.outputs
        )
        widths.update(output.num_draft_tokens for output in result.outputs[1:])
    assert len(widths) > 2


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
    with pytest.raises(SetupError, match="'ngram' is not supported"):
        Rig(settings_for(family) | {"speculative.method": "ngram"})


@pytest.mark.parametrize("family", ["dflash", "dflash2", "dspark", "eagle3"])
def test_shortcuts_apply_only_when_adaptive_and_barely_change_the_drafts(
    tiny, settings_for, tmp_path, family
):
    settings, logits, steps = settings_for(family), [], []
    drafter = edited_copy(settings["speculative.model"], tmp_path, shortlist_size=200)
    settings = settings | {"speculative.model": drafter, "scheduler.pad_batches": True}
    for adaptive in (False, True):
        rig = Rig(settings | {"speculative.adaptive": adaptive})
        rig.decode.engine.draft_length_policy.choose, spy = (
            lambda blocks: DraftLength(3),
            DraftSpy(rig),
        )
        assert isinstance(rig.decode.engine.runner.proposer.head, ShortlistHead) == adaptive
        results = rig.finish(*(rig.submit(random_prompt(n), 30) for n in (9, 20, 31)))
        assert all(result.tokens == tiny.ref(result.job.prompt_token_ids, 30) for result in results)
        logits.append(torch.stack([spy.of(result)[0][0] for result in results]))
        steps.append(sum(len(result.trace) for result in results))
    exact, quick = logits
    both = (exact > UNLISTED / 2) & (quick > UNLISTED / 2)
    assert both[:, :200].any()
    assert both[:, 200:].any() or family == "dflash2"  # its few candidates may all be common
    assert 0 < (exact - quick)[both].abs().max() < 0.1 * exact[both].std()
    assert steps[1] < 3 * 29


def test_a_short_head_scores_the_common_tokens_and_each_requests_latest():
    kernels = select_kernels("auto", "cpu", torch.float32, 1)
    weight = torch.randint(-127, 128, (900, 32)) / 64  # which eight bits hold exactly
    weight[:, 0] = 127 / 64
    head = ShortlistHead(VocabTable(kernels, kernels.pack(weight), 900), 100, num_request_slots=3)
    head.note_tokens(0, [7, 800], new_request=True)
    head.note_tokens(2, range(100, 356), new_request=True)
    head.note_tokens(2, [100, 500])  # 101 is now the one that came up longest ago
    head.note_tokens(0, [700], new_request=True)
    states, slots = torch.randn(2, 3, 32), torch.tensor([2, 0])
    logits = head.to_target_vocab(head.logits(states.flatten(0, 1), slots).unflatten(0, (2, 3)))
    for row, own in enumerate([[100, *range(102, 356), 500], [700]]):
        expected, listed = torch.full((3, 900), UNLISTED), [*range(100), *own]
        expected[:, listed] = states[row] @ weight[listed].T
        torch.testing.assert_close(logits[row], expected, atol=1e-4, rtol=1e-4)
