"""Checks that the ops which work row by row give a token the same bits in any batch.

Products and attention are left out, since their order of summation depends on the batch.
Where an op includes a product, its matrices here only copy their input, which no order changes.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup
from splitflash.bench.gpu.family_ops import input_scaling_norm
from splitflash.bench.gpu.ops import random_norm
from splitflash.kernels.interface import Activation, MoEGate, ResidualWeights

_NUM_EXPERTS = 4


def check_row_ops(setup: CheckSetup) -> str:
    """Run each op on a batch, and on its last token alone."""
    torch.manual_seed(0)
    num_tokens, width = (18, 64) if setup.is_rehearsal else (300, 2880)
    x = setup.random(num_tokens, width, scale=3)
    ops = _row_ops(setup, width)
    for name, op in ops.items():
        if not torch.equal(op(x[-1:]), op(x)[-1:]):
            raise CheckError(f"{name} gives a token other bits in a batch than alone")
    return f"{len(ops)} ops give a token the same bits alone as among {num_tokens}"


def _row_ops(setup: CheckSetup, width: int) -> dict[str, Callable[[Tensor], Tensor]]:
    kernels = setup.kernels
    norm = input_scaling_norm(setup, width)
    q_norm = random_norm(setup, width // 2)
    k_norm = random_norm(setup, width // 4)
    with torch.device(setup.device):
        weights = ResidualWeights(*torch.rand(2, width))
        gate = MoEGate(top_k=3, normalized=True, expert_scales=torch.rand(_NUM_EXPERTS))
        identity = torch.eye(width, dtype=setup.dtype)
    gate_up = torch.cat([identity, identity.flip(0)])
    gelu = kernels.pack(gate_up, activation=Activation.GELU_TANH)
    gate_ups = kernels.pack_experts([gate_up] * _NUM_EXPERTS, activation=Activation.CLAMPED_SILU)
    downs = kernels.pack_experts([identity] * _NUM_EXPERTS, setup.random(_NUM_EXPERTS, width))

    def norm_qk(qkv: Tensor) -> Tensor:
        mean_squares = kernels.qk_mean_squares(qkv, len(q_norm.weight), len(k_norm.weight))
        return kernels.norm_qk(qkv, mean_squares, q_norm, k_norm)

    def experts(x: Tensor) -> Tensor:
        choices = kernels.route(x[:, :_NUM_EXPERTS].float().contiguous(), gate)
        return kernels.experts(x, choices, gate_ups, downs, 0, norm)

    return {
        "norm": lambda x: kernels.norm(x, norm),
        "add_residual": lambda x: kernels.add_residual(x, x.flip(1), norm, weights),
        "scale": lambda x: kernels.scale(x, 0.7, soft_cap=5.0),
        "an activation": lambda x: kernels.linear(x, gelu),
        "norm_qk": norm_qk,
        "the routing and sum of experts": experts,
    }
