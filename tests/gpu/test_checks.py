"""Each check of the GPU check's `kernels` and `steps` fails on its fault, and the others pass."""

import math
from dataclasses import replace

import pytest
import torch

from splitflash.bench.gpu.checks import checks_by_name
from splitflash.kernels.interface import Activation
from splitflash.kernels.quantized import Quantized, WeightFormat
from splitflash.kernels.reference import ReferenceKernels
from tests.gpu.faults import (
    GraphsKeepStaleInputs,
    WrappedKernels,
    failing_checks,
    native_setup,
    slightly_too_large,
)
from tests.gpu.rehearse import rehearsal_setup
from tests.support.fake_accelerator import AcceleratorMisuseError, FakeAccelerator

# The `kernels` part.


def shares_slightly_too_large(route, *args):
    choices = route(*args)
    return choices._replace(weights=choices.weights * 1.001)


def first_norm_for_every_layer(store_kv_all_layers, kv, rotary, *args):
    weight = rotary.k_norm.weight
    k_norm = replace(rotary.k_norm, weight=weight[:1].repeat(len(weight), 1))
    store_kv_all_layers(kv, replace(rotary, k_norm=k_norm), *args)


def values_not_normed(store_kv_all_layers, kv, rotary, *args):
    store_kv_all_layers(kv, replace(rotary, v_norm=None), *args)


def window_one_too_wide(attention, queries, cache, layer, metadata, options):
    wider = None if options.window is None else options.window + 1
    return attention(queries, cache, layer, metadata, replace(options, window=wider))


def sinks_counted_twice(attention, queries, cache, layer, metadata, options):
    doubled = None if options.sinks is None else options.sinks + math.log(2)
    return attention(queries, cache, layer, metadata, replace(options, sinks=doubled))


def silu_for_gelu(linear, x, matrix, *args, **kwargs):
    if matrix.activation is Activation.GELU_TANH:
        matrix = replace(matrix, activation=Activation.SILU)
    return linear(x, matrix, *args, **kwargs)


def scales_in_the_range_of_float16(pack, weight, *args, **kwargs):
    if isinstance(weight, Quantized) and weight.format is WeightFormat.MXFP4:
        weight = replace(weight, scales=weight.scales.clamp(127 - 24, 127 + 15))
    return pack(weight, *args, **kwargs)


def scales_rounded_to_float16(pack, weight, *args, **kwargs):
    if isinstance(weight, Quantized) and weight.kind.has_zero_points:
        weight = replace(weight, scales=weight.scales.half())
    return pack(weight, *args, **kwargs)


def zero_points_ignored(pack_experts, weights, *args, **kwargs):
    weights = [
        replace(weight, zero_points=None) if isinstance(weight, Quantized) else weight
        for weight in weights
    ]
    return pack_experts(weights, *args, **kwargs)


def weight_after_the_norm(add_residual, x, residual, norm=None, weights=None):
    return add_residual(x, residual, norm and replace(norm, scales_input=False), weights)


def cap_ignored(scale, x, factor, soft_cap=None):
    return scale(x, factor)


def last_bit_depends_on_the_batch(scale, x, *args, **kwargs):
    y = scale(x, *args, **kwargs)
    return y if len(x) == 1 else y.nextafter(y * 2)


def keys_measured_with_values(qk_mean_squares, qkv, q_width, k_width):
    return qk_mean_squares(qkv, q_width, 2 * k_width)


def expert_scales_ignored(route, logits, gate):
    return route(logits, replace(gate, expert_scales=None))


def biases_of_the_next_expert(pack_experts, weights, biases=None, **kwargs):
    return pack_experts(weights, None if biases is None else biases.roll(1, 0), **kwargs)


def outputs_not_normed(experts, x, choices, gate_up, down, first_expert, output_norm=None):
    return experts(x, choices, gate_up, down, first_expert)


def offsets_wrap_at_32_bits(rope_store, qkv, rotary, cache, layer, metadata):
    page_size = cache.shape[-2]
    num_reachable_tokens = 2**31 // cache.stride(0) * page_size
    metadata = replace(metadata, slot_mapping=metadata.slot_mapping % num_reachable_tokens)
    return rope_store(qkv, rotary, cache, layer, metadata)


def one_draft_too_few(apply_pending_inputs, num_tokens, *args):
    apply_pending_inputs((num_tokens - 1).clamp(min=0), *args)


def state_offsets_wrap_at_32_bits(gated_delta_rule, qkvz, ba, rule, caches, layer):
    num_reachable_pages = 2**31 // caches.states.stride(0)
    metadata = caches.metadata
    metadata = replace(metadata, slot_mapping=metadata.slot_mapping % num_reachable_pages)
    return gated_delta_rule(qkvz, ba, rule, caches._replace(metadata=metadata), layer)


def top_p_ignored(apply_top_k_top_p, scores, top_k, top_p):
    apply_top_k_top_p(scores, top_k, torch.ones_like(top_p))


def noise_of_another_stream(rejection_sample, *args):
    *tensors, counters, uses_rejection = args
    rejection_sample(*tensors, counters + 1, uses_rejection)


def biases_ignored(apply_constraints, logits, state, *args):
    state.has_bias.zero_()
    apply_constraints(logits, state, *args)


def ranks_start_at_zero(gather_logprobs, *args, **kwargs):
    logprobs = gather_logprobs(*args, **kwargs)
    return logprobs._replace(ranks=logprobs.ranks - 1)


# Each of these is an op, a fault in it, and the checks that must find the fault.
OP_FAULTS = [
    ("norm", slightly_too_large, {"norms"}),
    (
        "linear",
        slightly_too_large,
        {"products", "quantized products", "activations", "mxfp4 range", "integer range"},
    ),
    ("linear", silu_for_gelu, {"activations"}),
    ("pack", scales_in_the_range_of_float16, {"mxfp4 range"}),
    ("pack", scales_rounded_to_float16, {"integer range"}),
    ("embed", slightly_too_large, {"integer table"}),
    ("pack_experts", zero_points_ignored, {"experts"}),
    ("add_residual", weight_after_the_norm, {"residual sums"}),
    ("scale", cap_ignored, {"scales"}),
    ("scale", last_bit_depends_on_the_batch, {"batch invariance"}),
    ("sigmoid_gate", slightly_too_large, {"sigmoid gates"}),
    ("route", shares_slightly_too_large, {"routing", "expert scales"}),
    ("route", expert_scales_ignored, {"expert scales"}),
    ("experts", slightly_too_large, {"experts", "expert biases and norms"}),
    ("experts", outputs_not_normed, {"expert biases and norms"}),
    ("pack_experts", biases_of_the_next_expert, {"expert biases and norms"}),
    ("qk_mean_squares", keys_measured_with_values, {"norms across heads"}),
    ("store_kv_all_layers", first_norm_for_every_layer, {"stores", "value norms"}),
    ("store_kv_all_layers", values_not_normed, {"value norms"}),
    ("attention", window_one_too_wide, {"attention", "scales and sinks"}),
    ("attention", sinks_counted_twice, {"scales and sinks"}),
    ("rope_store", offsets_wrap_at_32_bits, {"far pages"}),
    ("apply_pending_inputs", one_draft_too_few, {"delta net", "pending inputs"}),
    ("gated_delta_rule", state_offsets_wrap_at_32_bits, {"far states"}),
    ("apply_top_k_top_p", top_p_ignored, {"shaping"}),
    ("rejection_sample", noise_of_another_stream, {"verification"}),
    ("apply_constraints", biases_ignored, {"constraints"}),
    ("gather_logprobs", ranks_start_at_zero, {"logprobs"}),
]


@pytest.mark.parametrize(
    ("op_name", "fault", "expected"),
    [pytest.param(*case, id=f"{case[0]}-{case[1].__name__}") for case in OP_FAULTS],
)
def test_a_wrong_op_fails_its_own_checks_and_no_other(op_name, fault, expected):
    setup = rehearsal_setup(WrappedKernels(ReferenceKernels(), op_name, fault))
    assert failing_checks("kernels", setup) == expected


def test_every_kernel_check_has_a_fault_that_it_must_find():
    checks = checks_by_name("kernels", rehearsal_setup(ReferenceKernels()))
    assert set(checks) == {name for _, _, names in OP_FAULTS for name in names}


# The `steps` part.

WITH_EVERY_FAST_PATH = {
    "overlap on against off",
    "window pool against full",
    "hybrid against plain",
}


@pytest.fixture
def setup():
    return native_setup()


class SideStreamNeverRuns(FakeAccelerator):
    def run_on_side_stream(self, work):
        return lambda: None


def test_stale_inputs_fail_the_checks_that_have_graphs(setup):
    setup = replace(setup, open_device=GraphsKeepStaleInputs)
    expected = {"graphs against eager", "as served", *WITH_EVERY_FAST_PATH}
    assert failing_checks("steps", setup) == expected


def test_a_lost_store_fails_the_comparisons_that_have_a_side_stream(setup):
    setup = replace(setup, open_device=SideStreamNeverRuns)
    assert failing_checks("steps", setup) == {"fast paths against plain", *WITH_EVERY_FAST_PATH}


def test_a_lost_commit_fails_the_comparisons_that_fold_it(setup):
    def without_commit(count_new_tokens, token_ids, draft_token_ids, slot_state=None):
        return count_new_tokens(token_ids, draft_token_ids)

    setup = replace(
        setup, kernels=WrappedKernels(setup.kernels, "count_new_tokens", without_commit)
    )
    assert failing_checks("steps", setup) == {"fast paths against plain", *WITH_EVERY_FAST_PATH}


def test_reading_freed_pages_fails_only_the_window_pool(setup):
    def without_window(attention, queries, cache, layer, metadata, options):
        return attention(queries, cache, layer, metadata, replace(options, window=None))

    setup = replace(setup, kernels=WrappedKernels(setup.kernels, "attention", without_window))
    assert failing_checks("steps", setup) == {"window pool against full"}


def test_a_lost_bias_fails_only_the_engine_as_served(setup):
    def without_large_scores(sample, scores, *args):
        return sample(scores.masked_fill(scores > 50, -50), *args)

    setup = replace(setup, kernels=WrappedKernels(setup.kernels, "sample", without_large_scores))
    assert failing_checks("steps", setup) == {"as served"}


def test_a_wait_inside_an_eager_step_fails(setup):
    def after_a_read(sample, scores, *args):
        scores.tolist()
        return sample(scores, *args)

    setup = replace(setup, kernels=WrappedKernels(setup.kernels, "sample", after_a_read))
    with pytest.raises(AcceleratorMisuseError, match="the host reads a tensor"):
        checks_by_name("steps", setup)["fast paths against plain"]()


def test_a_wait_in_the_commit_of_recurrent_state_fails(setup):
    def after_a_read(apply_pending_inputs, num_tokens, *args):
        num_tokens.tolist()
        apply_pending_inputs(num_tokens, *args)

    kernels = WrappedKernels(setup.kernels, "apply_pending_inputs", after_a_read)
    with pytest.raises(AcceleratorMisuseError, match="the host reads a tensor"):
        checks_by_name("steps", replace(setup, kernels=kernels))["hybrid against plain"]()
