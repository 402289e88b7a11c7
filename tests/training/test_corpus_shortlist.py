"""A trained drafter's shortlist has the tokens that its corpus's answers use."""

from collections import Counter

import pytest
import torch

from splitflash.engine.plan import DraftLength
from splitflash.kernels.interface import UNLISTED_LOGIT
from splitflash.training import teacher
from splitflash.training.corpus import Sample
from splitflash.training.teacher import choose_shortlist
from tests.support import families
from tests.support.rig import Rig
from tests.support.spies import DraftSpy


def test_a_token_counts_once_in_each_answer_and_not_in_prompts():
    prompt = [5, 5]
    answers = [[7, 7, 7, 7, 9], [9, 8], [8, 9]]
    samples = [Sample(torch.tensor(prompt + answer), None, len(prompt)) for answer in answers]
    # The lowest ids fill the places that are left.
    assert choose_shortlist(samples, vocab_size=10, size=5) == [9, 8, 7, 0, 1]


@pytest.mark.parametrize("family", ["eagle3", "dflash"])
def test_adaptive_serving_scores_the_tokens_of_the_most_answers(
    tiny, tmp_path, monkeypatch, family
):
    size = 40
    monkeypatch.setattr(teacher, "_SHORTLIST_SIZE", size)
    samples = families.corpus(tiny.target, count=16)
    families.train(family, tiny.model, samples, tmp_path, steps=1)

    rig = Rig(tiny.settings | {"speculative.model": str(tmp_path), "speculative.adaptive": True})
    rig.decode.engine.draft_length_policy.choose = lambda num_decodes: DraftLength(3)
    spy = DraftSpy(rig)
    prompt = [4, 5, 6]
    result = rig.generate(prompt, 6)
    scored_ids = (spy.of(result)[0][0] > UNLISTED_LOGIT / 2).nonzero()[:, 0].tolist()

    answer_counts = Counter()
    for sample in samples:
        answer_counts.update(set(sample.token_ids[sample.num_prompt_tokens :].tolist()))
    ranked_ids = sorted(answer_counts, key=lambda token_id: (-answer_counts[token_id], token_id))
    assert set(scored_ids) == {*ranked_ids[:size], *prompt, result.tokens[0]}
