"""Runs a drafter on the target and the prompt of tests/data/speculators, as its oracle was run."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from splitflash.drafters.describe import describe_drafter
from splitflash.kernels.interface import UNLISTED_LOGIT
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from tests.support import oracles
from tests.support.rig import Rig

DATA = Path(__file__).parents[1] / "data" / "speculators"
EXPECTED = load_file(DATA / "expected.safetensors")


def describe(drafter):
    target = describe_model(Checkpoint.find(str(DATA / "target")))
    return describe_drafter(Checkpoint.find(str(drafter)), target)


def first_proposal(drafter, drafts=None, **settings):
    """Return the `DraftLogits` of the first step after a chunked prefill and a hand-off.

    The drafter is sent `drafts`, or else the recorded draft tokens, whatever its logits say.
    """
    drafts = EXPECTED["drafts"] if drafts is None else drafts
    defaults = {
        "model": str(DATA / "target"),
        "speculative.model": str(drafter),
        "kv_cache.page_size": 16,
        "scheduler.prefill_chunk": 16,
    }
    rig = Rig(defaults | settings)
    proposer = rig.decode.engine.runner.proposer
    propose = proposer.propose
    parts = []

    def recording_propose(*arguments):
        proposal = propose(*arguments)
        last_draft = None
        num_drafted = 0
        while num_drafted < len(drafts):
            parts.append(copy.deepcopy(proposal.send(last_draft)))
            num_drafted += parts[-1].logits.shape[1]
            last_draft = drafts[num_drafted - 1 : num_drafted]
        return propose(*arguments)  # the engine gets a fresh proposal

    proposer.propose = recording_propose
    rig.generate(EXPECTED["prompt"].tolist(), 2)
    return parts


def assert_draft_logits(parts, expected, num_positions=None):
    logits = torch.cat([part.logits[0] for part in parts])
    expected = expected.clamp(min=UNLISTED_LOGIT)
    oracles.assert_logits_close(logits[:num_positions], expected[:num_positions])


def assert_recorded_logits(parts, case, num_positions=None):
    assert_draft_logits(parts, EXPECTED[f"{case}.logits"], num_positions)


def assert_confidence(parts, expected):
    confidence = torch.cat([part.confidence for part in parts])
    torch.testing.assert_close(confidence, expected, atol=1e-4, rtol=0)


def save_in_authors_format(case, folder, layer_prefix="layers.0", **keys):
    """Save a recorded drafter with a flat config: its layer's keys, and then `keys`."""
    layer_config = json.loads((DATA / case / "config.json").read_text())["transformer_layer_config"]
    (folder / "config.json").write_text(json.dumps(layer_config | keys))
    tensors = load_file(DATA / case / "model.safetensors")
    renamed = {name.replace("layers.0", layer_prefix): tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
