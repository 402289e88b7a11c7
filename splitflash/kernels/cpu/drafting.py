"""The drafters' ops on the CPU (native/drafting.h)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.kernels.cpu.fields import NULL, PerTokenPaging, address, native
from splitflash.kernels.cpu.runtime import CpuRuntime
from splitflash.kernels.interface import UNLISTED_LOGIT, AttentionMetadata, Matrix, Shortlist


class CpuDraftingOps(CpuRuntime, ABC):
    @abstractmethod
    def logits(self, x: Tensor, matrix: Matrix) -> Tensor: ...

    def concat_columns(self, parts: Sequence[Tensor]) -> Tensor:
        num_tokens = parts[0].shape[0]
        dtype = parts[0].dtype
        widths = [part.shape[1] for part in parts]
        out_width = sum(widths)
        out = torch.empty(num_tokens, out_width, dtype=dtype)
        destination = out.data_ptr()
        for part, width in zip(parts, widths, strict=True):
            source = address(part, dtype, num_tokens, width)
            self._recorder.launch(
                native.copy_columns, dtype, source, num_tokens, width, out_width, destination
            )
            destination += width * dtype.itemsize
        return out

    def store_hidden_states(
        self, states: Tensor, cache: Tensor, metadata: AttentionMetadata
    ) -> Tensor:
        paging = self._pagings.get(PerTokenPaging, cache, metadata)
        width = states.shape[1]
        out = torch.empty(paging.num_tokens, width, dtype=paging.dtype)
        self._recorder.launch(
            native.store_hidden_states,
            paging.dtype,
            *paging.fields,
            address(states, paging.dtype, paging.num_tokens, width),
            width,
            out.data_ptr(),
        )
        return out

    def load_hidden_states(self, width: int, cache: Tensor, metadata: AttentionMetadata) -> Tensor:
        paging = self._pagings.get(PerTokenPaging, cache, metadata)
        out = torch.empty(paging.num_seqs, width, dtype=paging.dtype)
        self._recorder.launch(
            native.load_hidden_states, paging.dtype, *paging.fields, width, out.data_ptr()
        )
        return out

    def shortlist_logits(self, x: Tensor, shortlist: Shortlist, request_slots: Tensor) -> Tensor:
        num_rows, width = x.shape
        num_seqs = request_slots.numel()
        num_request_slots, num_entries = shortlist.ids.shape
        num_common = shortlist.common.outputs
        if not num_seqs or num_rows % num_seqs:
            raise ValueError(f"{num_rows} rows cannot be divided among {num_seqs} sequences")
        if num_common > shortlist.vocab_size:
            raise ValueError("the shortlist has more common tokens than the vocabulary has tokens")
        common_logits = self.logits(x, shortlist.common)  # this also checks `x`
        out = torch.empty(num_rows, shortlist.vocab_size, dtype=torch.float32)
        self._recorder.launch(
            native.shortlist_logits,
            x.dtype,
            common_logits.data_ptr(),
            x.data_ptr(),
            address(request_slots, torch.int64, num_seqs),
            address(shortlist.ids, torch.int64, num_request_slots, num_entries),
            address(shortlist.rows, x.dtype, num_request_slots, num_entries, width),
            num_rows,
            num_seqs,
            num_request_slots,
            num_entries,
            width,
            num_common,
            shortlist.vocab_size,
            UNLISTED_LOGIT,
            out.data_ptr(),
        )
        return out

    def peak_probability(self, scores: Tensor) -> Tensor:
        num_rows, vocab_size = scores.shape
        out = torch.empty(num_rows, dtype=torch.float32)
        self._recorder.launch(
            native.peak_probability,
            torch.float32,
            address(scores, torch.float32, num_rows, vocab_size),
            num_rows,
            vocab_size,
            out.data_ptr(),
        )
        return out

    def convolve_blocks(
        self, x: Tensor, base_kernel: Tensor, dynamic_kernel: Tensor, residual: Tensor | None = None
    ) -> Tensor:
        num_blocks, block_size, width = x.shape
        num_tokens, kernel_size, num_groups = dynamic_kernel.shape
        if num_tokens != num_blocks * block_size or width % num_groups:
            raise ValueError(f"a kernel of {dynamic_kernel.shape} does not fit blocks of {x.shape}")
        out = torch.empty(x.shape, dtype=x.dtype)
        self._recorder.launch(
            native.convolve_blocks,
            x.dtype,
            address(x, x.dtype, *x.shape),
            NULL if residual is None else address(residual, x.dtype, *x.shape),
            address(base_kernel, torch.float32, kernel_size, width),
            # The kernel may be a view of wider rows, so only one token's part must be contiguous.
            address(dynamic_kernel[0], torch.float32, kernel_size, num_groups),
            num_tokens,
            block_size,
            width,
            kernel_size,
            num_groups,
            dynamic_kernel.stride(0),
            out.data_ptr(),
        )
        return out

    def top_logits(self, logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
        num_rows, vocab_size = logits.shape
        top_logits = torch.empty(num_rows, count, dtype=torch.float32)
        top_ids = torch.empty(num_rows, count, dtype=torch.int64)
        self._recorder.launch(
            native.top_logits,
            torch.float32,
            address(logits, torch.float32, num_rows, vocab_size),
            num_rows,
            vocab_size,
            count,
            top_logits.data_ptr(),
            top_ids.data_ptr(),
        )
        return top_logits, top_ids
