"""These are the closed-form fits from which the students' initial circuits are made."""

import torch
from torch import Tensor

from splitflash.training.students.layers import rms_normalize
from splitflash.training.students.whitening import whitening_matrix


def fit_linear_map(inputs: Tensor, outputs: Tensor, damping: float = 1.0) -> Tensor:
    """Return W such that `inputs @ W.T` is close to `outputs`, by ridge regression."""
    regularized_gram = inputs.T @ inputs + damping * torch.eye(inputs.shape[1])
    return torch.linalg.solve(regularized_gram, inputs.T @ outputs).T


def fit_logit_directions(token_vectors: Tensor, lm_head: Tensor) -> Tensor:
    """Return the map from a token's vector to the state that sets its logit most apart.

    Both arguments have a row for each token, and the map is applied as `vector @ map`. For one
    token, that state is its row of the LM head times the inverse of the rows' covariance.
    """
    head_whitening = whitening_matrix(lm_head)
    best_states = rms_normalize(lm_head @ head_whitening.T @ head_whitening)
    return fit_linear_map(token_vectors, best_states).T


def subtract_sample_means(x: Tensor, sample_indices: Tensor) -> Tensor:
    """Subtract from each row of `x` the mean of the rows that belong to the same sample."""
    row_counts = torch.bincount(sample_indices).clamp(min=1)
    sums = x.new_zeros(len(row_counts), x.shape[1]).index_add_(0, sample_indices, x)
    means = sums / row_counts[:, None]
    return x - means[sample_indices]
