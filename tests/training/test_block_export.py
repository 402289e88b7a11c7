"""A block student, the engine and the `dflash` package give the same draft logits for an export."""

import functools
import json

import pytest
import torch
from dflash.model import DFlash2DraftModel, DFlashDraftModel

from tests.support import checkpoints, families, oracles
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy
from tests.support.students import student_logits

ORACLE_CLASSES = {"dflash": DFlashDraftModel, "dflash2": DFlash2DraftModel}
PROMPT = random_prompt(45)
NUM_TOKENS = 20


def engine_logits(tiny, folder):
    """Return the engine's result, and its draft logits at each step."""
    rig = Rig(tiny.settings | {"speculative.model": str(folder), "scheduler.prefill_chunk": 20})
    spy = DraftSpy(rig)
    result = rig.generate(PROMPT, NUM_TOKENS)
    return result, spy.of(result)


def package_logits(oracle, target):
    """Return the accepted counts of `dflash_generate`, and its draft logits at those steps."""
    recorded = oracles.record_draft_logits(oracle)
    _, trace = oracles.speculate(oracle, target, PROMPT, NUM_TOKENS)
    return trace, torch.cat(recorded[: len(trace)])


@pytest.fixture(scope="module")
def trained(tiny, tmp_path_factory):
    """Give a function from a family to its student, and to the folder of that student's export."""
    samples = families.corpus(tiny.target, count=16)

    @functools.cache
    def train(family):
        folder = tmp_path_factory.mktemp(family)
        return families.train(family, tiny.model, samples, folder, steps=10).student, folder

    return train


@pytest.mark.parametrize("family", ["dflash", "dflash2", "dspark"])
def test_the_engine_drafts_as_the_student_does(tiny, trained, family):
    student, folder = trained(family)
    result, steps = engine_logits(tiny, folder)

    num_generated = 1
    for logits, num_yielded in zip(steps[:5], result.trace, strict=False):
        text = PROMPT + result.tokens[:num_generated]
        drafts = logits.argmax(dim=1).tolist()
        assert len(drafts) == 7
        oracles.assert_logits_close(logits, student_logits(student, tiny.target, text, drafts))
        num_generated += num_yielded


@pytest.mark.parametrize("family", ORACLE_CLASSES)
def test_the_package_loads_every_tensor_and_drafts_as_the_engine_does(tiny, trained, family):
    _, folder = trained(family)
    oracle, report = ORACLE_CLASSES[family].from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report

    trace, expected = package_logits(oracle, tiny.target)
    result, steps = engine_logits(tiny, folder)

    assert len(trace) >= 3
    assert result.trace[: len(trace)] == trace
    oracles.assert_logits_close(torch.stack(steps[: len(trace)]), expected)


@pytest.mark.parametrize("family", ORACLE_CLASSES)
@pytest.mark.parametrize(
    ("key", "exported", "other"),
    [
        ("target_layer_ids", [-1, 1, 2], [0, 1, 2]),
        ("input_embedding_scale", 0.2, 1.0),
        ("is_causal", True, False),
    ],
)
def test_the_package_follows_the_keys_that_published_drafters_lack(
    tiny, trained, tmp_path, family, key, exported, other
):
    """If these made no difference, the agreement above would say nothing about them."""
    _, folder = trained(family)
    config = json.loads((folder / "config.json").read_text())
    section = config if key in config else config["dflash_config"]
    assert section[key] == exported
    section[key] = other
    edited = checkpoints.edited_copy(folder, tmp_path, **config)

    def first_logits(path):
        oracle = ORACLE_CLASSES[family].from_pretrained(path, dtype=torch.float32)
        return package_logits(oracle, tiny.target)[1][0]

    assert (first_logits(edited) - first_logits(folder)).abs().max() > 0.01


@pytest.mark.parametrize("family", ["dflash", "dflash2", "dspark"])
def test_a_shortened_causal_block_gives_the_same_first_drafts(tiny, trained, family):
    _, folder = trained(family)
    _, (whole_block, *_) = engine_logits(tiny, folder)

    settings = {"speculative.model": str(folder), "speculative.num_speculative_tokens": 2}
    rig = Rig(tiny.settings | settings)
    spy = DraftSpy(rig)
    first_drafts, *_ = spy.of(rig.generate(PROMPT, NUM_TOKENS))

    assert rig.decode.engine.spec.limits.max_decode_tokens == 3
    assert torch.equal(first_drafts, whole_block[:2])
