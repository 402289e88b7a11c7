"""These tests pin format 1 of the run folder, and the saved drafters.

Users have such folders on disk, and many keys in them come from attribute names in the code. If a
change breaks one of these tests, it breaks those folders: undo it, or add a new format or design
and keep reading this one. The shapes here are those of design 2, and test_first_release.py covers
design 1.
"""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitflash.models.checkpoint import Checkpoint
from splitflash.training.corpus import Corpus, choose_aux_layer_ids
from splitflash.training.prompts import has_greedy_answer
from splitflash.training.run import train_draft
from splitflash.training.run_folder import RunIdentity
from splitflash.training.students import STUDENTS

CHECKED_IN_MODEL = Path(__file__).parents[1] / "data" / "speculators" / "target"


def in_layers(num_layers, shapes):
    return {
        f"layers.{index}.{name}": shape
        for index in range(num_layers)
        for name, shape in shapes.items()
    }


# These are each student's parameters, with their shapes for the tiny target.
LAYER_SHAPES = {
    "post_attention_layernorm.weight": [64],
    "self_attn.o_proj.weight": [64, 128],
    "self_attn.q_norm.weight": [32],
    "self_attn.k_norm.weight": [32],
    "mlp.gate_proj.weight": [128, 64],
    "mlp.up_proj.weight": [128, 64],
    "mlp.down_proj.weight": [64, 128],
}
EAGLE3_LAYER_SHAPES = LAYER_SHAPES | {
    "hidden_norm.weight": [64],
    "self_attn.q_proj.weight": [128, 128],
    "self_attn.k_proj.weight": [64, 128],
    "self_attn.v_proj.weight": [64, 128],
}
DFLASH_LAYER_SHAPES = LAYER_SHAPES | {
    "input_layernorm.weight": [64],
    "self_attn.q_proj.weight": [128, 64],
    "self_attn.k_proj.weight": [64, 64],
    "self_attn.v_proj.weight": [64, 64],
}
CONVOLUTION_SHAPES = {
    "attention_conv.base_kernel": [2, 2, 64],
    "attention_conv.kernel_projection.weight": [4, 64],
    "mlp_conv.base_kernel": [2, 2, 64],
    "mlp_conv.kernel_projection.weight": [4, 64],
}
DFLASH_SHAPES = {
    **in_layers(2, DFLASH_LAYER_SHAPES),
    "fc.weight": [64, 192],
    "hidden_norm.weight": [64],
    "norm.weight": [64],
}
PARAMETER_SHAPES = {
    "eagle3": {**in_layers(1, EAGLE3_LAYER_SHAPES), "fc.weight": [64, 192], "norm.weight": [64]},
    "dflash": DFLASH_SHAPES,
    "dflash2": {
        **DFLASH_SHAPES,
        **in_layers(2, CONVOLUTION_SHAPES),
        "candidate_selector.hidden_projection.weight": [8, 64],
        "candidate_selector.predecessor_codebook.weight": [8, 64],
        "candidate_selector.successor_codebook.weight": [8, 64],
    },
    "dspark": {
        **DFLASH_SHAPES,
        "confidence_head.proj.bias": [1],
        "confidence_head.proj.weight": [1, 72],
        "markov_head.markov_w1.weight": [8, 64],
        "markov_head.markov_w2.weight": [8, 64],
    },
}

DFLASH_BUFFER_SHAPES = {"fc.whitenings": [3, 64, 64], "mask_token": []}
BUFFER_SHAPES = {
    "eagle3": {"fc.whitenings": [3, 64, 64]},
    "dflash": DFLASH_BUFFER_SHAPES,
    "dflash2": {
        **DFLASH_BUFFER_SHAPES,
        "candidate_selector.predecessor_codebook.whitening": [64, 64],
        "candidate_selector.successor_codebook.whitening": [64, 64],
    },
    "dspark": {
        **DFLASH_BUFFER_SHAPES,
        "markov_head.markov_w1.whitening": [64, 64],
        "markov_head.markov_w2.whitening": [64, 64],
    },
}

# These are the top-level keys of each drafter's config.json.
DFLASH_CONFIG_KEYS = {
    *("architectures", "block_size", "dtype", "head_dim", "hidden_act", "hidden_size"),
    *("intermediate_size", "max_position_embeddings", "model_type", "num_attention_heads"),
    *("num_hidden_layers", "num_key_value_heads", "num_target_layers", "rms_norm_eps"),
    *("rope_parameters", "shortlist_size", "tie_word_embeddings", "vocab_size"),
    "shortlist_token_ids",
    "is_causal",
}
CONFIG_KEYS = {
    "eagle3": {
        *("architectures", "draft_vocab_size", "dtype", "eagle_aux_hidden_state_layer_ids"),
        *("fc_norm", "num_target_layers", "shortlist_size", "speculators_config"),
        *("speculators_model_type", "transformer_layer_config", "shortlist_token_ids"),
    },
    "dflash": {*DFLASH_CONFIG_KEYS, "dflash_config"},
    "dflash2": {*DFLASH_CONFIG_KEYS, "dflash_config"},
    "dspark": {
        *DFLASH_CONFIG_KEYS,
        *("confidence_head_with_markov", "enable_confidence_head", "input_embedding_scale"),
        *("markov_head_type", "markov_rank", "mask_token_id", "target_layer_ids"),
    },
}


def trainer_state_shapes(family):
    shapes = {"design": [], "progress": [2], "optimizer.steps": []}
    shapes |= PARAMETER_SHAPES[family] | BUFFER_SHAPES[family]
    for name, shape in PARAMETER_SHAPES[family].items():
        moment_shape = shape
        if len(shape) == 2:
            moment_shape = sorted(shape)
            shapes[f"optimizer.{name}.gram"] = [min(shape), min(shape)]
            shapes[f"optimizer.{name}.basis"] = [min(shape), min(shape)]
        shapes[f"optimizer.{name}.mean"] = moment_shape
        shapes[f"optimizer.{name}.square"] = moment_shape
    return shapes


def drafter_tensor_names(family):
    names = set(PARAMETER_SHAPES[family])
    if family == "eagle3":
        names |= {"fc_norm.0.weight", "fc_norm.1.weight", "fc_norm.2.weight"}
        names.add("layers.0.input_layernorm.weight")
    if family == "dflash2":
        for codebook in ("predecessor_codebook", "successor_codebook"):
            names.remove(f"candidate_selector.{codebook}.weight")
            names.add(f"candidate_selector.{codebook}")
    return names


@pytest.mark.parametrize("family", STUDENTS)
def test_a_run_writes_the_files_and_keys_of_format_1(config, family):
    train_draft(replace(config, family=family, minutes=0.001))

    files = [path for path in config.out.rglob("*") if path.is_file()]
    assert {str(path.relative_to(config.out)) for path in files} == {
        "config.json",
        "model.safetensors",
        "training/lock",
        "training/run.json",
        "training/shard-000000000.safetensors",
        f"training/{family}.safetensors",
    }

    record = json.loads((config.out / "training/run.json").read_text())
    assert set(record) == {"format", "generation_s", "model", "prompts", "weights"}
    assert record["format"] == 1

    shard = load_file(config.out / "training/shard-000000000.safetensors")
    shard_dtypes = {name: tensor.dtype for name, tensor in shard.items()}
    assert shard_dtypes == {"index": torch.int64, "tokens": torch.int64, "states": torch.bfloat16}

    state = load_file(config.out / f"training/{family}.safetensors")
    state_shapes = {name: list(tensor.shape) for name, tensor in state.items()}
    assert state_shapes == trainer_state_shapes(family)

    assert set(load_file(config.out / "model.safetensors")) == drafter_tensor_names(family)
    assert set(json.loads((config.out / "config.json").read_text())) == CONFIG_KEYS[family]


def test_a_shard_of_format_1_is_read(tmp_path):
    states = torch.randn(5, 2, 4).bfloat16()
    shard = {
        "index": torch.tensor([[7, 3, 1], [4, 2, 2]]),
        "tokens": torch.tensor([10, 11, 12, 13, 20, 21, 22]),
        "states": states,
    }
    save_file(shard, tmp_path / "shard-000000000.safetensors")

    corpus = Corpus(tmp_path)

    assert corpus.sample_ids == [7, 4]
    first, second = corpus.samples
    assert (first.token_ids.tolist(), first.num_prompt_tokens) == ([10, 11, 12, 13], 1)
    assert (second.token_ids.tolist(), second.num_prompt_tokens) == ([20, 21, 22], 2)
    assert torch.equal(first.aux_hidden_states, states[:3])
    assert torch.equal(second.aux_hidden_states, states[3:])


def test_fingerprints_are_those_of_format_1():
    """With other fingerprints, every existing folder would be refused as another run's."""
    checkpoint = Checkpoint.find(str(CHECKED_IN_MODEL))
    identity = RunIdentity.compute("any name", checkpoint, ["Why?", "Wieso könnte"])
    assert identity.weights_fingerprint == "61cdd6b03ca0192b"
    assert identity.prompts_fingerprint == "f2f6c6174e2daae0"


def test_what_a_folder_does_not_record_is_derived_as_in_format_1():
    """A folder says neither which layers' states it holds, nor which of its answers are greedy."""
    assert choose_aux_layer_ids(3) == (1, 2)
    assert choose_aux_layer_ids(30) == (16, 25, 29)
    assert choose_aux_layer_ids(32) == (17, 27, 31)
    greedy_ids = [sample_id for sample_id in range(0, 200, 25) if has_greedy_answer(sample_id)]
    assert greedy_ids == [0, 25, 50, 75, 175]
