"""Loads a rank's experts from any of the three layouts in which they are published.

single        experts.N.gate_proj, .up_proj and .down_proj, in any quantized format but MXFP4
stacked       experts.gate_up_proj and .down_proj, as [expert, outputs, inputs], gate first.
              They may be NVFP4.
interleaved   the same names as [expert, inputs, outputs] or in MXFP4, with a bias for each.
              The gate has the even outputs, and the up projection has the odd ones.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from splitflash.kernels.interface import Activation, Matrix
from splitflash.kernels.quantized import Quantized
from splitflash.models.spec import MoESpec
from splitflash.models.weights import Weights


class ExpertMatrices(NamedTuple):
    gate_up: Matrix
    down: Matrix


def load_experts(
    spec: MoESpec, weights: Weights, name: str, width: int, activation: Activation
) -> ExpertMatrices:
    """Load this rank's part of the module `name`. An expert's input and output are `width` wide."""
    if spec.has_interleaved_experts:
        return _load_interleaved(spec, weights, name, width, activation)
    if f"{name}.gate_up_proj" in weights:
        return _load_stacked(spec, weights, name, width, activation)
    return _load_single(spec, weights, name, width, activation)


def _load_single(
    spec: MoESpec, weights: Weights, name: str, width: int, activation: Activation
) -> ExpertMatrices:
    expert_ids = weights.tp_group.local_ids(spec.num_experts)
    gate, up, down = spec.gate_up_down_names
    size = spec.intermediate_size
    gate_up_projs = []
    down_projs = []
    for expert_id in range(spec.num_experts):
        expert = f"{name}.{expert_id}"
        if expert_id in expert_ids:
            gate_up_projs.append({f"{expert}.{gate}": size, f"{expert}.{up}": size})
            down_projs.append({f"{expert}.{down}": width})
        else:
            weights.skip(expert)  # another rank reads it
    return ExpertMatrices(
        gate_up=weights.expert_matrices(gate_up_projs, inputs=width, activation=activation),
        down=weights.expert_matrices(down_projs, inputs=size),
    )


def _load_stacked(
    spec: MoESpec, weights: Weights, name: str, width: int, activation: Activation
) -> ExpertMatrices:
    expert_ids = weights.tp_group.local_ids(spec.num_experts)
    gate_up_shape = (spec.num_experts, 2 * spec.intermediate_size, width)
    down_shape = (spec.num_experts, width, spec.intermediate_size)
    gate_ups = weights.stacked_experts(f"{name}.gate_up_proj", gate_up_shape, expert_ids)
    downs = weights.stacked_experts(f"{name}.down_proj", down_shape, expert_ids)
    return ExpertMatrices(
        gate_up=weights.kernels.pack_experts(gate_ups, activation=activation),
        down=weights.kernels.pack_experts(downs),
    )


def _load_interleaved(
    spec: MoESpec, weights: Weights, name: str, width: int, activation: Activation
) -> ExpertMatrices:
    expert_ids = weights.tp_group.local_ids(spec.num_experts)
    gate_up_shape = (spec.num_experts, 2 * spec.intermediate_size, width)
    down_shape = (spec.num_experts, width, spec.intermediate_size)
    interleaved = weights.stacked_experts(
        f"{name}.gate_up_proj", gate_up_shape, expert_ids, is_transposed=True
    )
    downs = weights.stacked_experts(f"{name}.down_proj", down_shape, expert_ids, is_transposed=True)
    gate_ups = (
        weight.map(_gate_first) if isinstance(weight, Quantized) else _gate_first(weight)
        for weight in interleaved
    )

    all_gate_up_biases = weights.tensor(f"{name}.gate_up_proj_bias", *gate_up_shape[:2])
    all_down_biases = weights.tensor(f"{name}.down_proj_bias", *down_shape[:2])
    gate_up_biases = torch.stack([_gate_first(all_gate_up_biases[i]) for i in expert_ids])
    down_biases = torch.stack([all_down_biases[i] for i in expert_ids])
    return ExpertMatrices(
        gate_up=weights.kernels.pack_experts(gate_ups, gate_up_biases, activation=activation),
        down=weights.kernels.pack_experts(downs, down_biases),
    )


def _gate_first(rows: Tensor) -> Tensor:
    """Put the even rows before the odd ones."""
    return torch.cat([rows[0::2], rows[1::2]])
