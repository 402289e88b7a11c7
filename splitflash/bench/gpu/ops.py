"""Compares every kernel with `reference`, at the checked model's shapes and at awkward ones."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import accumulate, product

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import CheckError, CheckSetup
from splitflash.bench.gpu.comparison import MAX_VOCAB_SIZE
from splitflash.bench.gpu.constraint_ops import constraints, logprobs
from splitflash.bench.gpu.delta_net_ops import delta_net, far_states, pending_inputs
from splitflash.kernels.interface import (
    Activation,
    AttentionMetadata,
    AttentionOptions,
    Kernels,
    MoEGate,
    Norm,
    Rotary,
    SlotState,
)
from splitflash.kernels.noise import NUM_NOISE_STREAMS
from splitflash.kernels.quantized import (
    MIN_INTEGER_GROUP_SIZE,
    MXFP4_GROUP_SIZE,
    NVFP4_GROUP_SIZE,
    Fp8Activations,
    Quantized,
    Weight,
    WeightFormat,
    WeightKind,
)
from splitflash.kernels.reference import ReferenceKernels

Case = Callable[[CheckSetup, Kernels], Iterator[Tensor]]
"""A case yields its results on the given kernels. Both back ends run it from the same seed."""

_PAGE_SIZE = 32

# Here a group of 0 means one scale for each row, in any format.
FP8 = WeightKind(WeightFormat.FP8, group=0, has_zero_points=False)
FP8_BLOCKS = WeightKind(WeightFormat.FP8, group=128, has_zero_points=False)
NVFP4 = WeightKind(WeightFormat.NVFP4, group=NVFP4_GROUP_SIZE, has_zero_points=False)
MXFP4 = WeightKind(WeightFormat.MXFP4, group=MXFP4_GROUP_SIZE, has_zero_points=False)
INT8 = WeightKind(WeightFormat.INT8, group=32, has_zero_points=False)
INT8_BY_CHANNEL = WeightKind(WeightFormat.INT8, group=0, has_zero_points=False)
INT4 = WeightKind(WeightFormat.INT4, group=32, has_zero_points=False)
INT4_ASYMMETRIC = WeightKind(WeightFormat.INT4, group=128, has_zero_points=True)
FLOAT_KINDS = [FP8, FP8_BLOCKS, NVFP4, MXFP4]
INTEGER_KINDS = [INT8, INT8_BY_CHANNEL, INT4, INT4_ASYMMETRIC]
_QUANTIZED_KINDS = [*FLOAT_KINDS, *INTEGER_KINDS]
KINDS = [None, *_QUANTIZED_KINDS]
# Other integer kinds get float16 scales, so each width of code meets both dtypes.
_KINDS_WITH_FLOAT32_SCALES = (INT8_BY_CHANNEL, INT4)


def check_op(setup: CheckSetup, case: Case) -> str:
    """Run a case on both back ends, and return a line for the report or raise `CheckError`.

    Integers and infinities must be equal. Other values may differ by a few roundings of the
    result's largest value.
    """
    results = _run_case(setup, case, setup.kernels)
    expected_results = _run_case(setup, case, setup.reference_kernels)
    worst_error = 0.0
    for index, (actual, expected) in enumerate(zip(results, expected_results, strict=True)):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            raise CheckError(f"result {index} is {actual.dtype}{list(actual.shape)}")
        may_differ = expected.isfinite() & expected.is_floating_point()
        if not ((actual == expected) | may_differ).all():
            raise CheckError(f"result {index} differs in values that must be equal")
        if not may_differ.any():
            continue
        expected_values = expected[may_differ].float()
        differences = actual[may_differ].float() - expected_values
        error = float(differences.abs().max() / expected_values.abs().max())
        if not error <= _tolerance(actual.dtype, setup.dtype):  # a NaN fails too
            raise CheckError(f"result {index} is off by {error:.1e} of its largest value")
        worst_error = max(worst_error, error)
    return f"{len(results)} results, off by at most {worst_error:.0e}"


def scattered_batch(
    sequences: list[tuple[int, int]], page_size: int, device: str, first_visible: int = 0
) -> AttentionMetadata:
    """Return the metadata of `(query_len, seq_len)` pairs, with their pages in random order.

    The cache needs `block_table.numel()` pages.
    """
    query_lens = [query_len for query_len, _ in sequences]
    seq_lens = [seq_len for _, seq_len in sequences]
    context_lens = [seq_len - query_len for query_len, seq_len in sequences]
    num_seqs = len(sequences)
    pages_per_seq = -(-max(seq_lens) // page_size)
    block_table = torch.randperm(num_seqs * pages_per_seq).view(num_seqs, pages_per_seq)
    request_slots = torch.randperm(num_seqs)
    positions = torch.cat(list(map(torch.arange, context_lens, seq_lens)))
    request_slot_of_token = request_slots.repeat_interleave(torch.tensor(query_lens))
    pages = block_table[request_slot_of_token, positions // page_size]
    return AttentionMetadata(
        query_start_loc=torch.tensor([0, *accumulate(query_lens)]).to(device),
        seq_lens=torch.tensor(seq_lens).to(device),
        first_visible=torch.tensor(context_lens).clamp(max=first_visible).to(device),
        request_slots=request_slots.to(device),
        block_table=block_table.to(device),
        positions=positions.to(device),
        slot_mapping=(pages * page_size + positions % page_size).to(device),
        max_query_len=max(query_lens),
    )


def random_weight(
    setup: CheckSetup, num_rows: int, num_inputs: int, kind: WeightKind | None
) -> Weight:
    """Return a weight of this kind, scaled so that its products are of the order of 1."""
    if kind is None:
        return setup.random(num_rows, num_inputs, scale=num_inputs**-0.5)
    bits = kind.format.bits
    group = kind.group
    if kind.format.is_integer and not group:
        group = max(MIN_INTEGER_GROUP_SIZE, 1 << (num_inputs - 1).bit_length())
    zero_points = None
    with torch.device(setup.device):
        codes = torch.randint(256, (num_rows, num_inputs * bits // 8), dtype=torch.uint8)
        if kind.format is WeightFormat.FP8:
            codes.masked_fill_(codes & 0x7F == 0x7F, 0)  # these two E4M3 codes are NaN
        # This is about the size of a code times its scale.
        magnitude = 2**bits / 4 if kind.format.is_integer else 100 if bits == 8 else 20
        factors = (torch.rand(num_rows) + 0.5) / magnitude / num_inputs**0.5
        scales = _random_scales(kind, (num_rows, -(-num_inputs // group))) if group else None
        if kind.has_zero_points:
            assert scales is not None
            zero_points = torch.randint(2**bits, scales.shape, dtype=torch.uint8)
    return Quantized(
        codes, factors, scales, group, kind.format, dtype=setup.dtype, zero_points=zero_points
    )


def _random_scales(kind: WeightKind, shape: tuple[int, int]) -> Tensor:
    if kind.format is WeightFormat.MXFP4:  # these stand for 2**-3 to 2**4
        return torch.randint(124, 132, shape, dtype=torch.uint8)
    if kind.format is WeightFormat.NVFP4:
        return torch.randint(0x58, shape, dtype=torch.uint8)
    if kind.format is WeightFormat.FP8:
        return torch.rand(shape) + 0.5
    scales = 1 - torch.rand(shape) * 0.9
    return scales if kind in _KINDS_WITH_FLOAT32_SCALES else scales.half()


def _run_case(setup: CheckSetup, case: Case, kernels: Kernels) -> list[Tensor]:
    torch.manual_seed(0)
    # A case may yield a tensor and then change it in place.
    return [result.clone() for result in case(setup, kernels)]


def _tolerance(result_dtype: torch.dtype, model_dtype: torch.dtype) -> float:
    """Allow three roundings. A 16-bit model's float32 results get those of float16."""
    rounded_as = model_dtype
    if result_dtype == torch.float32 and model_dtype != torch.float32:
        rounded_as = torch.float16
    return 2e-5 + 3 * torch.finfo(rounded_as).eps


def random_norm(setup: CheckSetup, *shape: int, is_centred: bool = False) -> Norm:
    noise = setup.random(*shape, scale=0.2)
    return Norm(noise if is_centred else 1 + noise, 1e-6, is_centred)


def random_rotary(setup: CheckSetup, rotary_dim: int, num_positions: int) -> Rotary:
    angles = torch.rand(num_positions, rotary_dim // 2, device=setup.device) * 7
    return Rotary(torch.cat([angles.cos(), angles.sin()], dim=1), q_norm=None, k_norm=None)


def norms(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    for width, is_centred in product((setup.shape.hidden_size, 77), (False, True)):
        x = setup.random(3, width)
        residual = setup.random(3, width)
        norm = random_norm(setup, width, is_centred=is_centred)
        yield kernels.norm(x * 300, norm)  # the squares of these overflow float16
        yield from kernels.add_norm(x, residual, norm)


def sigmoid_gates(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Gate each value, as attention does, and each row, as a shared expert does."""
    shape = setup.hybrid_shape
    for width in (shape.num_heads * shape.head_dim, 77):
        x = setup.random(15, width)
        yield kernels.sigmoid_gate(x, setup.random(15, width, scale=3))
        yield kernels.sigmoid_gate(x, setup.random(15, 1, scale=3), setup.random(15, width))


def products(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    model_size = (setup.shape.hidden_size, setup.shape.intermediate_size)
    for num_inputs, num_outputs in (model_size, (24, 37)):
        weight = setup.random(2 * num_outputs, num_inputs, scale=num_inputs**-0.5)
        x = setup.random(33, num_inputs)
        gated = kernels.pack(weight, bias=setup.random(2 * num_outputs), activation=Activation.SILU)
        norm = random_norm(setup, num_inputs)
        yield kernels.linear(x[:2], gated, norm, residual=setup.random(2, num_outputs))
        yield kernels.linear(x, gated)
        if setup.device == "cuda" and kernels.name == "reference":
            # The reference rounds its logits to the model's dtype, and cuBLAS does not.
            yield x.float() @ weight.float().T
        else:
            yield kernels.logits(x, kernels.pack(weight))


def _quantized_kinds(setup: CheckSetup) -> list[WeightKind]:
    """Return every kind, or only two of the integer ones for the interpreter, which is slow."""
    return [*FLOAT_KINDS, INT8, INT4_ASYMMETRIC] if setup.is_rehearsal else _QUANTIZED_KINDS


def quantized_products(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    sizes = ((setup.shape.hidden_size, setup.shape.intermediate_size), (176, 19))
    for kind, (num_inputs, num_outputs) in product(_quantized_kinds(setup), sizes):
        weight = random_weight(setup, 2 * num_outputs, num_inputs, kind)
        x = setup.random(70, num_inputs)
        yield kernels.linear(x[:3], kernels.pack(weight, bias=setup.random(2 * num_outputs)))
        yield kernels.linear(x, kernels.pack(weight, activation=Activation.SILU))
        yield kernels.logits(x[:1], kernels.pack(weight)).to(setup.dtype)


def products_by_batch_size(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Reach each route of a quantized product: split over its depth, whole, and through torch."""
    formats: list[tuple[WeightKind, Fp8Activations | None]] = [
        (FP8, Fp8Activations()),
        (FP8, Fp8Activations(scale=0.005)),  # this clips the largest inputs
        (FP8_BLOCKS, Fp8Activations(group=128)),
        *((kind, None) for kind in _QUANTIZED_KINDS),
    ]
    num_inputs = max(setup.shape.hidden_size, 256)
    num_outputs = setup.shape.intermediate_size
    for kind, activations in formats:
        weight = random_weight(setup, num_outputs, num_inputs, kind)
        assert isinstance(weight, Quantized)
        matrix = kernels.pack(replace(weight, activations=activations), setup.random(num_outputs))
        for num_rows in (1, 16, 70, 301):
            yield kernels.linear(setup.random(num_rows, num_inputs), matrix)


def integer_table(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Use one INT8 matrix both as the embedding and as the LM head, as a tied model does."""
    vocab_size = min(setup.shape.vocab_size, MAX_VOCAB_SIZE)
    width = max(setup.shape.hidden_size, 64)
    table = kernels.pack(random_weight(setup, vocab_size, width, INT8))
    token_ids = torch.randint(vocab_size, (20,), device=setup.device)
    with setup.forbid_host_waits():
        embeddings = kernels.embed(token_ids, table)
    yield embeddings
    for num_rows in (1, 20):  # a head has two tilings
        yield kernels.logits(setup.random(num_rows, width), table).to(setup.dtype)


def integer_range(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Use scales far below float16's range, which the rows' factors make up for.

    The rows have a width that no vector load divides, and a last group of two inputs.
    """
    width = 258
    for kind in (INT8._replace(has_zero_points=True), INT4_ASYMMETRIC):
        weight = random_weight(setup, 19, width, kind)
        assert isinstance(weight, Quantized) and weight.scales is not None
        shifted = replace(
            weight, scales=weight.scales.float() * 2.0**-40, factors=weight.factors * 2.0**40
        )
        for num_rows in (3, 257):  # with the second, the weight is dequantized for cuBLAS
            yield kernels.linear(setup.random(num_rows, width), kernels.pack(shifted))


def routing(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    bias = torch.randn(160, device=setup.device) / 4
    for num_experts, gate in (
        (128, MoEGate(top_k=8, normalized=True)),
        (6, MoEGate(top_k=1, normalized=False)),
        (160, MoEGate(top_k=8, normalized=True, scale=2.5, bias=bias)),
    ):
        yield from kernels.route(torch.randn(3, num_experts, device=setup.device), gate)


def experts(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Run as a rank that holds the middle half of the experts."""
    if setup.is_rehearsal:
        num_experts = 4
        hidden_size = 32
        expert_size = 16
        many_tokens = 70
    else:
        num_experts = 32
        hidden_size = 2048
        expert_size = 768
        many_tokens = 700
    local_experts = range(num_experts // 4, 3 * num_experts // 4)
    for kind in (None, *_quantized_kinds(setup)):
        gate_ups = [random_weight(setup, 2 * expert_size, hidden_size, kind) for _ in local_experts]
        downs = [random_weight(setup, hidden_size, expert_size, kind) for _ in local_experts]
        gate_up = kernels.pack_experts(gate_ups, activation=Activation.SILU)
        down = kernels.pack_experts(downs)
        for num_tokens in (2, many_tokens):
            logits = torch.randn(num_tokens, num_experts, device=setup.device)
            choices = ReferenceKernels().route(logits, MoEGate(top_k=3, normalized=True))
            x = setup.random(num_tokens, hidden_size)
            yield kernels.experts(x, choices, gate_up, down, local_experts.start)


def stores(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Store K and V with RoPE on all of a head, on a part of it, and on none of it."""
    shape = setup.shape
    hybrid = setup.hybrid_shape
    num_layers = 3
    metadata = scattered_batch([(1, 40), (3, 33)], _PAGE_SIZE, setup.device)
    num_tokens = len(metadata.positions)
    num_pages = metadata.block_table.numel()
    for num_heads, num_kv_heads, head_dim, rotary_dim, is_centred in (
        (shape.num_heads, shape.num_kv_heads, shape.head_dim, shape.head_dim, False),
        (hybrid.num_heads, hybrid.num_kv_heads, hybrid.head_dim, hybrid.head_dim // 4, True),
        (9, 3, 24, 12, False),
        (2, 1, 24, 0, False),
    ):
        cache = setup.random(num_pages, num_kv_heads, num_layers, 2, _PAGE_SIZE, head_dim)
        plain = random_rotary(setup, rotary_dim, num_positions=40)
        q_norm = random_norm(setup, head_dim, is_centred=is_centred)
        k_norm = random_norm(setup, head_dim, is_centred=is_centred)
        for layer, rotary in enumerate((plain, Rotary(plain.cos_sin, q_norm, k_norm))):
            wider = setup.random(num_tokens, (num_heads + 2 * num_kv_heads) * head_dim + 16)
            yield kernels.rope_store(wider[:, 16:], rotary, cache, layer, metadata)
        yield cache

        kv = setup.random(num_tokens, num_layers * 2 * num_kv_heads * head_dim)
        k_norms = random_norm(setup, num_layers, head_dim, is_centred=is_centred)
        kernels.store_kv_all_layers(kv, replace(plain, k_norm=k_norms), cache, metadata)
        yield cache


def attention(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Reach each size of tile, with the context both split and whole."""
    if setup.is_rehearsal:
        seq_len = 150
        num_seqs = 3
        chunk_len = 70
    else:
        seq_len = 3000
        num_seqs = 150
        chunk_len = 1500
    context_lens = [37 * seq % seq_len for seq in range(num_seqs)]
    batches = (
        ([(1, seq_len)], True, None),
        ([(16, seq_len)], False, None),
        ([(16, seq_len)], False, seq_len // 3),
        ([(1, 1 + context_len) for context_len in context_lens], True, None),
        ([(16, 16 + context_len) for context_len in context_lens], True, 21),
        ([(4, 9), (chunk_len, seq_len), (40, 40)], True, None),
        ([(chunk_len // 2, seq_len)], True, None),
    )
    # Wider heads get other tiles. A rehearsal's two models have the same heads.
    shapes = [setup.shape] if setup.is_rehearsal else [setup.shape, setup.hybrid_shape]
    for shape, (sequences, causal, window) in product(shapes, batches):
        metadata = scattered_batch(sequences, _PAGE_SIZE, setup.device, first_visible=5)
        num_pages = metadata.block_table.numel()
        cache = setup.random(num_pages, shape.num_kv_heads, 2, 2, _PAGE_SIZE, shape.head_dim)
        q = setup.random(len(metadata.positions), shape.num_heads, shape.head_dim, scale=2)
        yield kernels.attention(q, cache, 1, metadata, AttentionOptions(causal, window))


def far_pages(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Use pages that lie more than 2**31 elements into a pool. Only those are ever touched."""
    shape = setup.shape
    num_layers = 64
    layer = num_layers - 1
    page_shape = torch.Size((shape.num_kv_heads, num_layers, 2, _PAGE_SIZE, shape.head_dim))
    first_page = 2**31 // page_shape.numel() + 1
    near = scattered_batch([(5, 40)], _PAGE_SIZE, setup.device)
    metadata = replace(
        near,
        block_table=near.block_table + first_page,
        slot_mapping=near.slot_mapping + first_page * _PAGE_SIZE,
    )
    cache = torch.empty(first_page + 2, *page_shape, dtype=setup.dtype, device=setup.device)
    cache[first_page:] = setup.random(2, *page_shape)
    qkv = setup.random(5, (shape.num_heads + 2 * shape.num_kv_heads) * shape.head_dim)
    rotary = random_rotary(setup, shape.head_dim, num_positions=40)
    q = kernels.rope_store(qkv, rotary, cache, layer, metadata)
    yield cache[first_page:, :, layer]
    yield kernels.attention(q, cache, layer, metadata, AttentionOptions())


def shaping(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Apply temperature, min-p, top-k and top-p.

    The scores are multiples of 1/8, so that there are many ties and no cut depends on a rounding.
    """
    for vocab_size in (setup.shape.vocab_size, 4200):
        with torch.device(setup.device):
            scores = (torch.randn(4, 2, vocab_size) * 24).round() / 8
            scores[1, :, ::3] = -torch.inf
            temperatures = torch.tensor([1, 0.5, 1, 2.0])
            log_min_p = torch.tensor([0, 0, 0.01, 0.001]).log()
            top_k = torch.tensor([0, 20, 1, 0, 4100, 0, 10**6, 50])
            top_p = torch.tensor([1, 0.95, 1, 0.31, 1, 0, 0.9, 0.6])
        kernels.apply_temperature(scores, temperatures, log_min_p)
        yield scores
        kernels.apply_top_k_top_p(scores.flatten(0, 1), top_k, top_p)
        yield scores


def verification(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Draft, verify and commit a batch.

    The first sequence is greedy, the second shares its noise with the drafter, and the others use
    rejection sampling. The last two are padding. Whether a draft is accepted is a single bit, so
    one batch has many sequences, to show that the right noise decided it.
    """
    shape = setup.shape
    for num_seqs, num_draft_tokens, vocab_size in (
        (7, shape.draft_block_size - 1, shape.vocab_size),
        (7, 1, 4200),
        (48, 1, 9),
    ):
        padding_slot = num_seqs - 1
        with torch.device(setup.device):
            scores = torch.randn(num_seqs, num_draft_tokens + 1, vocab_size)
            scores[2, :, 1::2] = -torch.inf
            draft_errors = torch.randn(num_seqs, num_draft_tokens, vocab_size) * 0.6
            draft_scores = scores[:, :-1] + draft_errors
            seeds, counters = torch.randint(-(1 << 62), 1 << 62, (2, num_seqs))
            noisy = torch.arange(num_seqs) > 0
            use_rejection = torch.arange(num_seqs) > 1
            real_slots = torch.randperm(padding_slot)[1:]
            slot_state = SlotState(
                num_computed_tokens=torch.arange(num_seqs).flip(0),
                anchors=torch.zeros(num_seqs, dtype=torch.int64),
                request_slots=torch.cat([real_slots, torch.full((2,), padding_slot)]),
            )
            draft_positions = torch.arange(num_draft_tokens + 1)

        # Starting at draft position 1 with counters one position earlier gives the same noise.
        draft_counters = counters + use_rejection - NUM_NOISE_STREAMS
        draft_ids = kernels.sample(draft_scores, seeds, draft_counters, noisy, 1)
        yield draft_ids
        sampled_ids = kernels.sample(scores, seeds, counters, noisy)
        yield sampled_ids
        kernels.rejection_sample(
            sampled_ids, scores, draft_ids, draft_scores, seeds, counters, use_rejection
        )
        num_new_tokens = kernels.count_new_tokens(sampled_ids, draft_ids, slot_state)
        yield num_new_tokens
        # The ids after a rejection mean nothing, and neither does the padding slot's anchor.
        yield sampled_ids * (draft_positions < num_new_tokens[:, None])
        yield slot_state.num_computed_tokens
        yield slot_state.anchors[:padding_slot]

        # Commit in a launch of its own: first a step without drafts, and then lengths alone.
        ones = kernels.count_new_tokens(sampled_ids[:, :1].contiguous(), draft_ids[:, :0])
        kernels.advance_slots(slot_state, ones, sampled_ids)
        kernels.advance_slots(slot_state, num_new_tokens)
        yield slot_state.num_computed_tokens
        yield slot_state.anchors[:padding_slot]


CASES: list[Case] = [
    norms,
    sigmoid_gates,
    products,
    quantized_products,
    integer_table,
    integer_range,
    routing,
    experts,
    stores,
    attention,
    far_pages,
    delta_net,
    pending_inputs,
    far_states,
    constraints,
    logprobs,
    shaping,
    verification,
]
