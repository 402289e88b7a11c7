"""These tests compare training's shortcuts with the plain maths that they stand for."""

import torch
from torch.nn import functional as F

from splitflash.training.corpus import Sample
from splitflash.training.distillation import DistillationTargets
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.whitening import whitening_matrix


def test_the_loss_has_the_gradient_of_weighted_cross_entropy_with_soft_labels():
    torch.manual_seed(0)
    vocab_size, hidden_size, num_positions = 11, 8, 9
    token_ids = torch.randint(vocab_size, (num_positions + 1,))
    states = torch.randn(num_positions, 2, hidden_size)
    batch = Minibatch([Sample(token_ids, states, num_prompt_tokens=3)], "cpu")
    lm_head = torch.randn(vocab_size, hidden_size)
    targets = DistillationTargets(batch, torch.arange(vocab_size), lm_head)
    rows = torch.tensor([3, 8, 5, 5])
    loss_weights = torch.rand(len(rows))
    logits = torch.randn(len(rows), vocab_size, requires_grad=True)

    teacher_probs = (states[rows, -1] @ lm_head.T).softmax(dim=1)
    labels = 0.7 * teacher_probs + 0.3 * F.one_hot(teacher_probs.argmax(dim=1), vocab_size)
    cross_entropy = F.cross_entropy(logits, labels, reduction="none") @ loss_weights

    (expected,) = torch.autograd.grad(cross_entropy, logits)
    (actual,) = torch.autograd.grad(targets.loss(logits, rows, loss_weights).loss, logits)
    torch.testing.assert_close(actual, expected)


def test_whitening_decorrelates_channels_and_evens_out_their_sizes():
    torch.manual_seed(0)
    x = torch.randn(1000, 4)
    x[:, 1] += x[:, 0]
    x[:, 2] *= 1000

    whitened = x @ whitening_matrix(x).T

    # The tolerance allows for the damping, which leaves directions of small variance too small.
    second_moments = whitened.T @ whitened / len(x)
    torch.testing.assert_close(second_moments, torch.eye(4), atol=0.1, rtol=0)
