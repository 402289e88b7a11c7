"""SOAP (arXiv 2409.11321): Adam in the eigenbasis of each matrix's gradients.

It learns more from a step than Adam does, and steps are what a CPU is short of. Only a matrix's
shorter side is rotated, which costs about a tenth of a step.
"""

from collections.abc import Iterable

import torch
from torch import Tensor

_MOMENTUM, _SCALE_MEMORY, _BASIS_MEMORY = 0.9, 0.98, 0.95
_REFRESH_EVERY = 10  # steps
_DECAY = 0.05
_USUAL_INPUTS = 576  # of a matrix that takes steps at the given rate


class Soap:
    """Vectors get plain Adam."""

    def __init__(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        self._parameters = dict(parameters)
        self.state = {"steps": torch.zeros((), dtype=torch.int64)}
        for name, parameter in self._parameters.items():
            flat = _wide(parameter.detach())
            self.state[f"{name}.mean"] = flat.new_zeros(flat.shape)
            self.state[f"{name}.square"] = flat.new_zeros(flat.shape)
            if parameter.dim() == 2:
                self.state[f"{name}.gram"] = flat.new_zeros(len(flat), len(flat))
                self.state[f"{name}.basis"] = torch.eye(len(flat), device=flat.device)

    @torch.no_grad()
    def step(self, rate: float) -> None:
        steps = int(self.state["steps"].add_(1))
        correction = (1 - _SCALE_MEMORY**steps) ** 0.5 / (1 - _MOMENTUM**steps)
        for name, parameter in self._parameters.items():
            if parameter.grad is None:
                continue
            weight, gradient = _wide(parameter), _wide(parameter.grad)
            mean, square = self.state[f"{name}.mean"], self.state[f"{name}.square"]
            if parameter.dim() == 2:
                gradient = self._rotate(name, gradient, steps)
            mean.lerp_(gradient, 1 - _MOMENTUM)
            square.mul_(_SCALE_MEMORY).addcmul_(gradient, gradient, value=1 - _SCALE_MEMORY)
            update, size = mean / square.sqrt().add_(1e-12), rate * correction
            if parameter.dim() == 2:
                update = self.state[f"{name}.basis"].T @ update
                weight.mul_(1 - rate * _DECAY)
                size *= (_USUAL_INPUTS / parameter.shape[1]) ** 0.5  # as the weights themselves
            weight.sub_(update, alpha=size)
            parameter.grad = None

    def _rotate(self, name: str, gradient: Tensor, steps: int) -> Tensor:
        gram, basis, mean = (self.state[f"{name}.{part}"] for part in ("gram", "basis", "mean"))
        gram.addmm_(gradient, gradient.T, beta=_BASIS_MEMORY)
        if steps % _REFRESH_EVERY == 1:
            if steps == 1:
                fresh = torch.linalg.eigh(gram).eigenvectors.flip(1).T
            else:  # a power iteration, sorted, keeps each direction beside its scales
                product = basis @ gram
                order = (product * basis).sum(dim=1).argsort(descending=True)
                square = self.state[f"{name}.square"]
                square.copy_(square[order])
                fresh = torch.linalg.qr(product[order].T).Q.T
            mean.copy_((fresh @ basis.T) @ mean)
            basis.copy_(fresh)
        return basis @ gradient


def _wide(tensor: Tensor) -> Tensor:
    return tensor.T if tensor.dim() == 2 and tensor.shape[0] > tensor.shape[1] else tensor
