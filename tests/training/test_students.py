"""A student must draft, once served, just as it did in training."""

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel

from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.training import trainer as trainer_module
from splitflash.training.corpus import choose_taps
from splitflash.training.students import STUDENTS
from splitflash.training.trainer import Trainer
from tests.support import families, oracles
from tests.support.rig import Rig

ORACLES = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}


@pytest.fixture(scope="module")
def samples(tiny):
    return families.corpus(tiny.target, count=48)


def new_trainer(family, tiny, samples):
    model = describe_model(Checkpoint.find(tiny.model))
    return Trainer(family, model, choose_taps(len(model.architecture.layers)), samples, "cpu")


@pytest.mark.parametrize("family", STUDENTS)
def test_the_exam_gives_the_served_acceptance_length(tiny, samples, tmp_path, family):
    trainer = families.train(family, tiny.model, samples, tmp_path, steps=20)
    rig, traces = Rig(tiny.settings | {"speculative.model": str(tmp_path)}), []
    for sample in samples[:6]:
        prompt = sample.tokens[: sample.prompt_length].tolist()
        result = rig.generate(prompt, sample.answer_length)
        traces += result.trace
        if family in ORACLES:
            oracle = ORACLES[family].from_pretrained(tmp_path, dtype=torch.float32)
            tokens, trace = oracles.speculate(oracle, tiny.target, prompt, sample.answer_length)
            assert (result.tokens, result.trace[: len(trace)]) == (tokens, trace)
    assert trainer.acceptance_length(samples[:6]) == sum(traces) / len(traces) > 1.1


def test_a_resumed_trainer_takes_the_same_samples_and_state(tiny, samples):
    first, second = (new_trainer("eagle3", tiny, samples * 3) for _ in range(2))
    for _ in range(2):
        first.step(share_left=1)
    second.resume(first.state())
    for trainer in (first, second):
        torch.manual_seed(1)
        trainer.step(share_left=1)
    torch.testing.assert_close(first.state(), second.state(), atol=0, rtol=0)


@pytest.mark.parametrize("family", STUDENTS)
def test_a_step_in_bfloat16_has_the_gradient_of_one_in_float32(tiny, samples, monkeypatch, family):
    gradients = []
    for levels in ([], ["avx512_bf16"]):
        monkeypatch.setattr(trainer_module, "levels", lambda levels=levels: levels)
        trainer = new_trainer(family, tiny, samples[:4])
        trainer._optimizer.step = lambda rate: None
        trainer.step(share_left=1)
        parameters = [x for x in trainer.student.parameters() if x.grad is not None]
        gradients.append(torch.cat([x.grad.flatten() for x in parameters]))
    assert 0.9 < torch.cosine_similarity(*gradients, dim=0) < 1 - 1e-6
