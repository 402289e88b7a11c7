"""Qwen's FP8 and NVIDIA's MIXED_PRECISION releases compute what their dequantized weights do."""

import time

import pytest
import torch
from safetensors.torch import save_file

from splitflash.errors import SetupError
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.describe import describe_model
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import hybrids, qwen_mtp
from tests.support.checkpoints import add_tensors
from tests.support.logprobs import check_against_transformers, lookup_settings
from tests.support.releases import quantize, set_quantization_config
from tests.support.rig import Rig, random_prompt
from tests.support.spies import DraftSpy

# Two ranks can split these inputs at blocks of 128. Heads of outputs are smaller than a block.
SHAPE = {
    "hidden_size": 128,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
}
DENSE = {"intermediate_size": 256}
EXPERTS = {"num_experts": 4, "moe_intermediate_size": 128, "shared_expert_intermediate_size": 256}
MIXERS = r"(self_attn\.[qkvo]_proj|in_proj_(qkv|z|qkvz)|out_proj)$"
MLPS = r"(gate|up|down)_proj$"
# These map patterns of modules to their schemes. Routers, gates, b and a are in neither.
QWEN_FP8 = {MIXERS: "FP8_BLOCK", MLPS: "FP8_BLOCK"}
MIXED = {f"^model.*{MIXERS}": "FP8", f"^model.*{MLPS}": "W4A16_NVFP4", "^lm_head": "NVFP4"}
PROMPT = random_prompt(30)


def save_quantized(folder, variant, algorithms):
    """Save a model with an MTP layer. Return the dequantized model, and that layer's tensors."""
    model = hybrids.save(folder, variant, **SHAPE | (DENSE if "dense" in variant else EXPERTS))
    mtp_tensors = qwen_mtp.random_layer(model)
    tensors, schemes = quantize(model.state_dict() | mtp_tensors, algorithms)
    save_file(tensors, folder / "model.safetensors")

    if algorithms is MIXED:
        set_quantization_config(folder, mixed_precision(schemes))
    else:
        set_quantization_config(folder, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    return model, mtp_tensors


def mixed_precision(schemes):
    return {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": schemes,
    }


@pytest.mark.parametrize(
    ("variant", "algorithms", "decode_ranks"),
    [
        pytest.param("wrapped-dense", QWEN_FP8, 2, id="dense-fp8"),
        pytest.param("wrapped-moe-stacked", QWEN_FP8, 1, id="moe-fp8"),
        pytest.param("next", QWEN_FP8, 2, id="next-fp8"),
        pytest.param("wrapped-dense", MIXED, 1, id="dense-mixed"),
        pytest.param("wrapped-moe-stacked", MIXED, 2, id="moe-mixed"),
    ],
)
def test_logprobs_match_the_dequantized_model(
    tmp_path, monkeypatch, variant, algorithms, decode_ranks
):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    oracle, _ = save_quantized(tmp_path, variant, algorithms)
    settings = lookup_settings(tmp_path) | {"decode.tensor_parallel": decode_ranks}
    with Rig(settings, transport=NixlTransport) as rig:
        assert max(check_against_transformers(rig, oracle, [PROMPT])) > 1


@pytest.mark.parametrize("algorithms", [QWEN_FP8, MIXED], ids=["quantized-layer", "quantized-head"])
def test_mtp_drafts_match_the_dequantized_layer(tmp_path, algorithms):
    oracle, mtp_tensors = save_quantized(tmp_path, "wrapped-moe-stacked", algorithms)
    rig = Rig(lookup_settings(tmp_path) | {"speculative.model": "mtp"})
    spy = DraftSpy(rig)
    result = rig.generate(PROMPT, 8)
    qwen_mtp.check_draft_logits(spy, oracle, mtp_tensors, PROMPT + result.tokens)


def test_stacked_fp8_experts_without_scales_are_refused_by_name(tmp_path):
    model = hybrids.save(tmp_path, "wrapped-moe-stacked")
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    add_tensors(tmp_path, {name: model.state_dict()[name].to(torch.float8_e4m3fn)})
    with pytest.raises(SetupError, match=f"{name} is torch.float8_e4m3fn"):
        Rig(lookup_settings(tmp_path))


def test_every_scheme_of_a_config_of_megabytes_is_checked_quickly(tmp_path):
    hybrids.save(tmp_path, "wrapped-moe-stacked")
    schemes = {
        f"model.language_model.layers.{layer_id}.mlp.experts.{expert_id}.{kind}_proj": {
            "quant_algo": "NVFP4",
            "group_size": 16,
        }
        for layer_id in range(40)
        for expert_id in range(256)
        for kind in ("gate", "up", "down")
    }
    set_quantization_config(tmp_path, mixed_precision(schemes))
    assert (tmp_path / "config.json").stat().st_size > 3e6
    start = time.process_time()
    assert describe_model(Checkpoint.find(str(tmp_path))).architecture.quant_group_size == 16
    assert time.process_time() - start < 3

    schemes["lm_head"] = {"quant_algo": "MXFP8"}
    set_quantization_config(tmp_path, mixed_precision(schemes))
    with pytest.raises(SetupError, match="'MXFP8' in lm_head"):
        describe_model(Checkpoint.find(str(tmp_path)))
