"""Against checkpoints and logits that the `speculators` package made (tests/data/speculators)."""

import copy
import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitflash.drafters.describe import describe_drafter
from splitflash.errors import SetupError
from splitflash.kernels.base import UNLISTED
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from tests.support.checkpoints import edited_copy
from tests.support.rig import Rig

DATA = Path(__file__).parents[1] / "data" / "speculators"
EXPECTED = load_file(DATA / "expected.safetensors")
CASES = sorted(key.removesuffix(".logits") for key in EXPECTED if key.endswith(".logits"))


def guesses(drafter, **settings):
    """Of the first block after a chunked prefill and a hand-off, told of the recorded drafts."""
    base = {"model": str(DATA / "target"), "speculative.model": str(drafter)}
    rig = Rig(base | {"kv_cache.page_size": 16, "scheduler.prefill_chunk": 16} | settings)
    proposer, seen = rig.decode.engine.runner.proposer, []
    propose = proposer.propose

    def replayed(*arguments):
        proposal, slots = propose(*arguments), 0
        while slots < len(EXPECTED["drafts"]):
            guess = proposal.send(EXPECTED["drafts"][slots - 1, None] if slots else None)
            seen.append(copy.deepcopy(guess))
            slots += seen[-1].logits.shape[1]
        return propose(*arguments)

    proposer.propose = replayed
    rig.generate(EXPECTED["prompt"].tolist(), 2)
    return seen


def assert_logits(seen, case, slots=None):
    ours = torch.cat([guess.logits[0] for guess in seen])
    theirs = EXPECTED[f"{case}.logits"].clamp(min=UNLISTED)
    torch.testing.assert_close(ours[:slots], theirs[:slots], atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("case", CASES)
def test_draft_logits_match(case, backend):
    seen = guesses(DATA / case, **{"kernels.backend": backend})
    # That package holds a window still for a whole block. Ours moves with each draft.
    assert_logits(seen, case, slots=1 if case == "eagle3-window" else None)
    if case.startswith("dspark"):
        confidence = torch.cat([guess.confidence for guess in seen])
        torch.testing.assert_close(confidence, EXPECTED[f"{case}.confidence"], atol=1e-4, rtol=0)


def in_the_authors_format(case, folder, rename=lambda name: name, **keys):
    layer = json.loads((DATA / case / "config.json").read_text())["transformer_layer_config"]
    tensors = load_file(DATA / case / "model.safetensors")
    save_file({rename(name): x for name, x in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(layer | keys))
    return folder


@pytest.mark.parametrize("architecture", ["LlamaForCausalLMEagle3", "LlamaForCausalLM"])
def test_eagle3_in_its_authors_format(tmp_path, architecture):
    def rename(name):
        return name.replace("layers.0", "midlayer")

    keys = {"architectures": [architecture], "draft_vocab_size": 20}
    folder = in_the_authors_format("eagle3", tmp_path, rename, **keys)
    assert_logits(guesses(folder, **{"speculative.num_speculative_tokens": 3}), "eagle3")


@pytest.mark.parametrize(
    ("keys", "taps", "window"),
    [
        ({"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}, (0, 1, 2), None),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 2, 3]}}, (1, 2, 3), None),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 4, 6]}}, (1, 3, 5), None),
        ({"use_sliding_window": True, "sliding_window": 5}, (1, 2, 2), 5),
    ],
)
def test_eagle3_taps_and_windows_as_their_writers_mean_them(tmp_path, keys, taps, window):
    folder = in_the_authors_format("eagle3", tmp_path, architectures=["Eagle3Speculator"], **keys)
    target = describe_model(Checkpoint.find(str(DATA / "target")))
    spec = describe_drafter(Checkpoint.find(str(folder)), target)
    assert (spec.aux_layer_ids, spec.architecture.window) == (taps, window)


def test_dspark_in_its_authors_format(tmp_path):
    keys = {
        "architectures": ["Qwen3DSparkModel"],
        "block_size": 3,
        "mask_token_id": 3,
        "markov_rank": 8,
        "target_layer_ids": [1, 2, 3],
    }
    assert_logits(guesses(in_the_authors_format("dspark", tmp_path, **keys)), "dspark")


def test_a_broken_vocabulary_map_is_refused(tmp_path):
    edited_copy(DATA / "eagle3", tmp_path)
    tensors = load_file(DATA / "eagle3" / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + 48}, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match="d2t"):
        guesses(tmp_path)


LAYER = {"model_type": "llama", "hidden_size": 16, "vocab_size": 48, "num_attention_heads": 2}


@pytest.mark.parametrize(
    ("case", "changes", "named"),
    [
        ("dflash", {"speculators_model_type": "xpress"}, "speculators_model_type to 'xpress'"),
        ("dflash", {"transformer_layer_config": None}, "lacks transformer_layer_config"),
        ("dflash", {"transformer_layer_config": LAYER | {"hc_mult": 4}}, "hc_mult"),
        ("dflash", {"transformer_layer_config": LAYER | {"model_type": "gemma3"}}, "model_type"),
        ("dflash", {"aux_hidden_state_layer_ids": None}, "lacks aux_hidden_state_layer_ids"),
        ("dflash", {"aux_hidden_state_layer_ids": [0, 3, 7]}, "another model.*aux_hidden_state"),
        ("dflash", {"mask_token_id": None}, "lacks mask_token_id"),
        ("dflash", {"draft_vocab_size": 49}, "draft_vocab_size"),
        ("dflash2", {"conv_group_size": 5}, "conv_group_size"),
        ("dflash2", {"selector_top_k": 49}, "selector_top_k"),
        ("dspark", {"markov_head_type": "lstm"}, "markov_head_type"),
        ("dspark", {"markov_rank": 4}, "markov_w1.weight has the shape"),
        ("eagle3", {"transformer_layer_config": LAYER | {"num_hidden_layers": 2}}, "num_hidden_l"),
        ("eagle3", {"target_hidden_size": 32}, "another model.*target_hidden_size"),
        ("eagle3", {"fc_norm": True}, "lacks the tensor fc_norm.0.weight"),
    ],
)
def test_what_cannot_run_is_refused_by_name(tmp_path, case, changes, named):
    with pytest.raises(SetupError, match=named):
        guesses(edited_copy(DATA / case, tmp_path, **changes))
