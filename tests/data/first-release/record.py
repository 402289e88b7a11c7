"""Saves a run folder and drafters with the first release, and what that release makes of them.

This runs in a checkout of commit 2e7b95d, and so uses the names of that time:

    git worktree add ../first-release 2e7b95d
    PYTHONPATH=../first-release python tests/data/first-release/record.py
"""

import contextlib
import shutil
from pathlib import Path

import torch
from safetensors.torch import save_file

from splitflash.training.run import Order, train_draft
from tests.support import checkpoints
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

FOLDER = Path(__file__).resolve().parent
PROMPTS = ["Why?", "Wieso könnte"]
MINUTES = 0.1
# The target is this small so that the files are.
SHAPE = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 64,
}


def first_draft_logits(drafter):
    settings = {
        "model": str(FOLDER / "target"),
        "speculative.model": str(drafter),
        "speculative.num_speculative_tokens": 3,
        "kv_cache.max_tokens": 256,
    }
    rig = Rig(settings)
    spy = DraftSpy(rig)
    return spy.of(rig.generate(random_prompt(20), 12))[0].contiguous()


def main():
    torch.set_num_threads(1)
    checkpoints.save_target(FOLDER / "target", **SHAPE)
    run = FOLDER / "run"
    shutil.rmtree(run, ignore_errors=True)

    expected = {}
    for family in ("eagle3", "dflash2", "dspark"):
        acceptance_length = train_draft(Order("target", None, run, PROMPTS, MINUTES, family, "cpu"))
        (FOLDER / family).mkdir(exist_ok=True)
        for name in ("config.json", "model.safetensors"):
            (run / name).replace(FOLDER / family / name)
        expected[f"{family}.acceptance_length"] = torch.tensor(acceptance_length)
        expected[f"{family}.draft_logits"] = first_draft_logits(FOLDER / family)
    (run / "training" / "lock").unlink()
    save_file(expected, FOLDER / "expected.safetensors")


if __name__ == "__main__":
    with contextlib.chdir(FOLDER):  # so that no file records this folder's path
        main()
