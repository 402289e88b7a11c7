"""The setting `quantization` rounds a plain checkpoint as it loads."""

import copy
import shutil

import pytest

from splitflash.assembly.deployment import resolve_quantization
from splitflash.assembly.models import find_models
from splitflash.config.load import load_config
from splitflash.errors import SetupError
from splitflash.kernels.quantized import WeightFormat
from splitflash.kernels.rounding import quantize
from tests.support import hybrids
from tests.support.logprobs import check_against_transformers, lookup_settings
from tests.support.releases import set_quantization_config
from tests.support.rig import Rig, random_prompt

each_width = pytest.mark.parametrize("width", ["int8", "int4"])
PROMPTS = [random_prompt(length, seed=length) for length in (5, 30, 70)]
AGGREGATED = {"prefill.replicas": 0, "speculative.model": "none"}
KEPT_AS_THEY_ARE = ("mlp.gate.", "shared_expert_gate", "in_proj_a", "in_proj_b", "conv1d")


def rounded_copy(model, width):
    """Return a transformers model whose weights have the values that we should serve."""
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        if parameter.dim() < 2 or any(part in name for part in KEPT_AS_THEY_ARE):
            continue
        is_table = "embed_tokens" in name or "lm_head" in name
        weight_format = WeightFormat.INT8 if is_table else WeightFormat[width.upper()]
        rows = parameter.data.flatten(0, -2)
        rounded = quantize(rows, weight_format, for_int8_inputs=False).unpacked()
        parameter.data = rounded.view_as(parameter)
    return model


def answers(rig, *, together):
    if together:
        results = rig.finish(*[rig.submit(prompt, 20, logprobs=0) for prompt in PROMPTS])
    else:
        results = [rig.generate(prompt, 20, logprobs=0) for prompt in PROMPTS]
    return [
        (result.tokens, [entry.value for output in result.outputs for entry in output.logprobs])
        for result in results
    ]


@each_width
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_logprobs_match_transformers_with_the_rounded_weights(tiny, width, backend):
    settings = lookup_settings(tiny.model) | {"quantization": width, "kernels.backend": backend}
    check_against_transformers(Rig(settings), rounded_copy(tiny.target, width), PROMPTS[:2])


@pytest.mark.parametrize("variant", ["wrapped-moe-stacked", "next"])
def test_experts_and_delta_nets_are_rounded_but_not_their_gates(tmp_path, variant):
    model = hybrids.save(tmp_path, variant)
    rig = Rig(lookup_settings(tmp_path) | {"quantization": "int4"})
    check_against_transformers(rig, rounded_copy(model, "int4"), PROMPTS[:1])


@each_width
@pytest.mark.parametrize("family", ["dflash", "dspark", "eagle3", "draft_model", "mtp"])
def test_an_answer_is_the_same_under_any_load_topology_or_drafter(settings_for, family, width):
    settings = settings_for(family) | {"quantization": width, "dtype": "bfloat16"}
    expected = answers(Rig(settings | AGGREGATED), together=False)
    rig = Rig(settings | {"scheduler.prefill_chunk": 20}, threads=2)
    assert answers(rig, together=True) == expected
    assert any(count > 1 for result in rig.results.values() for count in result.trace)


@each_width
def test_quantized_draft_kv_crosses_the_hand_off_whole(tiny, width):
    settings = tiny.settings | {"quantization": width, "dtype": "bfloat16"}

    def accepted_counts(changes):
        rig = Rig(settings | changes)
        return [rig.generate(prompt, 40).trace for prompt in PROMPTS]

    aggregated = accepted_counts({"prefill.replicas": 0})
    assert accepted_counts({}) == aggregated
    assert accepted_counts({"transfer.draft_kv": "off"}) != aggregated


def test_activations_are_rounded_unless_that_is_switched_off(tiny):
    settings = tiny.settings | AGGREGATED | {"quantization": "int4", "dtype": "bfloat16"}
    rounded = answers(Rig(settings), together=True)
    unrounded = answers(Rig(settings | {"kernels.int8_activations": False}), together=True)
    for (_, rounded_logprobs), (_, logprobs) in zip(rounded, unrounded, strict=True):
        assert 0 < abs(rounded_logprobs[0] - logprobs[0]) < 0.2


def test_the_setting_must_suit_the_checkpoint(tiny, tmp_path):
    quantized = shutil.copytree(tiny.model, tmp_path / "fp8")
    set_quantization_config(quantized, {"quant_method": "fp8"})

    def resolved(model, name):
        config = load_config(flags=lookup_settings(model) | {"quantization": name})
        return resolve_quantization(config, find_models(config))

    assert resolved(tiny.model, "INT4") is WeightFormat.INT4
    assert resolved(tiny.model, "none") is None
    assert resolved(quantized, "compressed-tensors") is None
    with pytest.raises(SetupError, match=r"quantization=int4 is for a plain .* quantized already"):
        resolved(quantized, "int4")
    with pytest.raises(SetupError, match=r"quantization=awq .* is not quantized. Use int8"):
        resolved(tiny.model, "awq")


def test_another_tools_file_does_not_make_a_checkpoint_quantized(tiny, tmp_path):
    folder = shutil.copytree(tiny.model, tmp_path / "model")
    (folder / "quant_config.json").write_text('{"calibrated_on": "notes"}')
    assert Rig(lookup_settings(folder) | {"quantization": "int8"}).generate(PROMPTS[0], 2).tokens
