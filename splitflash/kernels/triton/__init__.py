"""The GPU back end. Products go to cuBLAS, and no op makes the host wait."""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.base import Batch, Ledger, Matrix, Norm, Rotary
from splitflash.kernels.reference import ReferenceKernels
from splitflash.kernels.triton import attention, layers, sampling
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
        y = F.linear(x if norm is None else self.norm(x, norm), matrix.data, matrix.bias)
        if matrix.gated:
            y = layers.gate(y)
        return y if residual is None else y.add_(residual)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        if x.is_cuda and x.dtype != torch.float32 and matrix.bias is None:
            return torch.mm(x, matrix.data.T, out_dtype=torch.float32)
        return super().logits(x, matrix)

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, batch: Batch
    ) -> Tensor:
        return layers.rotate_and_store(qkv, rotary, cache[:, :, layer : layer + 1], batch)

    def store_layers(self, kv: Tensor, rotary: Rotary, cache: Tensor, batch: Batch) -> None:
        layers.rotate_and_store(kv, rotary, cache, batch)

    def attention(
        self, q: Tensor, cache: Tensor, layer: int, batch: Batch, causal: bool, window: int | None
    ) -> Tensor:
        return attention.attend(self._gpu, q, cache[:, :, layer], batch, causal, window)

    def temper(self, scores: Tensor, temperatures: Tensor, floors: Tensor | None) -> None:
        shaping.temper(scores, temperatures, floors)

    def truncate(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        shaping.truncate(scores, top_k, top_p)

    def draw(
        self, scores: Tensor, seeds: Tensor, counters: Tensor, noisy: Tensor, first_slot: int = 0
    ) -> Tensor:
        return sampling.draw(scores, seeds, counters, noisy, first_slot)

    def reject(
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

    def accept(self, picks: Tensor, drafts: Tensor, ledger: Ledger | None = None) -> Tensor:
        return sampling.accept(picks, drafts, ledger)

    def advance(self, ledger: Ledger, counts: Tensor, picks: Tensor | None = None) -> None:
        sampling.advance(ledger, counts, picks)
