"""This module whitens a student's inputs: it decorrelates their channels and evens out their sizes.

In a target's hidden states a few channels dwarf all the others. A linear layer that reads them raw
is slow to learn anything from the small ones. So a student learns a weight W over whitened inputs,
and computes `W @ (M @ x)` with a fixed whitening matrix M. The saved drafter holds the product
`W @ M`, which is an ordinary weight, so serving knows nothing of this.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from splitflash.training.students.layers import make_linear, rms_normalize
from splitflash.training.teacher import Teacher

# This is added to every eigenvalue. It limits how much a direction with little variance is
# amplified, which keeps the saved product within the precision of bfloat16.
_EIGENVALUE_DAMPING = 0.05


def whitening_matrix(x: Tensor, damping: float = _EIGENVALUE_DAMPING) -> Tensor:
    """Return M, `[size, size]`, such that `x @ M.T` has uncorrelated channels of about unit size.

    `x` is `[num_rows, size]`. Its mean is not subtracted, because the layers have no bias. Each
    channel is first scaled to unit size. M then applies the inverse square root of the scaled
    channels' second-moment matrix, which is known as ZCA whitening.
    """
    channel_scales = x.square().mean(dim=0).clamp(min=1e-12).rsqrt()
    second_moments = x.T @ x / len(x) * channel_scales * channel_scales[:, None]
    eigenvalues, eigenvectors = torch.linalg.eigh(second_moments)
    inverse_roots = (eigenvalues.clamp(min=0) + damping).rsqrt()
    return (eigenvectors * inverse_roots) @ eigenvectors.T * channel_scales


def embedding_whitening_matrix(teacher: Teacher) -> Tensor:
    """Return the whitening matrix for RMS-normalized embeddings of the corpus's tokens.

    Each distinct token counts once, because rare tokens must be told apart as well as common ones.
    """
    seen_embeddings = teacher.embedding[teacher.token_counts > 0]
    return whitening_matrix(rms_normalize(seen_embeddings))


class AuxProjection(nn.Module):
    """This is a drafter's `fc`, which projects a token's aux hidden states to one fused state."""

    whitenings: Tensor  # [num_inputs, hidden_size, hidden_size]: a matrix for each input state

    def __init__(self, calibration_states: Tensor) -> None:
        """Fit the whitening to `calibration_states`, `[num_rows, num_inputs, hidden_size]`."""
        super().__init__()
        _, num_inputs, hidden_size = calibration_states.shape
        self.weight = make_linear(num_inputs * hidden_size, hidden_size).weight
        matrices = [whitening_matrix(states) for states in calibration_states.unbind(1)]
        self.register_buffer("whitenings", torch.stack(matrices))

    def folded_weight(self) -> Tensor:
        """Return the weight for raw states, as `[hidden_size, num_inputs * hidden_size]`."""
        num_inputs, hidden_size, _ = self.whitenings.shape
        weight_per_input = self.weight.unflatten(1, (num_inputs, hidden_size)).transpose(0, 1)
        return (weight_per_input @ self.whitenings).transpose(0, 1).flatten(1)

    def forward(self, states: Tensor) -> Tensor:
        """Map `[num_rows, num_inputs, hidden_size]` to `[num_rows, hidden_size]`."""
        return F.linear(states.flatten(1), self.folded_weight())
