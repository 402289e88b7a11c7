"""Training follows a target that scales or norms its embedding, and scales or caps its logits."""

from dataclasses import replace

import pytest
import torch
from dflash.model import DFlash2DraftModel
from torch.nn import functional as F

from splitflash.training.corpus import Corpus
from splitflash.training.minibatch import Minibatch
from splitflash.training.students import STUDENTS
from tests.support import families, model_variants, oracles
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy
from tests.support.students import student_logits

PROMPT = random_prompt(45)


@pytest.fixture(scope="module", params=["gemma4-experts", "muse-glimmer"])
def model(request, tmp_path_factory):
    """Give a target in its multimodal wrapper, with some of its answers in `samples`."""
    model = families.save_variant(tmp_path_factory.mktemp("target"), request.param)
    model.samples = families.corpus(model.target, count=8)
    return model


def test_the_labels_are_the_targets_own_distribution(model):
    teacher = families.make_trainer("dflash", model.model, model.samples).student.teacher
    sample = model.samples[0]
    batch = Minibatch([sample], "cpu")
    rows = batch.anchor_rows
    probs = oracles.logits(model.target, sample.token_ids.tolist())[rows].softmax(dim=1)
    expected = 0.7 * probs + 0.3 * F.one_hot(probs.argmax(dim=1), teacher.vocab_size)

    # The loss's gradient is the student's distribution less the labels.
    logits = torch.zeros_like(probs, requires_grad=True)
    teacher.evaluation_targets(batch).loss(logits, rows).loss.backward()
    torch.testing.assert_close(logits.softmax(dim=1) - logits.grad, expected)


@pytest.mark.parametrize("family", STUDENTS)
def test_the_engine_drafts_as_the_student_does(model, tmp_path, family):
    student = families.train(family, model.model, model.samples, tmp_path, steps=2).student
    rig = Rig(model.settings | {"speculative.model": str(tmp_path)})
    spy = DraftSpy(rig)
    result = rig.generate(PROMPT, 12)
    logits = spy.of(result)[0]

    text = PROMPT + result.tokens[:1]
    expected = student_logits(student, model.target, text, logits.argmax(dim=1).tolist())
    # The initial circuits have very sharp attention, which magnifies rounding errors.
    torch.testing.assert_close(logits, expected, atol=2e-3, rtol=0)
    if family == "dflash2":
        oracle = DFlash2DraftModel.from_pretrained(tmp_path, dtype=torch.float32)
        recorded = oracles.record_draft_logits(oracle)
        oracles.speculate(oracle, model.target, PROMPT, 9)
        torch.testing.assert_close(logits, recorded[0][0], atol=2e-3, rtol=0)


@pytest.mark.parametrize("variant", ["muse-spark", "gemma4-unified", "gpt-oss-mxfp4", "minimax-m2"])
def test_a_run_records_the_targets_states_and_gives_a_drafter_that_serves(
    config, run_for_steps, tmp_path, variant
):
    model = families.save_variant(tmp_path / "target", variant)
    run_for_steps(replace(config, model=model.model), num_steps=1)

    longest = max(Corpus(config.out / "training").samples, key=lambda sample: sample.num_positions)
    assert longest.num_positions > model_variants.WINDOW
    expected = families.aux_hidden_states(model.target, longest.token_ids[None, :-1])[0]
    torch.testing.assert_close(longest.aux_hidden_states.float(), expected, atol=1e-3, rtol=1e-2)

    rig = Rig(model.settings | {"speculative.model": str(config.out)})
    assert rig.generate(PROMPT, 4).tokens == oracles.greedy(model.target, PROMPT, 4)
