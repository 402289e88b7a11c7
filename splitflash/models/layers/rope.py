"""Builds the tables of cosines and sines that RoPE reads."""

import torch
from torch import Tensor

from splitflash.models.spec import RopeSpec

# The kernels always rotate. For a layer without RoPE, they turn one pair of dimensions by an angle
# of zero, which changes no value.
_NO_ROTATION = RopeSpec(inv_freq=(0.0,))


class RopeTables:
    """Makes one table for each variant of RoPE in a model, so that its layers share them."""

    def __init__(self, max_positions: int, device: str) -> None:
        self._max_positions = max_positions
        self._device = device
        self._tables: dict[RopeSpec, Tensor] = {}

    def get(self, spec: RopeSpec | None) -> Tensor:
        """Return float32 `[position, rotary_dim]`: each position's cosines, and then its sines."""
        spec = spec or _NO_ROTATION
        if spec not in self._tables:
            positions = torch.arange(self._max_positions).float()
            angles = torch.outer(positions, torch.tensor(spec.inv_freq))
            table = torch.cat([angles.cos(), angles.sin()], dim=1) * spec.attention_factor
            self._tables[spec] = table.to(self._device)
        return self._tables[spec]
