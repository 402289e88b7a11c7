"""Builds the tables of cosines and sines that RoPE reads."""

import torch
from torch import Tensor

from splitflash.models.spec import RopeSpec


class RopeTables:
    """Makes one table for each variant of RoPE in a model, so that its layers share them."""

    def __init__(self, max_positions: int, device: str) -> None:
        self._max_positions = max_positions
        self._device = device
        self._tables: dict[RopeSpec, Tensor] = {}

    def get(self, spec: RopeSpec) -> Tensor:
        """Return float32 `[position, rotary_dim]`: each position's cosines, and then its sines."""
        if spec not in self._tables:
            positions = torch.arange(self._max_positions).float()
            angles = torch.outer(positions, torch.tensor(spec.inv_freq))
            table = torch.cat([angles.cos(), angles.sin()], dim=1) * spec.attention_factor
            self._tables[spec] = table.to(self._device)
        return self._tables[spec]
