"""The corpus stores the target's answers, and its aux hidden states for them, in shards on disk.

A shard is a safetensors file that holds several samples, one after another. Its name and its three
tensors are part of the run folder's format:

    index   [num_samples, 3]: each sample's id, number of positions and prompt length
    tokens  [num_positions + num_samples]: the samples' token ids
    states  [num_positions, num_aux_layers, hidden_size]: their aux hidden states
"""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from splitflash.training.atomic_files import save_tensors


def choose_aux_layer_ids(num_layers: int) -> tuple[int, ...]:
    """Return the target layers whose outputs the corpus stores, in ascending order.

    The middle of a model knows most about the preceding tokens, and its end about those to come,
    so these are the layers at 55% and 85% of the depth, and the last one. In a very shallow model
    some of them coincide. The run folder does not record the ids, so this rule is part of its
    format.
    """
    layer_ids = {num_layers * 11 // 20, num_layers * 17 // 20, num_layers - 1}
    return tuple(sorted(layer_ids))


class Sample(NamedTuple):
    """A sample is one prompt with the target's answer and the target's states for both."""

    # [num_positions + 1]. The answer's last token was sampled but never run, so it has no state.
    token_ids: Tensor
    # [num_positions, num_aux_layers, hidden_size]. The last layer's state is taken after the final
    # norm, so it is what the target's LM head reads.
    aux_hidden_states: Tensor
    num_prompt_tokens: int

    @property
    def num_positions(self) -> int:
        """Return the number of tokens that have a state."""
        return len(self.aux_hidden_states)

    @property
    def num_answer_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens


class Corpus:
    """A corpus lists the samples of a folder's shards, in the order in which they were finished.

    The shards are memory-mapped, so a sample's states stay on disk until something reads them.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.samples: list[Sample] = []
        self.sample_ids: list[int] = []  # for each sample, the id under which it was prompted
        self.num_answer_tokens = 0
        for path in sorted(folder.glob("shard-*.safetensors")):
            self._load_shard(path)

    def add_shard(self, samples_by_id: dict[int, Sample]) -> None:
        """Write the samples as a new shard, atomically, and append them to the corpus."""
        if not samples_by_id:
            return
        index = [
            (sample_id, sample.num_positions, sample.num_prompt_tokens)
            for sample_id, sample in samples_by_id.items()
        ]
        samples = samples_by_id.values()
        tensors = {
            "index": torch.tensor(index),
            "tokens": torch.cat([sample.token_ids for sample in samples]),
            "states": torch.cat([sample.aux_hidden_states for sample in samples]),
        }
        path = self._folder / f"shard-{len(self.samples):09}.safetensors"
        save_tensors(tensors, path)
        self._load_shard(path)

    def _load_shard(self, path: Path) -> None:
        shard = safe_open(path, framework="pt")
        sample_ids, seq_lens, prompt_lens = shard.get_tensor("index").T.tolist()
        token_ids = shard.get_tensor("tokens").split([seq_len + 1 for seq_len in seq_lens])
        states = shard.get_tensor("states").split(seq_lens)
        for i, sample_id in enumerate(sample_ids):
            sample = Sample(token_ids[i], states[i], num_prompt_tokens=prompt_lens[i])
            self.samples.append(sample)
            self.sample_ids.append(sample_id)
            self.num_answer_tokens += sample.num_answer_tokens
