"""The native back end: C++ kernels whose result for a row does not depend on its company."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from splitflash.kernels.base import (
    UNLISTED,
    AttentionMetadata,
    Caches,
    ExpertChoices,
    Forward,
    Matrix,
    MoEGate,
    Norm,
    Rotary,
    Shortlist,
)
from splitflash.kernels.composed import ComposedOps
from splitflash.kernels.cpu.fields import Paging, address, native, norm_fields
from splitflash.kernels.cpu.packing import PackedExperts, PackedMatrix, Packer
from splitflash.kernels.cpu.replay import Recorder
from splitflash.kernels.quantized import Weight

_DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}
_NO_WINDOW = 1 << 60


def levels() -> list[str]:
    """The instruction-set levels that run here, best first. Empty without the extension."""
    return list(native.levels()) if native else []


class CpuKernels(ComposedOps):
    """Owns `threads - 1` helper threads. Calls from several Python threads take turns."""

    name = "cpu"
    fuses_products = True

    def __init__(self, threads: int, level: str | None = None) -> None:
        runnable = levels()
        if not runnable:
            raise RuntimeError("splitflash has no native kernels: reinstall it with a C++ compiler")
        self.level = level or runnable[0]
        if self.level not in runnable:
            raise ValueError(f"this processor runs {', '.join(runnable)}, but not {level}")
        self._lanes = native.levels()[self.level]
        # On narrower vectors, decoding costs a batch more than the bytes that it saves.
        self._packer = Packer(self._lanes, compacts=self._lanes == 16)
        self._recorder = Recorder(native.start(self.level, threads))
        self._last_paging: Paging | None = None

    def pack(
        self, weight: Weight, bias: Tensor | None = None, *, gated: bool = False, exact: bool = True
    ) -> Matrix:
        if weight.dtype not in _DTYPES:
            raise ValueError(f"the native kernels do not support {weight.dtype}")
        return self._packer.pack(weight, bias, gated, exact)

    def pack_experts(self, weights: Iterable[Weight], *, gated: bool = False) -> Matrix:
        each = tuple(self._packed(self.pack(weight, gated=gated)) for weight in weights)
        if len({(matrix.inputs, matrix.outputs, matrix.dtype) for matrix in each}) != 1:
            raise ValueError("experts must have one shape and dtype")
        table = torch.tensor([matrix.fields for matrix in each])
        return PackedExperts(table, None, each[0].inputs, each[0].outputs, gated, each)

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        matrix, rows = self._packed(matrix), tokens.numel()
        if matrix.gated or not matrix.exact:
            raise ValueError("a gated or inexact matrix is no embedding")
        out = torch.empty(rows, matrix.inputs, dtype=matrix.dtype)
        return self._recorder.launch(
            native.embed,
            out,
            _DTYPES[matrix.dtype],
            *matrix.fields,
            address(tokens, torch.int64, rows),
            rows,
            out.data_ptr(),
        )

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        rows, width = x.shape
        out = torch.empty_like(x)
        return self._recorder.launch(
            native.normalize,
            out,
            _DTYPES[x.dtype],
            *norm_fields(norm, x.dtype, width),
            address(x, x.dtype, rows, width),
            rows,
            width,
            out.data_ptr(),
        )

    def linear(
        self, x: Tensor, matrix: Matrix, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self._multiply(x, self._packed(matrix), norm, residual, False)

    def logits(self, x: Tensor, matrix: Matrix) -> Tensor:
        return self._multiply(x, self._packed(matrix), None, None, True)

    def route(self, logits: Tensor, router: MoEGate) -> ExpertChoices:
        tokens, experts = logits.shape
        shares = torch.empty(tokens, router.chosen, dtype=torch.float32)
        ids = torch.empty_like(shares, dtype=torch.int64)
        self._recorder.launch(
            native.route,
            ids,
            _DTYPES[torch.float32],
            address(logits, torch.float32, tokens, experts),
            0 if router.bias is None else address(router.bias, torch.float32, experts),
            *(tokens, experts, router.chosen, router.groups, router.groups_chosen),
            *(router.normalized, router.scale, ids.data_ptr(), shares.data_ptr()),
        )
        return ExpertChoices(ids, shares)

    def grouped(self, x: Tensor, matrix: Matrix, ids: Tensor) -> Tensor:
        if not isinstance(matrix, PackedExperts) or len(x) not in (len(ids), ids.numel()):
            raise ValueError("this needs experts, and a row for each token or for each choice")
        dtype, order = self._packed(matrix.matrices[0]).dtype, torch.empty_like(ids)
        out = torch.zeros(*ids.shape, matrix.outputs, dtype=dtype)
        return self._recorder.launch(
            native.grouped,
            out,
            _DTYPES[dtype],
            *(matrix.data.data_ptr(), len(matrix.matrices), address(ids, torch.int64, *ids.shape)),
            *(ids.numel(), 1 if len(x) == ids.numel() else ids.shape[1]),
            *(address(x, dtype, len(x), matrix.inputs), out.data_ptr(), order.data_ptr()),
        )

    def rope_store(
        self, qkv: Tensor, rotary: Rotary, cache: Tensor, layer: int, batch: AttentionMetadata
    ) -> Tensor:
        paging = self._paging(cache, batch)
        dtype, head_dim = paging.dtype, paging.head_dim
        (tokens, width), (row_stride, column_stride) = qkv.shape, qkv.stride()
        heads = width // head_dim - 2 * paging.num_kv_heads
        if heads < 0 or width % head_dim or tokens != paging.tokens or qkv.dtype is not dtype:
            raise ValueError(f"{qkv.dtype} qkv of {tokens} x {width} does not fit cache and batch")
        if not qkv.is_cpu or (tokens and column_stride != 1):
            raise ValueError("qkv must have contiguous rows on the CPU")
        max_positions, rotated = rotary.table.shape
        q = torch.empty(tokens, heads, head_dim, dtype=dtype)
        return self._recorder.launch(
            native.rope_store,
            q,
            _DTYPES[dtype],
            *paging.fields,
            layer,
            *norm_fields(rotary.q_norm, dtype, head_dim),
            *norm_fields(rotary.k_norm, dtype, head_dim),
            address(rotary.table, torch.float32, max_positions, rotated),
            max_positions,
            rotated,
            qkv.data_ptr(),
            row_stride,
            heads,
            q.data_ptr(),
        )

    def attention(
        self,
        q: Tensor,
        cache: Tensor,
        layer: int,
        batch: AttentionMetadata,
        causal: bool,
        window: int | None,
    ) -> Tensor:
        paging, heads = self._paging(cache, batch), q.shape[1]
        if heads % paging.num_kv_heads:
            raise ValueError(f"{heads} heads cannot share {paging.num_kv_heads} KV heads")
        if window is not None and window < 1:
            raise ValueError(f"a window of {window} shows no key")
        out = torch.empty(paging.tokens, heads * paging.head_dim, dtype=paging.dtype)
        return self._recorder.launch(
            native.attention,
            out,
            _DTYPES[paging.dtype],
            *paging.fields,
            layer,
            address(q, paging.dtype, paging.tokens, heads, paging.head_dim),
            heads,
            causal,
            _NO_WINDOW if window is None else min(window, _NO_WINDOW),
            out.data_ptr(),
        )

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        rows, dtype, widths = parts[0].shape[0], parts[0].dtype, [x.shape[1] for x in parts]
        out = torch.empty(rows, sum(widths), dtype=dtype)
        to = out.data_ptr()
        for x, width in zip(parts, widths, strict=True):
            fields = address(x, dtype, rows, width), rows, width, sum(widths), to
            self._recorder.launch(native.place, out, _DTYPES[dtype], *fields)
            to += width * dtype.itemsize
        return out

    def store_hidden_states(
        self, states: Tensor, cache: Tensor, batch: AttentionMetadata
    ) -> Tensor:
        paging, width, out = self._paging(cache, batch), states.shape[1], torch.empty_like(states)
        fields = *paging.fields, address(states, paging.dtype, paging.tokens, width), width
        return self._recorder.launch(native.keep, out, _DTYPES[out.dtype], *fields, out.data_ptr())

    def load_hidden_states(self, width: int, cache: Tensor, batch: AttentionMetadata) -> Tensor:
        out = torch.empty(batch.seq_lens.numel(), width, dtype=cache.dtype)
        fields = *self._paging(cache, batch).fields, 0, width
        return self._recorder.launch(native.keep, out, _DTYPES[out.dtype], *fields, out.data_ptr())

    def shortlist_logits(self, x: Tensor, shortlist: Shortlist, slots: Tensor) -> Tensor:
        (rows, width), (slot_count, places) = x.shape, shortlist.ids.shape
        common, vocab_size = shortlist.common.outputs, shortlist.vocab_size
        if not slots.numel() or rows % slots.numel() or common > vocab_size:
            raise ValueError("each sequence needs as many rows, and the vocabulary every token")
        scores = self.logits(x, shortlist.common)
        out = torch.empty(rows, vocab_size, dtype=torch.float32)
        return self._recorder.launch(
            native.complete,
            out,
            _DTYPES[x.dtype],
            scores.data_ptr(),
            x.data_ptr(),
            address(slots, torch.int64, slots.numel()),
            address(shortlist.ids, torch.int64, slot_count, places),
            address(shortlist.rows, x.dtype, slot_count, places, width),
            *(rows, slots.numel(), slot_count, places, width, common, vocab_size, UNLISTED),
            out.data_ptr(),
        )

    def peak_probability(self, scores: Tensor) -> Tensor:
        rows, vocab_size = scores.shape
        out = torch.empty(rows, dtype=torch.float32)
        fields = address(scores, torch.float32, rows, vocab_size), rows, vocab_size, out.data_ptr()
        return self._recorder.launch(native.peak, out, _DTYPES[torch.float32], *fields)

    def replay(self, forward: Forward, caches: Caches, *inputs: Tensor) -> list[Tensor]:
        return self._recorder.run(forward, caches, inputs)

    def apply_top_k_top_p(self, scores: Tensor, top_k: Tensor, top_p: Tensor) -> None:
        rows, vocab_size = scores.shape
        self._recorder.launch(
            native.truncate,
            scores,
            _DTYPES[torch.float32],
            address(scores, torch.float32, rows, vocab_size),
            rows,
            vocab_size,
            address(top_k, torch.int64, rows),
            address(top_p, torch.float32, rows),
        )

    def sample(
        self,
        scores: Tensor,
        seeds: Tensor,
        counters: Tensor,
        noisy: Tensor,
        first_draft_position: int = 0,
    ) -> Tensor:
        sequences, width, vocab_size = shape = scores.shape
        if not vocab_size:
            raise ValueError("there is no token to draw")
        out = torch.empty(sequences, width, dtype=torch.int64)
        return self._recorder.launch(
            native.draw,
            out,
            _DTYPES[torch.float32],
            address(scores, torch.float32, *shape),
            *shape,
            address(seeds, torch.int64, sequences),
            address(counters, torch.int64, sequences),
            first_draft_position,
            address(noisy, torch.bool, sequences),
            out.data_ptr(),
        )

    def read_through(self, memory: Tensor) -> None:
        """Only reads, as fast as these threads can. It skips what is left after whole MiBs."""
        start = address(memory, memory.dtype, *memory.shape)
        self._recorder.launch(native.probe, memory, _DTYPES[torch.float32], start, memory.nbytes)

    def multiply_through(self, operations: int, dtype: torch.dtype) -> None:
        """Only multiplies and adds, as fast as these threads can in a product of that dtype."""
        self._recorder.launch(native.probe, torch.empty(0), _DTYPES[dtype], 0, operations)

    def _multiply(
        self,
        x: Tensor,
        matrix: PackedMatrix,
        norm: Norm | None,
        residual: Tensor | None,
        float_out: bool,
    ) -> Tensor:
        rows, dtype = x.shape[0], matrix.dtype
        out = torch.empty(rows, matrix.outputs, dtype=torch.float32 if float_out else dtype)
        return self._recorder.launch(
            native.linear,
            out,
            _DTYPES[dtype],
            *matrix.fields,
            *norm_fields(norm, dtype, matrix.inputs),
            address(x, dtype, rows, matrix.inputs),
            0 if residual is None else address(residual, dtype, rows, matrix.outputs),
            rows,
            out.data_ptr(),
            float_out,
        )

    def _packed(self, matrix: Matrix) -> PackedMatrix:
        if isinstance(matrix, PackedMatrix) and matrix.lanes == self._lanes:
            return matrix
        raise ValueError("this matrix was packed by another back end or level")

    def _paging(self, cache: Tensor, batch: AttentionMetadata) -> Paging:
        paging = self._last_paging
        if paging is None or paging.batch is not batch or paging.cache is not cache:
            paging = self._last_paging = Paging(cache, batch)
        return paging
