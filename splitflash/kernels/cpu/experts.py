"""A mixture of experts on the CPU (native/experts.h)."""

from collections.abc import Iterable

import torch
from torch import Tensor

from splitflash.kernels.cpu.fields import address, native, norm_fields, optional_address
from splitflash.kernels.cpu.packing import PackedExperts
from splitflash.kernels.cpu.runtime import CpuRuntime, not_recordable
from splitflash.kernels.interface import Activation, ExpertChoices, Matrix, MoEGate, Norm
from splitflash.kernels.quantized import Weight


class CpuExpertOps(CpuRuntime):
    @not_recordable
    def pack_experts(
        self,
        weights: Iterable[Weight],
        biases: Tensor | None = None,
        *,
        activation: Activation | None = None,
    ) -> Matrix:
        matrices = tuple(
            self._packer.pack(weight, None if biases is None else biases[i], activation=activation)
            for i, weight in enumerate(weights)
        )
        if len({(matrix.inputs, matrix.outputs, matrix.dtype) for matrix in matrices}) != 1:
            raise ValueError("experts must have one shape and dtype")
        return PackedExperts(
            data=torch.tensor([matrix.fields for matrix in matrices]),
            bias=None,
            inputs=matrices[0].inputs,
            outputs=matrices[0].outputs,
            activation=activation,
            matrices=matrices,
        )

    def route(self, logits: Tensor, gate: MoEGate) -> ExpertChoices:
        num_tokens, num_experts = logits.shape
        expert_ids = torch.empty(num_tokens, gate.top_k, dtype=torch.int64)
        shares = torch.empty(num_tokens, gate.top_k, dtype=torch.float32)
        self._recorder.launch(
            native.route,
            torch.float32,
            address(logits, torch.float32, num_tokens, num_experts),
            optional_address(gate.bias, torch.float32, num_experts),
            optional_address(gate.expert_scales, torch.float32, num_experts),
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

    def experts(
        self,
        x: Tensor,
        choices: ExpertChoices,
        gate_up: Matrix,
        down: Matrix,
        first_expert: int,
        output_norm: Norm | None = None,
        num_experts: int | None = None,
    ) -> Tensor:
        if not isinstance(gate_up, PackedExperts) or not isinstance(down, PackedExperts):
            raise ValueError("these matrices were not packed as experts by this back end")
        num_local_experts = len(down.matrices)
        if len(gate_up.matrices) != num_local_experts or gate_up.outputs != down.inputs:
            raise ValueError("the experts' two projections do not fit each other")
        dtype = self._packer.check(gate_up.matrices[0]).dtype
        if self._packer.check(down.matrices[0]).dtype is not dtype:
            raise ValueError("the experts' two projections differ in dtype")

        num_tokens, top_k = choices.ids.shape
        num_rows = num_tokens * top_k  # a row is one choice of one token
        expert_rows = torch.empty(num_rows, dtype=torch.int64)
        activations = torch.empty(num_rows, down.inputs, dtype=dtype)
        outputs = torch.empty(num_rows, down.outputs, dtype=dtype)
        out = torch.empty(num_tokens, down.outputs, dtype=dtype)
        self._recorder.launch(
            native.experts,
            dtype,
            gate_up.data.data_ptr(),
            down.data.data_ptr(),
            first_expert,
            num_local_experts,
            *norm_fields(output_norm, dtype, down.outputs),
            address(x, dtype, num_tokens, gate_up.inputs),
            address(choices.ids, torch.int64, num_tokens, top_k),
            address(choices.weights, torch.float32, num_tokens, top_k),
            num_tokens,
            top_k,
            expert_rows.data_ptr(),
            activations.data_ptr(),
            outputs.data_ptr(),
            out.data_ptr(),
        )
        return out
