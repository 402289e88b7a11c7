"""A step's decode items, in batches whose sequences each have equally many drafts.

The target runs once over all batches. Only the sampler takes them one by one, since its tensors are
`[sequence, position, vocab]`. A graph has a single batch.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from splitflash.engine.sampling.sampler import Drafts, Sampler
from splitflash.messages import Job


class DecodeBatch(NamedTuple):
    """Holds some of a step's decode items. In each tensor, the padding follows the requests."""

    jobs: Sequence[Job]  # a graph is captured with none
    item_indices: Sequence[int]  # of these requests, in the plan's decode items
    slots: Tensor
    anchors: Tensor
    sampler: Sampler
    drafts: Drafts  # there are none before the draft stage

    @property
    def query_len(self) -> int:
        """The target runs so many tokens of each sequence: its anchor and its drafts."""
        return 1 + self.drafts.token_ids.shape[1]

    def split_by_draft_length(self) -> list["DecodeBatch"]:
        """Return a batch for each number of drafts that the drafter's confidence has left."""
        lengths = self.drafts.lengths
        if lengths is None or min(lengths) == max(lengths):
            return [self]
        num_padding = len(self.slots) - len(self.jobs)
        indices_by_length = group_indices(lengths + [0] * num_padding)
        return [self._select(indices, length) for length, indices in indices_by_length.items()]

    def _select(self, indices: list[int], num_draft_tokens: int) -> "DecodeBatch":
        rows = self.slots.new_tensor(indices)
        token_ids, scores, *_ = self.drafts
        if scores is not None:
            scores = scores[:, :num_draft_tokens][rows] if num_draft_tokens else None
        request_indices = [index for index in indices if index < len(self.jobs)]
        return DecodeBatch(
            jobs=[self.jobs[index] for index in request_indices],
            item_indices=[self.item_indices[index] for index in request_indices],
            slots=self.slots[rows],
            anchors=self.anchors[rows],
            sampler=self.sampler.select(indices),
            drafts=Drafts(token_ids[:, :num_draft_tokens][rows], scores),
        )


def group_indices(lengths: Iterable[int]) -> dict[int, list[int]]:
    """Return the indices at which each length occurs, in order."""
    indices_by_length = defaultdict(list)
    for index, length in enumerate(lengths):
        indices_by_length[length].append(index)
    return indices_by_length
