"""Every kernel against `reference`, at the model's shapes and at awkward ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, product

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup
from splitflash.kernels.base import AttentionMetadata, Kernels, MoEGate, Norm, Rotary, SlotState
from splitflash.kernels.quantized import Quantized, Weight
from splitflash.kernels.reference import ReferenceKernels

Case = Callable[[CheckSetup, Kernels], Iterator[Tensor]]
"""Its results on those kernels. It is run on both, from the same random state."""

_PAGE_SIZE = 32
KINDS = [None, (8, 0), (8, 128), (4, 16)]


def check_op(setup: CheckSetup, case: Case) -> str:
    """Integers must be equal, and others within a few roundings of their largest value."""
    runs, worst = [], 0.0
    for kernels in (setup.kernels, ReferenceKernels()):
        torch.manual_seed(0)
        runs.append([result.clone() for result in case(setup, kernels)])
    for index, (ours, expected) in enumerate(zip(*runs, strict=True)):
        if (ours.shape, ours.dtype) != (expected.shape, expected.dtype):
            raise CheckError(f"result {index} is {ours.dtype}{list(ours.shape)}")
        compared = expected.isfinite() & expected.is_floating_point()
        if not ((ours == expected) | compared).all():
            raise CheckError(f"result {index} differs in values that must be equal")
        if compared.any():
            coarse = torch.float16 if ours.dtype == torch.float32 != setup.dtype else setup.dtype
            ours, expected = ours[compared].float(), expected[compared].float()
            error = float((ours - expected).abs().max() / expected.abs().max())
            if not error <= 2e-5 + 3 * torch.finfo(coarse).eps:
                raise CheckError(f"result {index} is off by {error:.1e} of its largest value")
            worst = max(worst, error)
    return f"{len(runs[0])} results, off by at most {worst:.0e}"


def scattered_batch(
    sequences: list[tuple[int, int]], page_size: int, device: str, first_visible: int = 0
) -> AttentionMetadata:
    """Each sequence is its queries and its length. The pages are those below `table.numel()`."""
    (queries, lengths), count = zip(*sequences, strict=True), len(sequences)
    table = torch.randperm(count * -(-max(lengths) // page_size)).view(count, -1)
    slots = torch.randperm(count)
    positions = torch.cat([torch.arange(length - own, length) for own, length in sequences])
    pages = table[slots.repeat_interleave(torch.tensor(queries)), positions // page_size]
    hidden = [min(first_visible, length - own) for own, length in sequences]
    fields = (
        *map(torch.tensor, ([0, *accumulate(queries)], lengths, hidden)),
        *(slots, table, positions, pages * page_size + positions % page_size),
    )
    starts, ends, first_outputs, slots, table, positions, rows = (x.to(device) for x in fields)
    return AttentionMetadata(
        starts, ends, first_outputs, slots, table, positions, rows, max(queries)
    )


def _norm(setup: CheckSetup, *shape: int) -> Norm:
    return Norm(1 + setup.random(*shape, scale=0.2), 1e-6)


def _rotary(setup: CheckSetup, dims: int, positions: int) -> Rotary:
    angles = torch.rand(positions, dims // 2, device=setup.device) * 7
    return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), None, None)


def norms(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    for width in (setup.shape.hidden_size, 77):
        x, residual, norm = setup.random(3, width), setup.random(3, width), _norm(setup, width)
        yield ops.norm(x * 300, norm)
        yield from ops.add_norm(x, residual, norm)


def products(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    for inputs, outputs in ((setup.shape.hidden_size, setup.shape.intermediate_size), (24, 37)):
        weight, x = setup.random(2 * outputs, inputs, scale=inputs**-0.5), setup.random(33, inputs)
        gated = ops.pack(weight, setup.random(2 * outputs), gated=True)
        yield ops.linear(x[:2], gated, _norm(setup, inputs), setup.random(2, outputs))
        yield ops.linear(x, gated)
        exact = setup.device == "cuda" and ops.name == "reference"  # a GPU's logits are not rounded
        yield x.float() @ weight.float().T if exact else ops.logits(x, ops.pack(weight))


def random_weight(
    setup: CheckSetup, rows: int, inputs: int, kind: tuple[int, int] | None
) -> Weight:
    """`kind` is its bits and its group, or None for a plain one."""
    if kind is None:
        return setup.random(rows, inputs, scale=inputs**-0.5)
    (bits, group), scales = kind, None
    with torch.device(setup.device):
        codes = torch.randint(256, (rows, inputs * bits // 8), dtype=torch.uint8)
        factors = (torch.rand(rows) + 0.5) / (100 if bits == 8 else 20) / inputs**0.5
        if bits == 4:
            scales = torch.randint(0x58, (rows, inputs // 16), dtype=torch.uint8)
        else:
            codes.masked_fill_(codes & 0x7F == 0x7F, 0)  # those two are NaN
            scales = torch.rand(rows, -(-inputs // group)) + 0.5 if group else None
    return Quantized(codes, factors, scales, group, bits, setup.dtype)


def quantized_products(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    usual = setup.shape.hidden_size, setup.shape.intermediate_size
    for kind, (inputs, outputs) in product(KINDS[1:], (usual, (176, 19))):
        weight, x = random_weight(setup, 2 * outputs, inputs, kind), setup.random(70, inputs)
        yield ops.linear(x[:3], ops.pack(weight, setup.random(2 * outputs)))
        yield ops.linear(x, ops.pack(weight, gated=True))
        yield ops.logits(x[:1], ops.pack(weight)).to(setup.dtype)


def routing(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    bias = torch.randn(160, device=setup.device) / 4
    for experts, router in (
        (128, MoEGate(8, True)),
        (6, MoEGate(1, False)),
        (160, MoEGate(8, True, 2.5, bias)),
    ):
        yield from ops.route(torch.randn(3, experts, device=setup.device), router)


def experts(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    """As a rank that holds the middle half of them."""
    count, hidden, inner, many = (4, 32, 16, 70) if setup.is_rehearsal else (32, 2048, 768, 700)
    for kind in KINDS:
        held = range(count // 2)
        gate_up = [random_weight(setup, 2 * inner, hidden, kind) for _ in held]
        down = ops.pack_experts([random_weight(setup, hidden, inner, kind) for _ in held])
        matrices = ops.pack_experts(gate_up, gated=True), down
        for tokens in (2, many):
            logits = torch.randn(tokens, count, device=setup.device)
            chosen = ReferenceKernels().route(logits, MoEGate(3, True))
            yield ops.experts(setup.random(tokens, hidden), chosen, *matrices, count // 4)


def stores(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    shape, layers = setup.shape, 3
    batch = scattered_batch([(1, 40), (3, 33)], _PAGE_SIZE, setup.device)
    usual = (shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.head_dim)
    for heads, num_kv_heads, dims, rotated in (usual, (9, 3, 24, 12)):
        cache = setup.random(batch.block_table.numel(), num_kv_heads, layers, 2, _PAGE_SIZE, dims)
        plain = _rotary(setup, rotated, 40)
        normed = replace(plain, q_norm=_norm(setup, dims), k_norm=_norm(setup, dims))
        for layer, rotary in enumerate((plain, normed)):
            qkv = setup.random(4, (heads + 2 * num_kv_heads) * dims + 16)[:, 16:]
            yield ops.rope_store(qkv, rotary, cache, layer, batch)
        yield cache
        kv = setup.random(4, layers * 2 * num_kv_heads * dims)
        ops.store_layers(kv, replace(plain, k_norm=_norm(setup, layers, dims)), cache, batch)
        yield cache


def attention(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    """Each size of tile, with the context split and whole."""
    shape, long, many = setup.shape, *((150, 3) if setup.is_rehearsal else (3000, 150))
    prompt = 70 if setup.is_rehearsal else 1500
    for sequences, causal, window in (
        ([(1, long)], True, None),
        ([(16, long)], False, None),
        ([(16, long)], False, long // 3),
        ([(1, 1 + 37 * i % long) for i in range(many)], True, None),
        ([(16, 16 + 37 * i % long) for i in range(many)], True, 21),
        ([(4, 9), (prompt, long), (40, 40)], True, None),
        ([(prompt // 2, long)], True, None),
    ):
        batch = scattered_batch(sequences, _PAGE_SIZE, setup.device, first_visible=5)
        cache = setup.random(
            batch.block_table.numel(), shape.num_kv_heads, 2, 2, _PAGE_SIZE, shape.head_dim
        )
        q = setup.random(len(batch.positions), shape.num_heads, shape.head_dim, scale=2)
        yield ops.attention(q, cache, 1, batch, causal, window)


def far_pages(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    """Past 2**31 elements into a pool. Only the pages in use are ever touched."""
    shape, batch = setup.shape, scattered_batch([(5, 40)], _PAGE_SIZE, setup.device)
    page = (shape.num_kv_heads, 64, 2, _PAGE_SIZE, shape.head_dim)
    first = 2**31 // torch.Size(page).numel() + 1
    cache = torch.empty(first + 2, *page, dtype=setup.dtype, device=setup.device)
    cache[first:] = setup.random(2, *page)
    batch = replace(
        batch,
        block_table=batch.block_table + first,
        slot_mapping=batch.slot_mapping + first * _PAGE_SIZE,
    )
    qkv = setup.random(5, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim)
    q = ops.rope_store(qkv, _rotary(setup, shape.head_dim, 40), cache, 63, batch)
    yield cache[first:, :, 63]
    yield ops.attention(q, cache, 63, batch, True, None)


def shaping(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    """Scores are multiples of 1/8, so that ties abound and no cut rests on a rounding."""
    for vocab_size in (setup.shape.vocab_size, 4200):
        with torch.device(setup.device):
            scores = (torch.randn(4, 2, vocab_size) * 24).round() / 8
            scores[1, :, ::3] = -torch.inf
            temperatures = torch.tensor([1, 0.5, 1, 2.0])
            floors = torch.tensor([0, 0, 0.01, 0.001]).log()
            top_k = torch.tensor([0, 20, 1, 0, 4100, 0, 10**6, 50])
            top_p = torch.tensor([1, 0.95, 1, 0.31, 1, 0, 0.9, 0.6])
        ops.apply_temperature(scores, temperatures, floors)
        yield scores
        ops.apply_top_k_top_p(scores.flatten(0, 1), top_k, top_p)
        yield scores


def verification(setup: CheckSetup, ops: Kernels) -> Iterator[Tensor]:
    """Greedy, coupled and rejecting sequences, and two of padding.

    A draft's fate is one bit, so only a crowd of them shows that the right noise decided it.
    """
    shape = setup.shape
    sizes = (7, shape.draft_block_size - 1, shape.vocab_size), (7, 1, 4200), (48, 1, 9)
    for count, width, vocab_size in sizes:
        with torch.device(setup.device):
            scores = torch.randn(count, width + 1, vocab_size)
            scores[2, :, 1::2] = -torch.inf
            guesses = scores[:, :-1] + torch.randn(count, width, vocab_size) * 0.6
            seeds, counters = torch.randint(-(1 << 62), 1 << 62, (2, count))
            noisy, rejecting = torch.arange(count) > 0, torch.arange(count) > 1
            slots = torch.cat([torch.randperm(count - 1)[1:], torch.full((2,), count - 1)])
            slot_state = SlotState(torch.arange(count).flip(0), torch.zeros_like(slots), slots)
        yield (drafts := ops.sample(guesses, seeds, counters + rejecting - 3, noisy, 1))
        yield (picks := ops.sample(scores, seeds, counters, noisy))
        ops.rejection_sample(picks, scores, drafts, guesses, seeds, counters, rejecting)
        yield (counts := ops.count_accepted(picks, drafts, slot_state))
        yield picks * (torch.arange(width + 1, device=setup.device) < counts[:, None])
        yield from (slot_state.lengths, slot_state.anchors[:-1])
        ops.advance_slots(
            slot_state, ops.count_accepted(picks[:, :1].contiguous(), drafts[:, :0]), picks
        )
        ops.advance_slots(slot_state, counts)
        yield from (slot_state.lengths, slot_state.anchors[:-1])


CASES: list[Case] = [
    norms,
    products,
    quantized_products,
    routing,
    experts,
    stores,
    attention,
    far_pages,
    shaping,
    verification,
]
