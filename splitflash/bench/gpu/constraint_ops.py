"""The cases for the ops that apply a request's constraints, and give its logprobs."""

from collections.abc import Iterator

import torch
from torch import Tensor

from splitflash.bench.gpu.check_setup import CheckSetup
from splitflash.kernels.interface import (
    NO_GRAMMAR,
    NO_LOGPROBS,
    ConstraintState,
    Kernels,
    TokenState,
)

_NUM_DRAFTS = 2
_UNEVEN_VOCAB_SIZE = 4203  # It ends inside a block of a kernel, and inside a word of a mask.


def constraints(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Constrain the target's logits, those of a draft, and those of a first token."""
    for vocab_size in (setup.shape.vocab_size, _UNEVEN_VOCAB_SIZE):
        with torch.device(setup.device):
            yield from constrained_logits(kernels, vocab_size)


def logprobs(setup: CheckSetup, kernels: Kernels) -> Iterator[Tensor]:
    """Give the logprobs of sampled tokens, with their ranks and the likeliest tokens."""
    for vocab_size in (setup.shape.vocab_size, _UNEVEN_VOCAB_SIZE):
        with torch.device(setup.device):
            yield from defined_logprobs(kernels, vocab_size)


def constrained_logits(kernels: Kernels, vocab_size: int) -> Iterator[Tensor]:
    state = _random_state(vocab_size)
    slots = torch.tensor([3, 0, 4, 1, 2])
    first_positions = torch.full_like(slots, 10)
    draft_ids = torch.randint(vocab_size, (len(slots), _NUM_DRAFTS))
    draft_ids[::2] = vocab_size - 1  # a draft that repeats counts twice
    for num_drafts, num_positions in ((_NUM_DRAFTS, _NUM_DRAFTS + 1), (1, 1), (0, 1)):
        logits = torch.randn(len(slots), num_positions, vocab_size) * 4
        earlier_drafts = draft_ids[:, :num_drafts].contiguous()
        kernels.apply_constraints(logits, state, slots, first_positions, earlier_drafts)
        yield logits


def defined_logprobs(kernels: Kernels, vocab_size: int) -> Iterator[Tensor]:
    # These are multiples of 1/2, so that many of the likeliest tokens tie.
    logits = (torch.randn(4, 2, vocab_size) * 4).round() / 2
    logits[0, :, ::3] = -torch.inf
    logits[0, :, -1] = 20
    token_ids = torch.randint(vocab_size // 3, (4, 2)) * 3 + 1
    num_tokens = [2, 1, 1, 2]
    num_top = [20, NO_LOGPROBS, 0, 3]
    result = kernels.gather_logprobs(
        logits, token_ids, torch.tensor(num_tokens), torch.tensor(num_top), max_top=20
    )
    for seq, count in enumerate(num_tokens):
        if num_top[seq] != NO_LOGPROBS:
            yield result.values[seq, :count]
            yield result.ranks[seq, :count]
        if num_top[seq] > 0:
            yield result.top_ids[seq, :count, : num_top[seq]]
            yield result.top_values[seq, :count, : num_top[seq]]


def _random_state(vocab_size: int) -> ConstraintState:
    """Slot 0 is unconstrained, 1 has penalties, 2 a bias too, and 3 and 4 have grammars.

    The first mask of slot 3 allows only a stop token, and its second also the very last token.
    """

    def sometimes(amount: int) -> Tensor:
        return (torch.rand(5, vocab_size) < 0.1) * amount

    token_states = sometimes(TokenState.IN_PROMPT) + sometimes(3 * TokenState.COUNT_UNIT)
    token_states[:, [0, vocab_size // 2]] += TokenState.IS_STOP
    masks_shape = (5, _NUM_DRAFTS + 1, -(-vocab_size // 32))
    masks = torch.randint(-(2**31), 2**31, masks_shape).to(torch.int32)
    masks[3, :2] = 0
    masks[3, :2, 0] = 1
    masks[3, 1, -1] = -(1 << (vocab_size - 1) % 32)  # the bits past the vocabulary mean nothing
    penalties = [[2, 2, 2], [1.3, 0.5, -0.25], [0.7, 0, 1], [1, 0, 0], [1.1, 0.1, 0]]
    return ConstraintState(
        is_constrained=torch.tensor([False, True, True, True, True]),
        token_states=token_states.to(torch.int32),
        penalties=torch.tensor(penalties),
        has_bias=torch.tensor([True, False, True, False, False]),
        biases=torch.randn(5, vocab_size) * sometimes(10),
        min_lengths=torch.tensor([99, 11, 12, 99, 0]),
        num_masks=torch.tensor([1, NO_GRAMMAR, NO_GRAMMAR, _NUM_DRAFTS + 1, 1]),
        masks=masks,
    )
