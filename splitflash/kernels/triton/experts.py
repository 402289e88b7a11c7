"""A mixture of experts. No shape depends on the routing, so that a graph can hold it."""

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.base import ExpertChoices, Matrix, MoEGate
from splitflash.kernels.triton.launching import blocks, kernel, launch, power_of_two
from splitflash.kernels.triton.layers import gate
from splitflash.kernels.triton.products import multiply_by_expert

_BLOCK = 1024


def route(logits: Tensor, router: MoEGate) -> ExpertChoices:
    """For a router with one group."""
    tokens, experts = logits.shape
    shares = logits.new_empty(tokens, router.chosen)
    ids = torch.empty_like(shares, dtype=torch.int64)
    launch(
        choose_experts,
        (tokens,),
        *(logits, logits if router.bias is None else router.bias, ids, shares, router.scale),
        EXPERTS=experts,
        CHOSEN=router.chosen,
        BIASED=router.bias is not None,
        NORMALIZED=router.normalized,
        BLOCK=power_of_two(experts),
        num_warps=1,
    )
    return ExpertChoices(ids, shares)


def mix(x: Tensor, routing: ExpertChoices, gate_up: Matrix, down: Matrix, first: int) -> Tensor:
    (tokens, chosen), held, width = routing.ids.shape, len(down.data), down.outputs
    places = x.new_empty((held, tokens), dtype=torch.int32)
    counts, out = places.new_empty(held), x.new_empty(tokens, width)
    launch(gather_rows, (held,), routing.ids, places, counts, tokens, chosen, first, BLOCK=_BLOCK)
    inner = gate(multiply_by_expert(x, gate_up, places, counts, chosen))
    arguments = multiply_by_expert(inner, down, places, counts, chosen), *routing, out, first, held
    grid = tokens, blocks(width, _BLOCK)
    launch(blend_experts, grid, *arguments, WIDTH=width, CHOSEN=chosen, BLOCK=_BLOCK)
    return out


@kernel(aligned="logits")
def choose_experts(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    scale: float,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    BIASED: tl.constexpr,
    NORMALIZED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, experts = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    left = experts < EXPERTS
    values = tl.load(logits + token * EXPERTS + experts, left, other=float("-inf"))
    if BIASED:
        scores = tl.sigmoid(values)
        ranks = scores + tl.load(bias + experts, left, other=0.0)
    else:
        scores = tl.exp(values - tl.max(values))
        scores /= tl.sum(scores)
        ranks = scores
    # Even a row of NaN must choose each expert at most once: it has one place for each token.
    ranks = tl.where(ranks == ranks, ranks, float("-inf"))
    turns = tl.full([BLOCK], CHOSEN, tl.int32)
    for turn in range(CHOSEN):
        peak = tl.max(tl.where(left, ranks, float("-inf")))
        taken = experts == tl.min(tl.where(left & (ranks == peak), experts, BLOCK))
        turns, left = tl.where(taken, turn, turns), left & ~taken

    chosen = turns < CHOSEN
    if NORMALIZED:
        scores /= tl.sum(tl.where(chosen, scores, 0.0)) + 1e-20
    tl.store(ids + token * CHOSEN + turns, experts.to(tl.int64), chosen)
    tl.store(shares + token * CHOSEN + turns, scores * scale, chosen)


@kernel()
def gather_rows(
    ids: tl.tensor,
    places: tl.tensor,
    counts: tl.tensor,
    tokens: int,
    chosen: int,
    first: int,
    BLOCK: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    for start in range(0, tokens * chosen, BLOCK):
        index = start + tl.arange(0, BLOCK)
        own = tl.load(ids + index, index < tokens * chosen, other=-1) == first + expert
        tl.store(places + expert * tokens + count + tl.cumsum(own.to(tl.int32)) - 1, index, own)
        count += tl.sum(own.to(tl.int32))
    tl.store(counts + expert, count)


@kernel(aligned="results out")
def blend_experts(
    results: tl.tensor,
    ids: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    first: int,
    held: int,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    for turn in tl.static_range(CHOSEN):
        place = token * CHOSEN + turn
        expert = tl.load(ids + place) - first
        written = columns < tl.where((expert >= 0) & (expert < held), WIDTH, 0)
        values = tl.load(results + place * WIDTH + columns, written, other=0.0)
        total += values.to(tl.float32) * tl.load(shares + place)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
