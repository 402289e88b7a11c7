"""A drafter and a run folder that the first release wrote still serve and resume.

That release wrote the files, and gave the expected values: see tests/data/first-release/record.py.
"""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from splitflash.training.run import train_draft
from splitflash.training.students.block_design import FIRST_DESIGN, LATEST_DESIGN
from tests.support import oracles
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

DATA = Path(__file__).parents[1] / "data" / "first-release"
EXPECTED = load_file(DATA / "expected.safetensors")
FAMILIES = ["eagle3", "dflash2", "dspark"]
RECORDED_MINUTES = 0.1


def serve(drafter):
    """Check that the drafter leaves an answer unchanged, and return its first step's logits."""
    settings = {
        "model": str(DATA / "target"),
        "speculative.model": str(drafter),
        "speculative.num_speculative_tokens": 3,
        "kv_cache.max_tokens": 256,
    }
    rig = Rig(settings)
    spy = DraftSpy(rig)
    prompt = random_prompt(20)
    result = rig.generate(prompt, 12)
    target = AutoModelForCausalLM.from_pretrained(DATA / "target")
    assert result.tokens == oracles.greedy(target, prompt, 12)
    return spy.of(result)[0]


def copy_run(config, family):
    """Copy the run folder as it was after training this family, and return the run's options."""
    shutil.copytree(DATA / "run", config.out)
    shutil.copytree(DATA / family, config.out, dirs_exist_ok=True)
    return replace(
        config,
        model=str(DATA / "target"),
        prompts=["Why?", "Wieso könnte"],
        minutes=RECORDED_MINUTES,
        family=family,
    )


def load_state(run, family):
    return load_file(run / "training" / f"{family}.safetensors")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_drafter_drafts_as_it_did(family):
    oracles.assert_logits_close(serve(DATA / family), EXPECTED[f"{family}.draft_logits"])


@pytest.mark.parametrize("family", FAMILIES)
def test_repeating_a_finished_run_gives_the_same_drafter(config, family):
    summary = train_draft(copy_run(config, family))

    assert summary.num_steps == load_state(DATA / "run", family)["optimizer.steps"]
    assert summary.acceptance_length == pytest.approx(
        EXPECTED[f"{family}.acceptance_length"].item()
    )
    torch.testing.assert_close(
        load_file(config.out / "model.safetensors"), load_file(DATA / family / "model.safetensors")
    )
    old_config = json.loads((DATA / family / "config.json").read_text())
    new_config = json.loads((config.out / "config.json").read_text())
    assert not new_config.get("is_causal")
    # The target has another path here, and the shortlist is now the corpus's.
    for key in old_config.keys() - {"speculators_config", "shortlist_size"}:
        assert new_config[key] == old_config[key], key


@pytest.mark.parametrize("family", FAMILIES)
def test_more_minutes_train_a_run_further_in_its_own_design(config, run_for_steps, family):
    old_state = load_state(DATA / "run", family)
    num_steps = int(old_state["optimizer.steps"]) + 2

    assert run_for_steps(copy_run(config, family), num_steps).num_steps == num_steps

    state = load_state(config.out, family)
    assert state["design"] == FIRST_DESIGN
    assert 0 < (state["fc.weight"] - old_state["fc.weight"]).norm() < state["fc.weight"].norm() / 4
    serve(config.out)


def test_a_new_family_in_an_old_folder_gets_the_latest_design(config, run_for_steps):
    run_for_steps(replace(copy_run(config, "eagle3"), family="dflash"), num_steps=1)
    assert load_state(config.out, "dflash")["design"] == LATEST_DESIGN
    serve(config.out)
