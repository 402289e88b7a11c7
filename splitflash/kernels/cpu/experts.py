"""A mixture of experts on the CPU (native/experts.h)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from splitflash.kernels.composed import ComposedExpertOps
from splitflash.kernels.cpu.fields import NULL, address, native
from splitflash.kernels.cpu.packing import PackedExperts
from splitflash.kernels.cpu.runtime import CpuRuntime, not_recordable
from splitflash.kernels.interface import ExpertChoices, Matrix, MoEGate
from splitflash.kernels.quantized import Weight


class CpuExpertOps(CpuRuntime, ComposedExpertOps):
    @not_recordable
    def pack_experts(self, weights: Iterable[Weight], *, gated: bool = False) -> Matrix:
        matrices = tuple(self._packer.pack(weight, gated=gated) for weight in weights)
        if len({(matrix.inputs, matrix.outputs, matrix.dtype) for matrix in matrices}) != 1:
            raise ValueError("experts must have one shape and dtype")
        return PackedExperts(
            data=torch.tensor([matrix.fields for matrix in matrices]),
            bias=None,
            inputs=matrices[0].inputs,
            outputs=matrices[0].outputs,
            gated=gated,
            matrices=matrices,
        )

    @not_recordable
    def route(self, logits: Tensor, gate: MoEGate) -> ExpertChoices:
        num_tokens, num_experts = logits.shape
        expert_ids = torch.empty(num_tokens, gate.top_k, dtype=torch.int64)
        shares = torch.empty(num_tokens, gate.top_k, dtype=torch.float32)
        self._recorder.launch(
            native.route,
            torch.float32,
            address(logits, torch.float32, num_tokens, num_experts),
            NULL if gate.bias is None else address(gate.bias, torch.float32, num_experts),
            num_tokens,
            num_experts,
            gate.top_k,
            gate.num_groups,
            gate.num_groups_chosen,
            gate.normalized,
            gate.scale,
            expert_ids.data_ptr(),
            shares.data_ptr(),
        )
        return ExpertChoices(expert_ids, shares)

    experts = not_recordable(ComposedExpertOps.experts)

    def grouped_linear(self, x: Tensor, matrix: Matrix, expert_ids: Tensor) -> Tensor:
        num_tokens, num_choices = expert_ids.shape
        num_rows = num_tokens * num_choices
        if not isinstance(matrix, PackedExperts) or len(x) not in (num_tokens, num_rows):
            raise ValueError("this needs experts, and a row for each token or for each choice")
        fan_out = 1 if len(x) == num_rows else num_choices  # rows of the result for each of `x`
        dtype = self._packer.check(matrix.matrices[0]).dtype
        out = torch.zeros(num_tokens, num_choices, matrix.outputs, dtype=dtype)
        scratch = torch.empty(num_rows, dtype=torch.int64)
        self._recorder.launch(
            native.grouped_linear,
            dtype,
            matrix.data.data_ptr(),
            len(matrix.matrices),
            address(expert_ids, torch.int64, num_tokens, num_choices),
            num_rows,
            fan_out,
            address(x, dtype, len(x), matrix.inputs),
            out.data_ptr(),
            scratch.data_ptr(),
        )
        return out
