"""A minibatch packs samples end to end, without padding, for one step of training."""

import random
from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.training.corpus import Sample

# The corpus has only short prompts, but a drafter also serves long ones. So some samples skip a
# random number of positions inside their prompt, which shows the student long RoPE distances.
_POSITION_SKIP_PROBABILITY = 0.25
_MAX_POSITION_SKIP = 4096


class Minibatch:
    """A minibatch has one row for each token that has a state: all but each sample's last.

    Attributes:
        seq_lens: The number of rows of each sample.
        aux_hidden_states: The target's states, as `[num_rows, num_aux_layers, hidden_size]`.
        token_ids: Each row's token. This tensor and the next five are `[num_rows]`.
        next_token_ids: The token that follows each row's.
        sample_indices: The sample that each row belongs to.
        offsets: Each row's index within its sample.
        positions: Each row's RoPE position, which is its offset unless positions were skipped.
        num_later_rows: How many rows of the same sample follow each row.
        anchor_rows: The rows, in ascending order, whose token the target generated. In serving,
            only such a token can be an anchor: the last sampled token, from which drafting starts.
    """

    def __init__(
        self, samples: Sequence[Sample], device: str, skip_rng: random.Random | None = None
    ) -> None:
        """Pack the samples. Positions are skipped only if `skip_rng` is given."""

        def pack(per_sample: list[Tensor]) -> Tensor:
            return torch.cat(per_sample).to(device)

        self.seq_lens = [sample.num_positions for sample in samples]
        seq_lens = torch.tensor(self.seq_lens, device=device)
        prompt_lens = torch.tensor([sample.num_prompt_tokens for sample in samples], device=device)

        self.aux_hidden_states = pack([sample.aux_hidden_states for sample in samples]).float()
        self.token_ids = pack([sample.token_ids[:-1] for sample in samples])
        self.next_token_ids = pack([sample.token_ids[1:] for sample in samples])
        self.sample_indices = torch.repeat_interleave(seq_lens)
        self.offsets = pack([torch.arange(seq_len) for seq_len in self.seq_lens])
        self.positions = pack([_rope_positions(sample, skip_rng) for sample in samples])
        self.num_later_rows = seq_lens[self.sample_indices] - self.offsets - 1
        is_generated = self.offsets >= prompt_lens[self.sample_indices]
        self.anchor_rows = is_generated.nonzero()[:, 0]

    def count_decode_steps(self, num_accepted: Tensor) -> int:
        """Return how many speculative decode steps it would take to generate the answers.

        `num_accepted` has, for each of `anchor_rows`, the number of drafts that are accepted when
        drafting starts there. A step yields those drafts and one token of the target's own, which
        is the next step's anchor.
        """
        accepted_counts = num_accepted.tolist()
        later_row_counts = self.num_later_rows[self.anchor_rows].tolist()
        num_steps = 0
        anchor_index = 0
        while anchor_index < len(accepted_counts):
            # A step cannot run past the end of its sample into the next one.
            num_drafts = min(accepted_counts[anchor_index], later_row_counts[anchor_index])
            anchor_index += num_drafts + 1
            num_steps += 1
        return num_steps


def _rope_positions(sample: Sample, skip_rng: random.Random | None) -> Tensor:
    positions = torch.arange(sample.num_positions)
    if skip_rng is not None and skip_rng.random() < _POSITION_SKIP_PROBABILITY:
        first_shifted = skip_rng.randrange(sample.num_prompt_tokens)
        positions[first_shifted:] += skip_rng.randrange(_MAX_POSITION_SKIP)
    return positions
