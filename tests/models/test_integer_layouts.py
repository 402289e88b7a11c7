"""One INT8 or INT4 module is read as its library unpacks it, in any slice, or refused by name."""

import json

import pytest
import torch
from safetensors.torch import save_file

from splitflash.errors import SetupError
from splitflash.kernels.quantized import WeightFormat
from splitflash.kernels.reference import ReferenceKernels
from splitflash.models.checkpoint import Checkpoint
from splitflash.models.quantization.parse import read_quantization_config
from splitflash.models.weights import Shard, Weights
from tests.support.integer_formats import (
    BY_CHANNEL,
    BY_TENSOR,
    Awq,
    CompressedTensors,
    Gptq,
    quantize_in_place,
)

NUM_OUTPUTS = 64
NUM_INPUTS = 192
GPTQ = Gptq(4, 64)
GPTQ_ASYMMETRIC = Gptq(4, 64, symmetric=False)
AWQ = Awq(64)
W4A16 = CompressedTensors(4, 64)
W4A16_ASYMMETRIC = CompressedTensors(4, 64, symmetric=False)
AUTO_ROUND = {"quant_method": "auto-round", "bits": 4, "group_size": 64, "data_type": "int"}
FORMATS = [
    *(
        CompressedTensors(bits, group_size, symmetric, packed)
        for bits in (4, 8)
        for group_size in (BY_TENSOR, BY_CHANNEL, 32)
        for symmetric in (True, False)
        for packed in (True, False)
    ),
    *(
        Gptq(bits, group_size, symmetric, version)
        for bits in (4, 8)
        for group_size in (BY_CHANNEL, 32, 128)  # the second group of 128 is short
        for symmetric in (True, False)
        for version in ("gptq", "gptq_v2")
    ),
    *(Awq(group_size, symmetric) for group_size in (BY_CHANNEL, 32) for symmetric in (True, False)),
]


def quantize(**format_by_module):
    """Return random modules' stored tensors, and the weight that they mean when stacked."""
    torch.manual_seed(0)
    shape = (NUM_OUTPUTS, NUM_INPUTS)
    # The mean is not 0, so that even a whole tensor's zero point is not the middle code.
    weights = {f"{name}.weight": torch.randn(shape) + 1 for name in format_by_module}
    tensors = quantize_in_place(weights, format_by_module)
    return tensors, torch.cat(list(weights.values()))


def open_weights(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    save_file(tensors, folder / "model.safetensors")
    return Weights(Checkpoint.find(str(folder)), ReferenceKernels(), torch.float32, "cpu")


def load(folder, config, tensors, modules=("proj",)):
    weights = open_weights(folder, config, tensors)
    matrix = weights.matrix(dict.fromkeys(modules, NUM_OUTPUTS), NUM_INPUTS)
    weights.warn_of_unread_tensors()
    return matrix.quantized


def parse(folder, config):
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return read_quantization_config(Checkpoint.find(str(folder)))


def with_weights(config, **changes):
    group = config["config_groups"]["group_0"]
    return config | {"config_groups": {"group_0": group | {"weights": group["weights"] | changes}}}


@pytest.mark.parametrize("stored_as", FORMATS, ids=str)
def test_any_slice_equals_what_the_library_unpacks(tmp_path, stored_as):
    tensors, expected = quantize(proj=stored_as)
    whole = load(tmp_path, stored_as.config, tensors)
    assert torch.equal(whole.unpacked(), expected)
    assert (whole.zero_points is None) == stored_as.symmetric

    # Runs of outputs start and end inside a word. Inputs are cut as finely as the config allows.
    unit = parse(tmp_path, stored_as.config).group_size
    assert unit == max(stored_as.group_size, 8 // stored_as.bits)
    runs = [slice(35, 53), slice(3, 4)]
    weights = open_weights(tmp_path, stored_as.config, tensors)
    for inputs in (slice(0, unit), slice(unit, NUM_INPUTS)):
        outputs = {"proj": [Shard(NUM_OUTPUTS, run) for run in runs]}
        part = weights.matrix(outputs, Shard(NUM_INPUTS, inputs)).quantized
        assert torch.equal(part.unpacked(), torch.cat([expected[run, inputs] for run in runs]))


@pytest.mark.parametrize(
    ("stored", "held"), [(torch.float16, torch.float16), (torch.bfloat16, torch.float32)]
)
def test_scales_keep_their_values_in_a_dtype_of_the_kernels(tmp_path, stored, held):
    stored_as = CompressedTensors(4, 64, scale_dtype=stored)
    weight = load(tmp_path, stored_as.config, quantize(proj=stored_as)[0])
    assert (weight.format, weight.group, weight.scales.dtype) == (WeightFormat.INT4, 64, held)


def test_a_symmetric_module_keeps_zero_points_beside_one_that_needs_them(tmp_path):
    tensors, expected = quantize(gate=GPTQ, up=GPTQ_ASYMMETRIC)
    weight = load(tmp_path, GPTQ.config, tensors, modules=("gate", "up"))
    assert torch.equal(weight.unpacked(), expected)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_zero_point_of_0_in_gptq_borrows_from_its_neighbour(tmp_path, bits):
    """GPTQModel stores it so. auto-round, our oracle, cannot write one."""
    stored_as = Gptq(bits, 64, symmetric=False)
    tensors, _ = quantize(proj=stored_as)
    num_fields = 32 // bits
    zero_points = [0, 5, *[1] * (num_fields - 2)]
    stored = sum((value - 1) << bits * field for field, value in enumerate(zero_points))
    tensors["proj.qzeros"][0, 0] = stored
    weight = load(tmp_path, stored_as.config, tensors)
    assert weight.zero_points[:num_fields, 0].tolist() == zero_points


def test_the_zeros_that_older_compressed_tensors_saved_are_dropped(tmp_path):
    tensors, expected = quantize(proj=W4A16)
    tensors["proj.weight_zero_point"] = torch.zeros(NUM_OUTPUTS, 3, dtype=torch.int8)
    weight = load(tmp_path, W4A16.config, tensors)
    assert weight.zero_points is None
    assert torch.equal(weight.unpacked(), expected)


@pytest.mark.parametrize(
    ("stored_as", "config"),
    [
        (GPTQ, GPTQ.config | {"desc_act": True, "static_groups": True}),
        (Gptq(4, BY_CHANNEL), GPTQ.config | {"desc_act": True, "group_size": -1}),
        (GPTQ_ASYMMETRIC, {"quant_method": "gptq", "bits": 4, "group_size": 64}),
        (
            Gptq(4, 64, False, "gptq_v2"),
            GPTQ.config | {"checkpoint_format": None, "format": "gptq_v2"},
        ),
        (Gptq(8, 32), GPTQ.config | {"dynamic": {"+:proj": {"bits": 8, "group_size": 32}}}),
        (GPTQ, GPTQ.config | {"dynamic": {"-:other": {"bits": 2}}}),
        (AWQ, AWQ.config | {"version": "GEMM", "backend": "autoawq"}),
        (W4A16, with_weights(W4A16.config, actorder="weight")),
        (GPTQ_ASYMMETRIC, AUTO_ROUND | {"packing_format": "auto_round:auto_gptq"}),
        (Gptq(4, 64, False, "gptq_v2"), AUTO_ROUND | {"packing_format": "auto_round"}),
        (AWQ, AUTO_ROUND | {"packing_format": "auto_round:auto_awq"}),
        (Gptq(8, 64), AUTO_ROUND | {"extra_config": {"proj": {"bits": 8}, "gate": {"bits": 16}}}),
    ],
)
def test_other_configs_of_a_layout_mean_the_same(tmp_path, stored_as, config):
    tensors, expected = quantize(proj=stored_as)
    assert torch.equal(load(tmp_path, config, tensors).unpacked(), expected)


@pytest.mark.parametrize(
    ("stored_as", "config_file", "config", "weight_file"),
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 64, "desc_act": False}, "model"),
        (GPTQ, "quantize_config.json", GPTQ.config, "gptq_model-4bit-64g"),
        (GPTQ, "quantize_config.json", GPTQ.config | {"model_file_base_name": "mine"}, "mine"),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "model"),
    ],
)
def test_an_older_checkpoint_is_read_by_its_separate_config(
    tmp_path, stored_as, config_file, config, weight_file
):
    tensors, expected = quantize(proj=stored_as)
    with pytest.raises(SetupError, match=r"proj is quantized, but .* no quantization_config"):
        load(tmp_path, None, tensors)

    (tmp_path / config_file).write_text(json.dumps(config))
    (tmp_path / "model.safetensors").rename(tmp_path / f"{weight_file}.safetensors")
    weights = Weights(Checkpoint.find(str(tmp_path)), ReferenceKernels(), torch.float32, "cpu")
    matrix = weights.matrix({"proj": NUM_OUTPUTS}, NUM_INPUTS)
    assert torch.equal(matrix.quantized.unpacked(), expected)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (GPTQ.config | {"desc_act": True}, "GPTQ's desc_act"),
        (GPTQ.config | {"bits": 3}, "GPTQ's bits 3"),
        (GPTQ.config | {"group_size": 16}, "GPTQ's group_size 16"),
        (GPTQ.config | {"group_size": 96}, "GPTQ's group_size 96"),
        (GPTQ.config | {"group_size": "128"}, "GPTQ's group_size '128'"),
        (GPTQ.config | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ.config | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ.config | {"pack_dtype": "int16"}, "pack_dtype 'int16'"),
        (GPTQ.config | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ.config | {"dynamic": {"+:mlp": {"bits": 2}}}, r"in \+:mlp, with bits 2"),
        (GPTQ.config | {"dynamic": {"mlp": {"desc_act": True}}}, "in mlp, with desc_act"),
        (AWQ.config | {"version": "GEMV"}, "AWQ's version 'gemv'"),
        (AWQ.config | {"format": "marlin"}, "AWQ's format 'marlin'"),
        (AWQ.config | {"backend": "llm-awq"}, "llm-awq"),
        (AWQ.config | {"bits": 8}, "AWQ's bits 8"),
        (AUTO_ROUND | {"packing_format": "auto_round:mlx"}, "packing_format 'auto_round:mlx'"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, "data_type 'mx_fp'"),
        (AUTO_ROUND | {"act_bits": 8}, "act_bits 8"),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (AUTO_ROUND | {"extra_config": {"lm_head": {"bits": 3}}}, "in lm_head, with bits 3"),
        (with_weights(W4A16.config, actorder="group"), "actorder 'group'"),
        (with_weights(W4A16.config, num_bits=2), "int2"),
        (with_weights(W4A16.config, group_size=16), "group_size 16"),
        (with_weights(W4A16.config, strategy="block"), "strategy 'block'"),
        ({"quant_method": "exl2"}, "exl2"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
    ],
)
def test_another_scheme_is_refused_by_name_from_its_config(tmp_path, config, named):
    with pytest.raises(SetupError, match=f"is quantized with .*{named}.*, which is not supported"):
        parse(tmp_path, config)


SHUFFLED = torch.arange(NUM_INPUTS, dtype=torch.int32) % 3


@pytest.mark.parametrize(
    ("stored_as", "suffix", "tensor", "problem"),
    [
        (GPTQ, "g_idx", SHUFFLED, "shuffles the inputs"),
        (W4A16, "weight_g_idx", SHUFFLED, "shuffles the inputs"),
        (GPTQ, "scales", torch.ones(6, NUM_OUTPUTS), "fits no group size"),
        (GPTQ, "scales", torch.ones(3, NUM_OUTPUTS, dtype=torch.int32), "is torch.int32"),
        (GPTQ, "qweight", torch.ones(48, NUM_OUTPUTS, dtype=torch.int32), r"implies \[24, 64\]"),
        (GPTQ, "qzeros", torch.ones(3, 16, dtype=torch.int32), r"implies \[3, 8\]"),
        (GPTQ, "qzeros", None, ""),
        (AWQ, "qweight", torch.ones(NUM_INPUTS, 8, dtype=torch.int16), "is torch.int16"),
        (W4A16, "weight_shape", torch.tensor([64, 190]), r"implies \[64, 192\]"),
        (W4A16_ASYMMETRIC, "weight_zero_point", torch.ones(NUM_OUTPUTS, 3), "is torch.float32"),
        (W4A16_ASYMMETRIC, "weight_zero_point", None, ""),
    ],
)
def test_a_tensor_that_we_would_misread_is_named(tmp_path, stored_as, suffix, tensor, problem):
    tensors, _ = quantize(proj=stored_as)
    tensors[f"proj.{suffix}"] = tensor
    if tensor is None:
        del tensors[f"proj.{suffix}"]
    with pytest.raises(SetupError, match=f"proj.{suffix}.*{problem}"):
        load(tmp_path, stored_as.config, tensors)


@pytest.mark.parametrize(
    ("stored_as", "stack"),
    [
        (W4A16, "gate_up_proj.weight_packed"),
        (W4A16, "down_proj_packed"),
        (GPTQ, "down_proj.qweight"),
    ],
)
def test_a_packed_stack_of_experts_is_refused_by_name(tmp_path, stored_as, stack):
    tensors = {f"mlp.experts.{stack}": torch.ones(2, 8, 8, dtype=torch.int32)}
    with pytest.raises(SetupError, match=f"{stack} belongs to a stack of experts"):
        open_weights(tmp_path, stored_as.config, tensors)


def test_a_head_is_not_taken_for_a_copy_of_a_packed_embedding(tmp_path):
    tensors, unpacked = quantize(embedding=W4A16)
    weights = open_weights(tmp_path, W4A16.config, tensors | {"head.weight": unpacked + 1})
    weights.matrix({"embedding": NUM_OUTPUTS}, NUM_INPUTS)
    weights.skip_if_copy("head", original="embedding")
    with pytest.raises(AssertionError, match=r"Unread: head.weight$"):
        weights.warn_of_unread_tensors()
