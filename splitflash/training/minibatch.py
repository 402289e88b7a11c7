"""Samples laid end to end, with a row for each position that has a state."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.training.corpus import Sample

# A corpus has short prompts. A jump in the positions of some shows the student long distances.
_STRETCHED_SHARE = 0.25
_LONGEST_JUMP = 4096


class Minibatch:
    def __init__(
        self, samples: Sequence[Sample], device: str, stretch: random.Random | None = None
    ) -> None:
        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts)).to(device)

        self.lengths = [len(sample.states) for sample in samples]
        lengths = torch.tensor(self.lengths, device=device)
        prompt_lengths = torch.tensor([sample.prompt_length for sample in samples], device=device)

        self.states = joined([sample.states for sample in samples]).float()  # [row, tap, hidden]
        self.tokens = joined([sample.tokens[:-1] for sample in samples])
        self.following = joined([sample.tokens[1:] for sample in samples])
        self.owners = torch.repeat_interleave(lengths)  # the sample of each row
        self.offsets = joined([torch.arange(length) for length in self.lengths])
        self.positions = joined([_positions(sample, stretch) for sample in samples])
        self.rows_after = lengths[self.owners] - self.offsets - 1
        # The rows that a block may start at: those whose token the model wrote.
        self.anchors = (self.offsets >= prompt_lengths[self.owners]).nonzero()[:, 0]

    def steps(self, accepted: Tensor) -> int:
        """How many blocks the answers take, given the drafts accepted at each of `anchors`."""
        counts, rows_after = accepted.tolist(), self.rows_after[self.anchors].tolist()
        steps = at = 0
        while at < len(counts):
            at += min(counts[at], rows_after[at]) + 1
            steps += 1
        return steps


def _positions(sample: Sample, stretch: random.Random | None) -> Tensor:
    positions = torch.arange(len(sample.states))
    if stretch and stretch.random() < _STRETCHED_SHARE:
        positions[stretch.randrange(sample.prompt_length) :] += stretch.randrange(_LONGEST_JUMP)
    return positions
