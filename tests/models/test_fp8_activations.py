"""FP8 arithmetic quantizes activations as compressed-tensors does, by the checkpoint's scheme.

These tests run the reference's FP8 arithmetic, with which the Triton kernels are compared in turn.
"""

import json
from types import SimpleNamespace

import pytest
import torch
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import forward_quantize

from splitflash.kernels.quantized import Fp8Activations, Quantized, WeightFormat, joined
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.reference.linear import round_to_fp8
from splitflash.models.quantization.parse import read_quantization_config
from tests.support import checkpoints, oracles
from tests.support.quantize import quantize_with_compressed_tensors
from tests.support.rig import Rig, random_prompt
from tests.support.spies import logits_of

STATIC_SCALE = 2**-8  # it clips values beyond 1.75
SCHEMES = {
    "FP8": Fp8Activations(scale=STATIC_SCALE),
    "FP8_DYNAMIC": Fp8Activations(),
    "FP8_BLOCK": Fp8Activations(group=128),
}


def rounded_by_the_library(x, preset):
    """`x` is `[batch, token, input]`."""
    arguments = preset_name_to_scheme(preset, ["Linear"]).input_activations
    module = SimpleNamespace(input_scale=torch.tensor([STATIC_SCALE]), quantization_status=None)
    return forward_quantize(module, x, "input", arguments)


def schemes_of(config):
    files = {"config.json": {"quantization_config": json.loads(json.dumps(config))}}
    checkpoint = SimpleNamespace(name="model", json=lambda name: files.get(name, {}))
    return read_quantization_config(checkpoint).fp8_activations


@pytest.mark.parametrize("preset", SCHEMES)
def test_activations_round_to_the_librarys_values(preset):
    torch.manual_seed(0)
    x = torch.randn(6, 384) * torch.tensor([1, 0, 1e-3, 50, 1, 1])[:, None]
    x[4, 200] = 900  # with groups, an outlier costs only its own group any precision
    actual = round_to_fp8(x, SCHEMES[preset])
    assert torch.equal(actual, rounded_by_the_library(x[None], preset)[0])


@pytest.mark.parametrize("preset", SCHEMES)
def test_logits_follow_a_model_whose_inputs_the_library_rounds(tmp_path, preset):
    shape = {"hidden_size": 256, "head_dim": 64, "intermediate_size": 384, "num_hidden_layers": 1}
    oracle = checkpoints.save_target(tmp_path / "plain", "qwen3", **shape)
    folder = tmp_path / preset
    weights = quantize_with_compressed_tensors(tmp_path / "plain", folder, preset)
    oracle.load_state_dict(weights, strict=False)
    modules = [name.removesuffix(".weight") for name in weights]
    if preset == "FP8":
        scales = {f"{module}.input_scale": torch.tensor([STATIC_SCALE]) for module in modules}
        checkpoints.add_tensors(folder, scales)
    prompt = random_prompt(8)
    weight_only = oracles.logits(oracle, prompt)
    for module in modules:
        oracle.get_submodule(module).register_forward_pre_hook(
            lambda _, inputs: rounded_by_the_library(*inputs, preset)
        )
    expected = oracles.logits(oracle, prompt)

    settings = {"model": str(folder), "prefill.replicas": 0, "kv_cache.max_tokens": 256}
    rig = Rig(settings | {"dtype": "float32"}, kernels=ReferenceKernels(fp8_activations=True))
    # A value near a tie may round to either code, so the logits need not be equal.
    error = (logits_of(rig, prompt) - expected).abs().mean()
    assert error < (weight_only - expected).abs().mean() / 4


@pytest.mark.parametrize(
    ("config", "strategy", "expected"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "block", SCHEMES["FP8_BLOCK"]),
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "tensor", Fp8Activations()),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "tensor", "static"),
        ({"quant_algo": "FP8"}, "tensor", "static"),
        ({"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "channel", Fp8Activations()),
        ({"quant_algo": "FP8_PB_WO"}, "block", None),
    ],
)
def test_the_other_libraries_schemes_are_read(config, strategy, expected):
    assert schemes_of(config).get(strategy) == expected


@pytest.mark.parametrize("change", [{"type": "int"}, {"symmetric": False}, {"group_size": 48}])
def test_a_scheme_without_a_kernel_is_weight_only_with_a_warning(change, caplog):
    group = json.loads(preset_name_to_scheme("FP8_BLOCK", ["Linear"]).model_dump_json())
    group["input_activations"] |= change
    config = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    assert schemes_of(config | {"config_groups": {"group_0": group}}) == {"block": None}
    assert "Activations are left unquantized" in caplog.text


def test_joined_weights_take_the_largest_static_scale():
    def join(*schemes):
        codes = torch.zeros(2, 16, dtype=torch.uint8)
        parts = [
            Quantized(codes, torch.ones(2), None, 0, WeightFormat.FP8, torch.float32, s)
            for s in schemes
        ]
        return joined(parts, torch.cat).activations

    assert join(Fp8Activations(scale=0.5), Fp8Activations(scale=0.1)) == Fp8Activations(scale=0.5)
    assert join(Fp8Activations(scale=0.5), None) is None
