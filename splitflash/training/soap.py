"""This module implements a one-sided SOAP optimizer (arXiv 2409.11321).

Adam scales each element of a gradient by itself, which works poorly when the elements are
correlated. SOAP first rotates a matrix's gradient G into the eigenbasis of a running sum of
G @ G.T, where its rows are uncorrelated. It runs Adam there, and rotates the update back. That
learns more from a step than Adam does, and steps are what a CPU is short of.

Only the shorter side of a matrix is rotated, which costs about a tenth of a training step.
Parameters that are not matrices get plain Adam.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_BETA1 = 0.9  # Adam's decay of the first moment
_BETA2 = 0.98  # Adam's decay of the second moment
_EPSILON = 1e-12
_GRAM_DECAY = 0.95
_BASIS_UPDATE_INTERVAL_STEPS = 10
_WEIGHT_DECAY = 0.05  # for matrices only
# A matrix with this many inputs gets the learning rate as given. The rate of any other is scaled by
# 1 / sqrt(inputs), as its initial weights are.
_REFERENCE_FAN_IN = 576


class Soap:
    """This optimizer updates named parameters, and keeps all of its state in one flat dict.

    The keys of `state` are saved in the run folder, so they are part of its format. A matrix is
    viewed as `[short_side, long_side]`, and has these entries:

        NAME.mean    [short_side, long_side]: Adam's first moment, in the rotated basis
        NAME.square  [short_side, long_side]: Adam's second moment, in the rotated basis
        NAME.gram    [short_side, short_side]: the decayed sum of G @ G.T
        NAME.basis   [short_side, short_side]: the estimated eigenvectors of `gram`, one a row

    Any other parameter has only the two moments. The entry `steps` counts the steps taken.
    """

    def __init__(
        self,
        named_parameters: Iterable[tuple[str, Tensor]],
        rotation_dtype: torch.dtype = torch.float32,
    ) -> None:
        """Gradients and updates are rotated in `rotation_dtype`. The state is always float32."""
        self._rotation_dtype = rotation_dtype
        self._parameters = dict(named_parameters)
        self.state = {"steps": torch.zeros((), dtype=torch.int64)}
        for name, parameter in self._parameters.items():
            weight = _short_side_first(parameter.detach())
            self.state[f"{name}.mean"] = weight.new_zeros(weight.shape)
            self.state[f"{name}.square"] = weight.new_zeros(weight.shape)
            if parameter.dim() == 2:
                short_side = len(weight)
                self.state[f"{name}.gram"] = weight.new_zeros(short_side, short_side)
                self.state[f"{name}.basis"] = torch.eye(short_side, device=weight.device)

    @property
    def num_steps(self) -> int:
        return int(self.state["steps"])

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update every parameter that has a gradient, and clear that gradient."""
        self.state["steps"].add_(1)
        bias_correction = (1 - _BETA2**self.num_steps) ** 0.5 / (1 - _BETA1**self.num_steps)
        step_size = learning_rate * bias_correction
        for name, parameter in self._parameters.items():
            if parameter.grad is None:
                continue
            if parameter.dim() == 2:
                update = self._matrix_update(name, _short_side_first(parameter.grad))
                fan_in_scale = (_REFERENCE_FAN_IN / parameter.shape[1]) ** 0.5
                weight = _short_side_first(parameter)
                weight.mul_(1 - learning_rate * _WEIGHT_DECAY)
                weight.sub_(update, alpha=step_size * fan_in_scale)
            else:
                parameter.sub_(self._adam_update(name, parameter.grad), alpha=step_size)
            parameter.grad = None

    def _adam_update(self, name: str, gradient: Tensor) -> Tensor:
        """Add the gradient to Adam's moments, and return the update before bias correction."""
        first_moment = self.state[f"{name}.mean"]
        second_moment = self.state[f"{name}.square"]
        first_moment.lerp_(gradient, 1 - _BETA1)
        second_moment.mul_(_BETA2).addcmul_(gradient, gradient, value=1 - _BETA2)
        return first_moment / second_moment.sqrt().add_(_EPSILON)

    def _matrix_update(self, name: str, gradient: Tensor) -> Tensor:
        """Run Adam in the matrix's eigenbasis, and return the update in the original basis."""
        dtype = self._rotation_dtype
        gradient = gradient.to(dtype)
        self.state[f"{name}.gram"].mul_(_GRAM_DECAY).add_(gradient @ gradient.T)
        if self.num_steps % _BASIS_UPDATE_INTERVAL_STEPS == 1:
            self._update_basis(name)
        basis = self.state[f"{name}.basis"].to(dtype)
        update = self._adam_update(name, (basis @ gradient).float())
        return basis.T @ update.to(dtype)

    def _update_basis(self, name: str) -> None:
        """Estimate the eigenvectors of the Gram matrix anew, and carry the moments over to them."""
        gram = self.state[f"{name}.gram"]
        basis = self.state[f"{name}.basis"]
        first_moment = self.state[f"{name}.mean"]
        second_moment = self.state[f"{name}.square"]

        if self.num_steps == 1:
            new_basis = torch.linalg.eigh(gram).eigenvectors.flip(1).T  # largest eigenvalue first
        else:
            # One round of power iteration moves each direction only a little. The second moment
            # cannot be rotated, but stays valid as long as its rows are sorted with the directions.
            product = basis @ gram
            eigenvalue_estimates = (product * basis).sum(dim=1)
            order = eigenvalue_estimates.argsort(descending=True)
            second_moment.copy_(second_moment[order])
            new_basis = torch.linalg.qr(product[order].T).Q.T

        first_moment.copy_((new_basis @ basis.T) @ first_moment)
        basis.copy_(new_basis)


def _short_side_first(tensor: Tensor) -> Tensor:
    """Return a tall matrix as a transposed view, and any other tensor unchanged."""
    if tensor.dim() == 2 and tensor.shape[0] > tensor.shape[1]:
        return tensor.T
    return tensor
