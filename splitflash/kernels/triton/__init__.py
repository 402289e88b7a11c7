"""The GPU back end. Plain products go to cuBLAS, and no op makes the host wait."""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.base import (
    AttentionMetadata,
    ExpertChoices,
    Matrix,
    MoEGate,
    Norm,
    Rotary,
    SlotState,
)
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.triton import attention, experts, layers, products, sampling
from splitflash.kernels.triton import scores as shaping
from splitflash.kernels.triton.launching import Gpu


class TritonKernels(ReferenceKernels):
    """The ops that only gather or copy rows are those of `reference`."""

    name = "triton"

    def __init__(self, gpu: Gpu | None = None) -> None:
        self._gpu = gpu or Gpu.current()

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        return layers.normalize(x, None, norm)[1]

    def add_norm(self, x: Tensor, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return layers.normalize(x, residual, norm)

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        y = _product(self.norm(x, norm) if norm else x, matrix, x.dtype)
        if matrix.gated:
            y = layers.gate(y)
        return y if residual is None else y.add_(residual)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return _product(x, matrix, torch.float32)

    def route(self, logits: Tensor, router: MoEGate) -> ExpertChoices:
        return (experts.route if router.groups == 1 else super().route)(logits, router)

    def experts(
        self, x: Tensor, routing: ExpertChoices, gate_up: Matrix, down: Matrix, first: int
    ) -> Tensor:
        return experts.mix(x, routing, gate_up, down, first)

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, batch: AttentionMetadata
    ) -> Tensor:
        return layers.rotate_and_store(qkv, rotary, cache[:, :, layer : layer + 1], batch)

    def store_layers(
        self, kv: Tensor, rotary: Rotary, cache: Tensor, batch: AttentionMetadata
    ) -> None:
        layers.rotate_and_store(kv, rotary, cache, batch)

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        batch: AttentionMetadata,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        return attention.attend(self._gpu, q, cache[:, :, layer], batch, causal, window)

    def apply_temperature(
        self, scores: Tensor, temperatures: Tensor, floors: Tensor | None
    ) -> None:
        shaping.apply_temperature(scores, temperatures, floors)

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        shaping.truncate(scores, top_k, top_p)

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        return sampling.draw(scores, seeds, counters, noisy, first_draft_position)

    def rejection_sample(
        self,
        picks: Tensor,
        scores: Tensor,
        drafts: Tensor,
        draft_scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        rejecting: Tensor,
    ) -> None:
        sampling.reject(picks, scores, drafts, draft_scores, seeds, counters, rejecting)

    def count_accepted(
        self, picks: Tensor, drafts: Tensor, slot_state: SlotState | None = None
    ) -> Tensor:
        return sampling.accept(picks, drafts, slot_state)

    def advance_slots(
        self, slot_state: SlotState, counts: Tensor, picks: Tensor | None = None
    ) -> None:
        sampling.advance(slot_state, counts, picks)


def _product(x: Tensor, matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if matrix.quantized:
        y = products.multiply(x, matrix, x.new_empty((len(x), len(matrix.data)), dtype=dtype))
    elif x.is_cuda and x.dtype != dtype:
        y = torch.mm(x, matrix.data.T, out_dtype=dtype)
    else:
        return F.linear(x, matrix.data, matrix.bias).to(dtype)
    return y if matrix.bias is None else y.add_(matrix.bias)
