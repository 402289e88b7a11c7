"""These tests compare training's shortcuts with the plain maths that they stand for."""

import torch
from torch.nn import functional as F

from splitflash.training.corpus import Sample
from splitflash.training.distillation import DistillationTargets
from splitflash.training.minibatch import Minibatch
from splitflash.training.students.layers import RMSNorm
from splitflash.training.students.whitening import whitening_matrix


def random_targets(vocab_size=11, hidden_size=8, num_positions=9):
    """Return targets for one sample, and the label that each of its rows should have."""
    token_ids = torch.randint(vocab_size, (num_positions + 1,))
    states = torch.randn(num_positions, 2, hidden_size)
    batch = Minibatch([Sample(token_ids, states, num_prompt_tokens=3)], "cpu")
    lm_head = torch.randn(vocab_size, hidden_size)
    targets = DistillationTargets(batch, torch.arange(vocab_size), lm_head)
    teacher_probs = (states[:, -1] @ lm_head.T).softmax(dim=1)
    labels = 0.7 * teacher_probs + 0.3 * F.one_hot(teacher_probs.argmax(dim=1), vocab_size)
    return targets, labels


def test_the_loss_has_the_gradient_of_weighted_cross_entropy_with_soft_labels():
    torch.manual_seed(0)
    targets, labels = random_targets()
    rows = torch.tensor([3, 8, 5, 5])
    loss_weights = torch.rand(len(rows))
    logits = torch.randn_like(labels[rows], requires_grad=True)

    cross_entropy = F.cross_entropy(logits, labels[rows], reduction="none") @ loss_weights

    (expected,) = torch.autograd.grad(cross_entropy, logits)
    (actual,) = torch.autograd.grad(targets.loss(logits, rows, loss_weights).loss, logits)
    torch.testing.assert_close(actual, expected)


def test_the_rescored_loss_has_the_gradient_of_its_two_cross_entropies():
    torch.manual_seed(0)
    targets, all_labels = random_targets()
    rows = torch.tensor([3, 8, 5, 5])
    labels = all_labels[rows]
    loss_weights = torch.rand(len(rows))
    logits = torch.randn_like(labels, requires_grad=True)
    top_columns = logits.topk(4).indices
    bias = torch.randn(len(rows), 4, requires_grad=True)

    plain = F.cross_entropy(logits, labels, reduction="none")
    scores = logits.gather(1, top_columns) + bias
    rescored = F.cross_entropy(scores, labels.gather(1, top_columns), reduction="none")

    expected = torch.autograd.grad((plain + rescored) / 2 @ loss_weights, (logits, bias))
    loss = targets.rescored_loss(logits, top_columns, bias, rows, loss_weights).loss
    torch.testing.assert_close(torch.autograd.grad(loss, (logits, bias)), expected)


def test_the_norm_has_the_value_and_the_gradients_of_torchs():
    torch.manual_seed(0)
    norm = RMSNorm(8)
    norm.weight.data.normal_()
    x = torch.randn(3, 5, 8, requires_grad=True)
    output_gradient = torch.randn_like(x)

    actual = norm(x)
    expected = F.rms_norm(x, (8,), norm.weight, eps=1e-6)

    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(
        torch.autograd.grad(actual, (x, norm.weight), output_gradient),
        torch.autograd.grad(expected, (x, norm.weight), output_gradient),
    )


def test_whitening_decorrelates_channels_and_evens_out_their_sizes():
    torch.manual_seed(0)
    x = torch.randn(1000, 4)
    x[:, 1] += x[:, 0]
    x[:, 2] *= 1000

    whitened = x @ whitening_matrix(x).T

    # The tolerance allows for the damping, which leaves directions of small variance too small.
    second_moments = whitened.T @ whitened / len(x)
    torch.testing.assert_close(second_moments, torch.eye(4), atol=0.1, rtol=0)
