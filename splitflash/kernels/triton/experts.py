"""A mixture of experts on a GPU. No shape depends on the routing, so a CUDA graph can hold it."""

import torch
import triton.language as tl
from torch import Tensor

from splitflash.kernels.interface import ExpertChoices, Matrix, MoEGate, Norm
from splitflash.kernels.triton.elementwise import activate
from splitflash.kernels.triton.launching import ceil_div, kernel, launch, next_power_of_two
from splitflash.kernels.triton.norms import (
    load_norm_weights,
    norm_arguments,
    num_warps_for,
    rms_norm,
)
from splitflash.kernels.triton.product_kernel import ExpertRows
from splitflash.kernels.triton.products import Products
from splitflash.kernels.triton.torch_ops import GroupedRouting

_BLOCK = 1024


class TritonExpertOps(GroupedRouting):
    _products: Products

    def route(self, logits: Tensor, gate: MoEGate) -> ExpertChoices:
        if gate.num_groups > 1:
            return self._route_in_groups(logits, gate)
        num_tokens, num_experts = logits.shape
        shares = logits.new_empty(num_tokens, gate.top_k)
        expert_ids = torch.empty_like(shares, dtype=torch.int64)
        launch(
            choose_experts,
            (num_tokens,),
            logits,
            logits if gate.bias is None else gate.bias,  # an unread pointer must still be given
            logits if gate.expert_scales is None else gate.expert_scales,
            expert_ids,
            shares,
            gate.scale,
            NUM_EXPERTS=num_experts,
            TOP_K=gate.top_k,
            HAS_BIAS=gate.bias is not None,
            HAS_EXPERT_SCALES=gate.expert_scales is not None,
            NORMALIZE=gate.normalized,
            BLOCK=next_power_of_two(num_experts),
            num_warps=1,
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
        num_tokens, top_k = choices.ids.shape
        num_local_experts = len(down.data)
        num_experts = num_experts or num_local_experts
        expert_rows = ExpertRows(
            rows=x.new_empty((num_local_experts, num_tokens), dtype=torch.int32),
            counts=x.new_empty(num_local_experts, dtype=torch.int32),
        )
        out = x.new_empty(num_tokens, down.outputs)
        launch(
            list_expert_rows,
            (num_local_experts,),
            choices.ids,
            expert_rows.rows,
            expert_rows.counts,
            num_tokens,
            top_k,
            first_expert,
            BLOCK=_BLOCK,
        )
        gate_ups = self._products.multiply_by_expert(x, gate_up, expert_rows, top_k, num_experts)
        activations = activate(gate_ups, gate_up.activation)
        expert_outputs = self._products.multiply_by_expert(
            activations, down, expert_rows, top_k, num_experts
        )
        # A norm needs all of an expert's output in one program.
        block = next_power_of_two(down.outputs) if output_norm else _BLOCK
        launch(
            sum_expert_outputs,
            (num_tokens, ceil_div(down.outputs, block)),
            expert_outputs,
            choices.ids,
            choices.weights,
            out,
            *norm_arguments(output_norm, x),
            first_expert,
            num_local_experts,
            WIDTH=down.outputs,
            TOP_K=top_k,
            HAS_NORM=output_norm is not None,
            BLOCK=block,
            num_warps=max(4, num_warps_for(block)),
        )
        return out


@kernel(aligned="logits")
def choose_experts(
    logits: tl.tensor,  # [token, expert]
    bias: tl.tensor,  # [expert]
    expert_scales: tl.tensor,  # [expert]
    expert_ids: tl.tensor,  # [token, choice]
    shares: tl.tensor,  # [token, choice]
    scale: float,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    HAS_EXPERT_SCALES: tl.constexpr,
    NORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program scores one token's experts, and takes the best that is left TOP_K times."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, BLOCK)
    is_left = experts < NUM_EXPERTS
    token_logits = tl.load(logits + token * NUM_EXPERTS + experts, is_left, other=float("-inf"))
    if HAS_BIAS:
        scores = tl.sigmoid(token_logits)
        choice_scores = scores + tl.load(bias + experts, is_left, other=0.0)
    else:
        scores = tl.exp(token_logits - tl.max(token_logits))
        scores /= tl.sum(scores)
        choice_scores = scores

    # An expert's list of rows has room for each token once. So even a row of NaN must choose no
    # expert twice, and NaN counts as -inf.
    choice_scores = tl.where(choice_scores == choice_scores, choice_scores, float("-inf"))
    ranks = tl.full([BLOCK], TOP_K, tl.int32)  # TOP_K marks an expert that is not chosen
    for rank in range(TOP_K):
        best_score = tl.max(tl.where(is_left, choice_scores, float("-inf")))
        best_expert = tl.min(tl.where(is_left & (choice_scores == best_score), experts, BLOCK))
        is_best = experts == best_expert
        ranks = tl.where(is_best, rank, ranks)
        is_left = is_left & ~is_best

    is_chosen = ranks < TOP_K
    if NORMALIZE:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + 1e-20
    if HAS_EXPERT_SCALES:
        scores *= tl.load(expert_scales + experts, is_chosen, other=0.0)
    tl.store(expert_ids + token * TOP_K + ranks, experts.to(tl.int64), is_chosen)
    tl.store(shares + token * TOP_K + ranks, scores * scale, is_chosen)


@kernel()
def list_expert_rows(
    expert_ids: tl.tensor,  # [token, choice]
    row_lists: tl.tensor,  # [local expert, token]
    row_counts: tl.tensor,  # [local expert]
    num_tokens: int,
    top_k: int,
    first_expert: int,
    BLOCK: tl.constexpr,
) -> None:
    """One program lists, in order, the rows that chose one of this rank's experts."""
    local_expert = tl.program_id(0)
    num_rows = num_tokens * top_k
    count = 0
    for first_row in range(0, num_rows, BLOCK):
        rows = first_row + tl.arange(0, BLOCK)
        chosen_ids = tl.load(expert_ids + rows, rows < num_rows, other=-1)
        matches = chosen_ids == first_expert + local_expert
        list_end = row_lists + local_expert * num_tokens + count
        tl.store(list_end + tl.cumsum(matches.to(tl.int32)) - 1, rows, matches)
        count += tl.sum(matches.to(tl.int32))
    tl.store(row_counts + local_expert, count)


@kernel(aligned="expert_outputs out norm_weight")
def sum_expert_outputs(
    expert_outputs: tl.tensor,  # [token, choice, WIDTH]. Other ranks' choices are not written.
    expert_ids: tl.tensor,  # [token, choice]
    shares: tl.tensor,  # [token, choice]
    out: tl.tensor,  # [token, WIDTH]
    norm_weight: tl.tensor,  # [WIDTH]
    eps: float,
    is_centred: int,
    scales_input: int,
    first_expert: int,
    num_local_experts: int,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    HAS_NORM: tl.constexpr,
    BLOCK: tl.constexpr,  # With a norm, it is at least WIDTH.
) -> None:
    """One program adds up BLOCK columns of one token's normed and weighted expert outputs."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    if HAS_NORM:
        weights = load_norm_weights(norm_weight + columns, columns < WIDTH, is_centred)
    total = tl.zeros([1, BLOCK], tl.float32)
    for choice in tl.static_range(TOP_K):
        row = token * TOP_K + choice
        local_expert = tl.load(expert_ids + row) - first_expert
        is_local = (local_expert >= 0) & (local_expert < num_local_experts)
        was_written = columns < tl.where(is_local, WIDTH, 0)
        values = tl.load(expert_outputs + row * WIDTH + columns, was_written, other=0.0)
        values = values.to(tl.float32)
        if HAS_NORM:
            # Another rank's choice is all zeros here, whose norm is NaN if eps is 0.
            normed = rms_norm(values, weights, eps, scales_input, WIDTH)
            values = tl.where(was_written, normed, 0.0)
        total += values * tl.load(shares + row)
    tl.store(out + token * WIDTH + columns, total.to(out.dtype.element_ty), columns < WIDTH)
