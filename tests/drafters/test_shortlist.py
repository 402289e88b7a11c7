"""A drafter's config may name the tokens of its shortlist, which then need not be the lowest."""

import pytest
import torch

from splitflash.drafters.head import ShortlistHead
from splitflash.engine.plan import DraftLength
from splitflash.errors import SetupError
from splitflash.kernels.interface import UNLISTED_LOGIT
from splitflash.kernels.select import select_kernels
from splitflash.models.layers.embedding import VocabTable
from tests.support.checkpoints import edited_copy
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy


def test_a_shortlist_scores_its_named_tokens_and_the_requests_own():
    vocab_size = 300
    kernels = select_kernels("auto", "cpu", torch.float32, 1)
    # Rounding to eight bits keeps these values exactly, as each token's largest is 127 / 64.
    weight = torch.randint(-127, 128, (vocab_size, 32)) / 64
    weight[:, 0] = 127 / 64
    common_ids = [299, *range(5, 200, 7)]
    table = VocabTable(kernels, kernels.pack(weight), vocab_size)
    head = ShortlistHead(table, len(common_ids), num_request_slots=1, common_token_ids=common_ids)
    own_ids = [0, 5, 250, 299]  # a rare and a common token, among the low ids and among the high
    head.note_tokens(0, own_ids, new_request=True)

    hidden_states = torch.randn(3, 32)
    logits = head.to_target_vocab(head.logits(hidden_states, torch.tensor([0]))[None])[0]

    expected = torch.full((3, vocab_size), UNLISTED_LOGIT)
    expected[:, common_ids + own_ids] = hidden_states @ weight[common_ids + own_ids].T
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("family", ["dflash", "dspark", "eagle3"])
def test_a_tokens_draft_logit_does_not_depend_on_its_place_in_the_shortlist(
    settings_for, tmp_path, family
):
    settings = settings_for(family)
    prompt = random_prompt(9)

    def first_draft_logits(name, **keys):
        (tmp_path / name).mkdir()
        drafter = edited_copy(settings["speculative.model"], tmp_path / name, **keys)
        rig = Rig(settings | {"speculative.model": drafter, "speculative.adaptive": True})
        rig.decode.engine.draft_length_policy.choose = lambda num_decodes: DraftLength(3)
        spy = DraftSpy(rig)
        result = rig.generate(prompt, 6)
        return spy.of(result)[0][0], result.tokens[0]

    lowest, _ = first_draft_logits("lowest", shortlist_size=250, shortlist_token_ids=None)
    named, anchor = first_draft_logits(
        "named", shortlist_size=100, shortlist_token_ids=list(range(249, 0, -1))
    )

    listed_ids = (named > UNLISTED_LOGIT / 2).nonzero()[:, 0].tolist()
    assert set(listed_ids) == {*range(150, 250), *prompt, anchor}
    torch.testing.assert_close(named[150:250], lowest[150:250])


@pytest.mark.parametrize("token_ids", [[1, 1], [-1], [10**6], [1.0], "12"])
def test_a_shortlist_of_anything_but_distinct_tokens_is_refused(settings_for, tmp_path, token_ids):
    settings = settings_for("eagle3")
    drafter = edited_copy(settings["speculative.model"], tmp_path, shortlist_token_ids=token_ids)
    with pytest.raises(SetupError, match="shortlist_token_ids"):
        Rig(settings | {"speculative.model": drafter})
