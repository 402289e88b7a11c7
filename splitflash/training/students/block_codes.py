"""This module fits the linear maps with which a block student's circuits read their inputs.

A code is a short vector that stands for a token, or for how a text ends. Where two places have
nearly the same code, a copy head takes them for the same phrase. `block_circuit.py` writes these
maps into the weights.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.training.minibatch import Minibatch
from splitflash.training.students.fitting import fit_linear_map, subtract_sample_means
from splitflash.training.students.layers import rms_normalize
from splitflash.training.students.whitening import whitening_matrix
from splitflash.training.teacher import Teacher

_CODE_DAMPING = 0.2
_READER_DAMPING = 0.05
# In the fit of the readers the mask has this weight, and all other tokens together have 1.
_MASK_WEIGHT = 0.05


class Codes(NamedTuple):
    """These linear maps read a row's whitened inputs. Each has `code_size` outputs.

    The code of the text up to token t is `token` of row t plus `state` of row t - 1. The other two
    recover that code from a later row, as well as a linear map can. They are a copy head's keys:
    the row that matches the anchor's code then holds a token that followed the same text.
    """

    token: Tensor  # reads the embedding
    state: Tensor  # this and the next two read the embedding and the middle layer's state
    one_back: Tensor  # reads row t + 1
    two_back: Tensor  # reads row t + 2


class BlockReaders(NamedTuple):
    """These linear maps read the normalized embedding of an anchor or of the mask."""

    constant: Tensor  # [hidden_size]: gives -1 for every token
    is_mask: Tensor  # [hidden_size]: gives 1 for the mask, and 0 for other tokens
    token_code: Tensor  # [code_size, hidden_size]: gives `Codes.token`, and 0 for the mask


def fit_codes(inputs: Tensor, batch: Minibatch, code_size: int) -> Codes:
    """Find the code of a text's end that the next row's inputs give away best.

    `inputs` has each row's whitened embedding and middle-layer state, side by side. This is
    canonical correlation analysis: once both sides are whitened, the leading singular vectors of
    their cross-covariance are the directions in which they agree most.
    """
    hidden_size = inputs.shape[1] // 2
    # Only answers count. All prompts share a chat template, whose rows would agree best of all.
    rows = batch.anchor_rows
    last_row = len(inputs) - 1

    def centered(offset: int) -> Tensor:
        # What all rows of a sample have in common cannot tell them apart, so it is removed.
        shifted = inputs[(rows + offset).clamp(max=last_row)]
        is_inside = batch.num_later_rows[rows, None] >= offset
        return subtract_sample_means(shifted * is_inside, batch.sample_indices[rows])

    # The text's side has token t's embedding and all inputs of row t - 1, as a draft block does.
    text_side = torch.cat([centered(0)[:, :hidden_size], centered(-1)], dim=1)
    next_side = centered(1)
    text_whitening = whitening_matrix(text_side, damping=_CODE_DAMPING)
    next_whitening = whitening_matrix(next_side, damping=_CODE_DAMPING)
    covariance = text_whitening @ (text_side.T @ next_side) @ next_whitening.T
    left, _, right = torch.linalg.svd(covariance, full_matrices=False)
    text_map = left.T[:code_size] @ text_whitening

    # The code is now fixed, so reading it from two rows later is a plain regression.
    text_codes = text_side @ text_map.T
    later_side = centered(2)
    two_back = text_codes.T @ later_side @ next_whitening.T @ next_whitening
    two_back /= (later_side @ two_back.T).std().clamp(min=1e-6)
    return Codes(
        token=text_map[:, :hidden_size],
        state=text_map[:, hidden_size:],
        one_back=right[:code_size] @ next_whitening,
        two_back=two_back,
    )


def fit_block_readers(teacher: Teacher, mask_token: Tensor, token_vectors: Tensor) -> BlockReaders:
    """Fit the readers on the corpus's tokens, and on the mask, which is the last row below.

    `token_vectors` has a row for each token that the corpus has. A row's first half is its code.
    """
    seen_ids = teacher.token_counts.nonzero()[:, 0]
    inputs = rms_normalize(teacher.embedding[torch.cat([seen_ids, mask_token[None]])])
    is_mask = F.pad(torch.zeros(len(seen_ids), 1), (0, 0, 0, 1), value=1)
    codes = F.pad(token_vectors.chunk(2, dim=1)[0], (0, 0, 0, 1))
    outputs = torch.cat([-torch.ones_like(is_mask), is_mask, codes], dim=1)

    # Common tokens count for more than rare ones.
    token_weights = teacher.token_counts[seen_ids].float().sqrt()
    weights = F.pad(token_weights / token_weights.sum(), (0, 1), value=_MASK_WEIGHT)
    scales = weights[:, None].sqrt()
    maps = fit_linear_map(inputs * scales, outputs * scales, damping=_READER_DAMPING)
    return BlockReaders(constant=maps[0], is_mask=maps[1], token_code=maps[2:])
