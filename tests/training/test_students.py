"""These tests check that students train correctly, and draft the same once they are served."""

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel

from splitflash.training.students import STUDENTS
from tests.support import families, oracles
from tests.support.rig import Rig

ORACLE_CLASSES = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}


@pytest.fixture(scope="module")
def samples(tiny):
    return families.corpus(tiny.target, count=48)


@pytest.mark.parametrize("family", STUDENTS)
def test_evaluation_gives_the_served_acceptance_length(tiny, samples, tmp_path, family):
    trainer = families.train(family, tiny.model, samples, tmp_path, steps=20)
    rig = Rig(tiny.settings | {"speculative.model": str(tmp_path)})
    oracle = None
    if family in ORACLE_CLASSES:
        oracle = ORACLE_CLASSES[family].from_pretrained(tmp_path, dtype=torch.float32)

    evaluated_samples = samples[:6]
    tokens_per_step = []
    for sample in evaluated_samples:
        prompt = sample.token_ids[: sample.num_prompt_tokens].tolist()
        result = rig.generate(prompt, sample.num_answer_tokens)
        tokens_per_step += result.trace
        if oracle is not None:
            tokens, trace = oracles.speculate(oracle, tiny.target, prompt, sample.num_answer_tokens)
            assert result.tokens == tokens
            assert result.trace[: len(trace)] == trace

    served_length = sum(tokens_per_step) / len(tokens_per_step)
    assert trainer.evaluate(evaluated_samples) == served_length
    assert served_length > 1.1  # a drafter that is always wrong would prove nothing


def test_a_resumed_trainer_takes_the_same_step_as_the_original(tiny, samples):
    # With this many samples a step takes only a part of them, so their order matters.
    many_samples = samples * 3
    original = families.make_trainer("eagle3", tiny.model, many_samples)
    resumed = families.make_trainer("eagle3", tiny.model, many_samples)
    for _ in range(2):
        original.step(time_left_fraction=1)
    resumed.load_state_dict(original.state_dict())

    for trainer in (original, resumed):
        torch.manual_seed(1)
        trainer.step(time_left_fraction=1)
    torch.testing.assert_close(original.state_dict(), resumed.state_dict(), atol=0, rtol=0)


def soften_attention(student):
    """Undo the circuits' sharp attention, in which rounding can tip a near-tie between two keys.

    The few rows where that happens would outweigh all others in a comparison of gradients.
    """
    for layer in student.layers:
        layer.self_attn.q_norm.weight.data.fill_(1)


def first_gradient(trainer, *, use_bfloat16):
    """Return the gradient of a trainer's first step, as one vector."""
    trainer.use_bfloat16 = use_bfloat16
    trainer.optimizer.step = lambda learning_rate: None  # the real one clears the gradients
    trainer.step(time_left_fraction=1)
    gradients = [parameter.grad for parameter in trainer.student.parameters()]
    return torch.cat([gradient.flatten() for gradient in gradients if gradient is not None])


@pytest.mark.parametrize("family", STUDENTS)
def test_the_gradient_in_bfloat16_is_close_to_the_one_in_float32(tiny, samples, family):
    gradients = []
    for use_bfloat16 in (False, True):
        trainer = families.make_trainer(family, tiny.model, samples[:4])
        soften_attention(trainer.student)
        gradients.append(first_gradient(trainer, use_bfloat16=use_bfloat16))

    similarity = torch.cosine_similarity(*gradients, dim=0)
    assert similarity > 0.99
    assert similarity < 1 - 1e-6  # equal gradients would mean that bfloat16 was not used


@pytest.mark.parametrize(("cpu_levels", "expected"), [([], False), (["avx512_bf16"], True)])
def test_a_cpu_trains_in_bfloat16_only_if_it_has_the_instructions(
    tiny, samples, monkeypatch, cpu_levels, expected
):
    monkeypatch.setattr("splitflash.training.trainer.levels", lambda: cpu_levels)
    assert families.make_trainer("dflash", tiny.model, samples[:4]).use_bfloat16 == expected
