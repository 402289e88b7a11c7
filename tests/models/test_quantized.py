"""FP8 and NVFP4 checkpoints compute what their dequantized weights do, or are refused by name."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from splitflash.errors import SetupError
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import checkpoints, oracles
from tests.support.checkpoints import add_tensors, edited_copy
from tests.support.quantize import FORMATS
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of
from tests.support.weight_bytes import weight_bytes

# The sizes are multiples of 128, which is the size of an FP8 block.
SHAPE = checkpoints.QWEN3_MOE | {
    "hidden_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "num_experts": 4,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
}
PROMPT = random_prompt(40)


@pytest.fixture(scope="module")
def quantized(build_once):
    """Give a folder with one model, of a dense layer and one with experts, in every format."""

    def fill(folder):
        model = checkpoints.save_target(folder / "plain", "qwen3_moe", **SHAPE)
        model.to(torch.bfloat16).save_pretrained(folder / "plain")
        command = [sys.executable, "-m", "tests.support.quantize", folder / "plain", folder]
        subprocess.run(command, check=True)

    return build_once("quantized", fill)


def settings(model, **others):
    return {"model": str(model), "prefill.replicas": 0, "kv_cache.max_tokens": 256} | others


def load_dequantized(quantized, format_name):
    folder = quantized / f"{format_name}-unpacked"
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def assert_logits_match(model, oracle, backend="auto"):
    rig = Rig(settings(model, dtype="float32", **{"kernels.backend": backend}))
    oracles.assert_logits_close(logits_of(rig, PROMPT), oracles.logits(oracle, PROMPT))


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_logits_match_the_dequantized_weights(quantized, format_name, backend):
    assert_logits_match(quantized / format_name, load_dequantized(quantized, format_name), backend)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("format_name", FORMATS)
def test_weights_stay_as_small_as_in_their_file(quantized, format_name, backend):
    """The reference back end stores weights as the Triton one does, so it stands in for that."""
    rig = Rig(settings(quantized / format_name, **{"kernels.backend": backend}))
    file_bytes = (quantized / format_name / "model.safetensors").stat().st_size
    assert 0.85 < weight_bytes(rig) / file_bytes < 1.15


@pytest.mark.parametrize("format_name", ["FP8_DYNAMIC", "FP8_BLOCK", "modelopt-nvfp4"])
def test_two_ranks_give_the_dequantized_models_tokens(quantized, format_name, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    expected = oracles.greedy(load_dequantized(quantized, format_name), PROMPT, 12)
    ranks = {"prefill.replicas": 1, "decode.tensor_parallel": 2}
    sharded = settings(quantized / format_name, dtype="float32", **ranks)
    with Rig(sharded, transport=NixlTransport) as rig:
        assert rig.generate(PROMPT, 12).tokens == expected


def test_a_sharding_that_would_split_a_block_is_refused(quantized):
    with pytest.raises(SetupError, match=r"128 inputs.*one of \[1, 2\]"):
        Rig(settings(quantized / "FP8_BLOCK", **{"decode.tensor_parallel": 4}))


def test_an_older_modelopt_checkpoint_is_read_by_its_separate_config(quantized, tmp_path):
    model = edited_copy(quantized / "modelopt-nvfp4", tmp_path, quantization_config=None)
    assert_logits_match(model, load_dequantized(quantized, "modelopt-nvfp4"))
    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(SetupError, match="q_proj"):
        Rig(settings(model))


def test_an_older_compressed_tensors_checkpoint_is_read_by_compression_config(quantized, tmp_path):
    config = json.loads((quantized / "FP8" / "config.json").read_text())["quantization_config"]
    changes = {"quantization_config": None, "compression_config": config}
    model = edited_copy(quantized / "FP8", tmp_path, **changes)
    assert_logits_match(model, load_dequantized(quantized, "FP8"))


@pytest.mark.parametrize(
    ("format_name", "config"),
    [
        ("modelopt-nvfp4", {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}),
        ("modelopt-tensor", {"quant_method": "modelopt", "quantization": {"quant_algo": "FP8"}}),
    ],
)
def test_modelopts_other_configs_mean_the_same(quantized, tmp_path, format_name, config):
    model = edited_copy(quantized / format_name, tmp_path, quantization_config=config)
    assert_logits_match(model, load_dequantized(quantized, format_name))


def test_the_block_layout_of_transformers_means_the_same(quantized, tmp_path):
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    model = edited_copy(quantized / "FP8_BLOCK", tmp_path, quantization_config=config)
    tensors = load_file(quantized / "FP8_BLOCK" / "model.safetensors")
    renamed = {name.replace("_scale", "_scale_inv"): tensor for name, tensor in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    assert_logits_match(model, load_dequantized(quantized, "FP8_BLOCK"))


def test_a_modelopt_config_that_quantizes_only_kv_changes_nothing(tiny, tmp_path):
    drafter = edited_copy(tiny.draft, tmp_path)
    kv_only = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(kv_only))
    rig = Rig(tiny.settings | {"speculative.model": drafter})
    assert rig.generate(PROMPT, 9).trace == Rig(tiny.settings).generate(PROMPT, 9).trace


@pytest.mark.parametrize(
    ("format_name", "suffix", "scale"),
    [
        ("FP8", "weight_scale", torch.ones(1, dtype=torch.uint8)),
        ("FP8", "weight_scale", torch.ones(3)),
        ("NVFP4", "weight_global_scale", torch.zeros(1)),
        ("NVFP4", "weight_global_scale", torch.ones(2)),
    ],
)
def test_a_scale_that_we_would_misread_is_named(quantized, tmp_path, format_name, suffix, scale):
    name = f"model.layers.0.self_attn.o_proj.{suffix}"
    model = edited_copy(quantized / format_name, tmp_path)
    add_tensors(tmp_path, {name: scale})
    with pytest.raises(SetupError, match=name):
        Rig(settings(model))


@pytest.mark.parametrize(
    ("format_name", "valid", "unsupported", "named"),
    [
        ("FP8", '"compressed-tensors"', '"bitsandbytes"', "bitsandbytes"),
        ("FP8", '"float-quantized"', '"marlin-24"', "marlin-24"),
        ("FP8", '"num_bits": 8', '"num_bits": 6', "float6"),
        ("FP8", '"symmetric": true', '"symmetric": false', "symmetric"),
        ("FP8_BLOCK", "[128, 128]", "[128, 96]", "blocks of"),
        ("FP8_BLOCK", "[128, 128]", "[128.0, 128]", "blocks of"),
        ("FP8_BLOCK", "[128, 128]", "[128]", "blocks of"),
        ("FP8", '"config_groups"', '"groups"', "quantization_config is not valid: it lacks"),
        ("NVFP4", '"group_size": 16', '"group_size": 32', "group_size 32"),
        ("modelopt-nvfp4", '"NVFP4"', '"NVFP4_AWQ"', "NVFP4_AWQ"),
    ],
)
def test_another_scheme_is_refused_by_name_before_any_weights_load(
    quantized, tmp_path, format_name, valid, unsupported, named
):
    one_line = json.dumps(json.loads((quantized / format_name / "config.json").read_text()))
    assert valid in one_line
    (tmp_path / "config.json").write_text(one_line.replace(valid, unsupported))
    with pytest.raises(SetupError, match=named):
        Rig(settings(tmp_path))


def test_modules_of_one_matmul_must_be_quantized_alike(quantized, tmp_path):
    model = edited_copy(quantized / "FP8", tmp_path)
    tensors = load_file(quantized / "FP8" / "model.safetensors")
    module = "model.layers.0.self_attn.k_proj"
    scale = tensors.pop(f"{module}.weight_scale")
    tensors[f"{module}.weight"] = tensors[f"{module}.weight"].float() * scale
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"in different ways.*k_proj"):
        Rig(settings(model))
