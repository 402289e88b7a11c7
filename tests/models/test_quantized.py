import dataclasses
import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from splitflash.errors import SetupError
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import checkpoints, oracles
from tests.support.quantize import FORMATS
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of

SHAPE = {
    **checkpoints.QWEN3_MOE,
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
def folder(tmp_path_factory):
    """A model with a dense layer and one of experts, in every format."""
    folder = tmp_path_factory.mktemp("quantized")
    model = checkpoints.save_target(folder / "plain", "qwen3_moe", **SHAPE)
    model.to(torch.bfloat16).save_pretrained(folder / "plain")
    command = [sys.executable, "-m", "tests.support.quantize", folder / "plain", folder]
    subprocess.run(command, check=True)
    return folder


def settings(model, **others):
    return {"model": str(model), "prefill.replicas": 0, "kv_cache.max_tokens": 256} | others


def oracle(folder, name):
    return AutoModelForCausalLM.from_pretrained(folder / f"{name}-unpacked", dtype=torch.float32)


@torch.no_grad()
def assert_logits_match(model, oracle, backend="auto"):
    rig = Rig(settings(model, dtype="float32", **{"kernels.backend": backend}))
    expected = oracle(torch.tensor([PROMPT])).logits[0]
    print("off by", (logits := logits_of(rig, PROMPT)).sub(expected).abs().max())
    torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("name", FORMATS)
def test_logits_match_the_weights_that_the_library_unpacks(folder, name, backend):
    assert_logits_match(folder / name, oracle(folder, name), backend)


def held_bytes(value, seen):
    if isinstance(value, torch.Tensor):
        return 0 if value.data_ptr() in seen else seen.add(value.data_ptr()) or value.nbytes
    if dataclasses.is_dataclass(value):
        parts = [getattr(value, f.name) for f in dataclasses.fields(value) if f.name != "table"]
    elif type(value).__module__.startswith("splitflash.models") and hasattr(value, "__dict__"):
        parts = list(vars(value).values())
    else:
        parts = value if isinstance(value, list | tuple) else []
    return sum(held_bytes(part, seen) for part in parts)


@pytest.mark.parametrize("backend", ["reference", "auto"])
@pytest.mark.parametrize("name", FORMATS)
def test_weights_stay_packed(folder, name, backend):
    """`reference` holds them as `triton` does."""
    model = Rig(settings(folder / name, **{"kernels.backend": backend})).decode.engine.runner.model
    ratio = held_bytes(model, set()) / (folder / name / "model.safetensors").stat().st_size
    print("held", ratio)
    assert 0.85 < ratio < 1.15


@pytest.mark.parametrize("name", ["FP8_DYNAMIC", "FP8_BLOCK", "modelopt-nvfp4"])
def test_ranks_split_no_scale(folder, name, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    ranks = {"prefill.replicas": 1, "decode.tensor_parallel": 2}
    with Rig(settings(folder / name, dtype="float32", **ranks), transport=NixlTransport) as rig:
        assert rig.generate(PROMPT, 12).tokens == oracles.greedy(oracle(folder, name), PROMPT, 12)


def test_a_sharding_that_would_split_a_block_is_refused(folder):
    with pytest.raises(SetupError, match=r"128 inputs.*one of \[1, 2\]"):
        Rig(settings(folder / "FP8_BLOCK", **{"decode.tensor_parallel": 4}))


def test_an_older_modelopt_checkpoint_has_only_its_own_config(folder, tmp_path):
    model = checkpoints.edited_copy(folder / "modelopt-nvfp4", tmp_path, quantization_config=None)
    assert_logits_match(model, oracle(folder, "modelopt-nvfp4"))
    (tmp_path / "hf_quant_config.json").unlink()
    with pytest.raises(SetupError, match="q_proj"):
        Rig(settings(model))


def test_other_spellings_of_the_config(folder, tmp_path):
    older = json.loads((folder / "FP8" / "config.json").read_text())["quantization_config"]
    for index, (name, config) in enumerate(
        [
            ("FP8", {"quantization_config": None, "compression_config": older}),
            (
                "modelopt-nvfp4",
                {"quantization_config": {"quant_method": "modelopt_fp4", "quant_algo": "NVFP4"}},
            ),
            (
                "modelopt-tensor",
                {
                    "quantization_config": {
                        "quant_method": "modelopt",
                        "quantization": {"quant_algo": "FP8"},
                    }
                },
            ),
        ]
    ):
        model = checkpoints.edited_copy(folder / name, tmp_path / str(index), **config)
        assert_logits_match(model, oracle(folder, name))


def test_a_modelopt_config_that_quantizes_no_weight(tiny, tmp_path):
    drafter = checkpoints.edited_copy(tiny.draft, tmp_path)
    kv_only = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(kv_only))
    rig = Rig(tiny.settings | {"speculative.model": drafter})
    assert rig.generate(PROMPT, 9).trace == Rig(tiny.settings).generate(PROMPT, 9).trace


@pytest.mark.parametrize(
    ("name", "scale", "value"),
    [
        ("FP8", "weight_scale", torch.ones(1, dtype=torch.uint8)),
        ("FP8", "weight_scale", torch.ones(3)),
        ("NVFP4", "weight_global_scale", torch.zeros(1)),
        ("NVFP4", "weight_global_scale", torch.ones(2)),
    ],
)
def test_a_scale_that_we_would_misread_is_named(folder, tmp_path, name, scale, value):
    model, key = (
        checkpoints.edited_copy(folder / name, tmp_path),
        f"layers.0.self_attn.o_proj.{scale}",
    )
    tensors = load_file(folder / name / "model.safetensors") | {f"model.{key}": value}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=key):
        Rig(settings(model))


def test_the_block_layout_of_transformers(folder, tmp_path):
    config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
    model = checkpoints.edited_copy(folder / "FP8_BLOCK", tmp_path, quantization_config=config)
    tensors = load_file(folder / "FP8_BLOCK" / "model.safetensors")
    renamed = {name.replace("_scale", "_scale_inv"): x for name, x in tensors.items()}
    save_file(renamed, tmp_path / "model.safetensors")
    assert_logits_match(model, oracle(folder, "FP8_BLOCK"))


@pytest.mark.parametrize(
    ("name", "right", "wrong", "named"),
    [
        ("FP8", '"compressed-tensors"', '"gptq"', "gptq"),
        ("FP8", '"float-quantized"', '"pack-quantized"', "pack-quantized"),
        ("FP8", '"type": "float"', '"type": "int"', "int8"),
        ("FP8", '"symmetric": true', '"symmetric": false', "symmetric"),
        ("FP8_BLOCK", "[128, 128]", "[128, 96]", "blocks of"),
        ("FP8_BLOCK", "[128, 128]", "[128.0, 128]", "blocks of"),
        ("FP8_BLOCK", "[128, 128]", "[128]", "blocks of"),
        ("FP8", '"config_groups"', '"groups"', "quantization_config is not valid: it lacks"),
        ("NVFP4", '"group_size": 16', '"group_size": 32', "group_size 32"),
        ("modelopt-nvfp4", '"NVFP4"', '"NVFP4_AWQ"', "NVFP4_AWQ"),
    ],
)
def test_another_scheme_is_refused_by_name(folder, tmp_path, name, right, wrong, named):
    text = json.dumps(json.loads((folder / name / "config.json").read_text()))
    assert right in text
    (tmp_path / "config.json").write_text(text.replace(right, wrong))
    with pytest.raises(SetupError, match=named):  # there are no weights, so before they load
        Rig(settings(tmp_path))


def test_modules_of_one_product_must_be_quantized_alike(folder, tmp_path):
    shutil.copytree(folder / "FP8", tmp_path, dirs_exist_ok=True)
    tensors, key = (
        load_file(folder / "FP8" / "model.safetensors"),
        "model.layers.0.self_attn.k_proj",
    )
    tensors[f"{key}.weight"] = tensors[f"{key}.weight"].float() * tensors.pop(f"{key}.weight_scale")
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"in different ways.*k_proj"):
        Rig(settings(tmp_path))
