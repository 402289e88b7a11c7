"""Whole INT8 and INT4 checkpoints compute what the weights that their libraries unpack do."""

import functools

import pytest
import torch
from safetensors.torch import save_file

from splitflash.errors import SetupError
from splitflash.transfer.nixl_agent import NixlTransport
from tests.support import checkpoints, hybrids, oracles
from tests.support.checkpoints import add_tensors, edited_copy
from tests.support.integer_formats import (
    BY_CHANNEL,
    BY_TENSOR,
    Awq,
    CompressedFloats,
    CompressedTensors,
    Gptq,
    compressed_config,
    quantize_in_place,
)
from tests.support.releases import by_single_experts, set_quantization_config
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of
from tests.support.weight_bytes import weight_bytes

# The model has a dense layer and one with experts. GPTQ packs only multiples of 32 outputs.
SHAPE = checkpoints.QWEN3_MOE | {
    "vocab_size": 288,
    "hidden_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "num_experts": 4,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 2,
    "attention_bias": True,
}
HYBRID_SHAPE = {
    "hidden_size": 128,
    "head_dim": 64,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 4,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 128,
}
PROMPT = random_prompt(40)
BACKENDS = ["reference", "auto"]


def uniform(stored_as, pattern="_proj$"):
    return stored_as.config, {pattern: stored_as}


MIXED = {
    "[qkv]_proj$": CompressedFloats("FP8_DYNAMIC"),
    "o_proj$": CompressedTensors(8, BY_CHANNEL, packed=False),
    "experts.*down_proj$": CompressedFloats("NVFP4"),
    "experts": CompressedTensors(4, 32, symmetric=False),
    "(gate|up)_proj$": CompressedTensors(8, 64),
    "lm_head": CompressedTensors(4, 128),
}
DYNAMIC = {"+:.*self_attn": {"bits": 8, "group_size": 32}, r"-:.*mlp\.down_proj": {}}
# Each is a config, and the formats by patterns of module names.
CHECKPOINTS = {
    "w8a8": uniform(CompressedTensors(8, BY_CHANNEL, packed=False)),
    "w8a8-static": uniform(CompressedTensors(8, BY_TENSOR, packed=False, static_inputs=True)),
    "w8a16": uniform(CompressedTensors(8, 128)),
    "w4a16": uniform(CompressedTensors(4, 128)),
    "w4a16-channel": uniform(CompressedTensors(4, BY_CHANNEL, symmetric=False)),
    "w4a16-asymmetric": uniform(CompressedTensors(4, 32, symmetric=False)),
    "mixed-precision": (compressed_config("mixed-precision", *MIXED.values()), MIXED),
    "gptq-int4": uniform(Gptq(4, 128), "_proj$|lm_head"),
    "gptq-int8": uniform(Gptq(8, BY_CHANNEL, symmetric=False)),
    "gptq-v2": uniform(Gptq(4, 32, symmetric=False, version="gptq_v2")),
    "gptq-dynamic": (
        Gptq(4, 128).config | {"dynamic": DYNAMIC},
        {"self_attn.*_proj$": Gptq(8, 32), "experts|(gate|up)_proj$": Gptq(4, 128)},
    ),
    "awq": uniform(Awq(128)),
}


@torch.no_grad()
def quantize_model(folder, model, config, format_by_pattern):
    """Replace the weights that are saved in the folder, and round the model's own to match."""
    weights = by_single_experts(model.state_dict())
    for weight in weights.values():
        weight.copy_(weight.bfloat16())
    tensors = quantize_in_place(weights, format_by_pattern)
    for name in tensors.keys() & weights.keys():  # what stays unquantized is published in 16 bits
        if tensors[name].dtype == torch.float32:
            tensors[name] = tensors[name].bfloat16()
    save_file(tensors, folder / "model.safetensors")
    set_quantization_config(folder, config)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Give a function from a checkpoint's name to its folder and to transformers' model of it."""

    @functools.cache
    def save(name):
        folder = tmp_path_factory.mktemp(name)
        model = checkpoints.save_target(folder, "qwen3_moe", **SHAPE)
        quantize_model(folder, model, *CHECKPOINTS[name])
        return folder, model

    return save


def settings(folder, backend="reference", **others):
    common = {"prefill.replicas": 0, "kv_cache.max_tokens": 256, "kernels.backend": backend}
    return {"model": str(folder), "dtype": "float32"} | common | others


def assert_two_ranks_match(folder, oracle, backend):
    ranks = {"prefill.replicas": 1, "decode.tensor_parallel": 2}
    with Rig(settings(folder, backend, **ranks), transport=NixlTransport) as rig:
        (result,) = rig.finish(rig.submit(PROMPT, 8, logprobs=0))
    assert result.tokens == oracles.greedy(oracle, PROMPT, 8)
    logits = oracles.logits(oracle, PROMPT + result.tokens[:-1])[len(PROMPT) - 1 :]
    expected = logits.log_softmax(dim=1)[range(8), result.tokens]
    actual = [entry.value for output in result.outputs for entry in output.logprobs]
    oracles.assert_logits_close(torch.tensor(actual), expected)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_logits_match_the_unpacked_weights(saved, name, backend):
    folder, oracle = saved(name)
    logits = logits_of(Rig(settings(folder, backend)), PROMPT)
    oracles.assert_logits_close(logits, oracles.logits(oracle, PROMPT))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", CHECKPOINTS)
def test_weights_stay_as_small_as_in_their_file(saved, name, backend):
    folder, _ = saved(name)
    rig = Rig(settings(folder, backend, dtype="bfloat16"))
    assert 0.85 < weight_bytes(rig) / (folder / "model.safetensors").stat().st_size < 1.15


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["w4a16-channel", "gptq-dynamic"])
def test_two_ranks_match_the_unpacked_weights(saved, name, backend, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    assert_two_ranks_match(*saved(name), backend)


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_ranks_split_the_fused_projections_of_a_hybrid(tmp_path, backend, monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    oracle = hybrids.save(tmp_path, "next", **HYBRID_SHAPE)
    quantize_model(tmp_path, oracle, *uniform(Awq(64), "_proj$|in_proj_(qkvz|ba)$"))
    assert_two_ranks_match(tmp_path, oracle, backend)


def test_a_sharding_that_would_split_the_largest_group_is_refused(saved):
    folder, _ = saved("gptq-dynamic")
    with pytest.raises(SetupError, match=r"128 inputs.*one of \[1, 2\]"):
        Rig(settings(folder, **{"decode.tensor_parallel": 4}))


def test_an_experts_bias_is_passed_over_only_if_it_is_zero(saved, tmp_path):
    edited_copy(saved("gptq-int4")[0], tmp_path)
    name = "model.layers.1.mlp.experts.2.down_proj.bias"
    add_tensors(tmp_path, {name: torch.ones(256)})
    with pytest.raises(AssertionError, match=f"Unread: {name}$"):
        Rig(settings(tmp_path))
