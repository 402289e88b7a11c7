"""The model's answers and its states for them, in shards on disk."""

from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor


def choose_taps(depth: int) -> tuple[int, ...]:
    """The middle of a model knows most about the tokens before, and its end about those to come."""
    return tuple(sorted({depth * 11 // 20, depth * 17 // 20, depth - 1}))


class Sample(NamedTuple):
    tokens: Tensor  # [position + 1]: a prompt and its answer, whose last token has no state
    states: Tensor  # [position, tap, hidden]. The last tap is what the model's head reads.
    prompt_length: int

    @property
    def answer_length(self) -> int:
        return len(self.tokens) - self.prompt_length


class Corpus:
    """Samples in the order in which they were finished. Their states stay on disk until read."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.samples: list[Sample] = []
        self.sources: list[int] = []  # the number of each one's prompt
        self.answer_tokens = 0
        for path in sorted(folder.glob("shard-*.safetensors")):
            self._open(path)

    def add(self, samples: dict[int, Sample]) -> None:
        """One more shard, whole or not at all."""
        if not samples:
            return
        index = [(n, len(sample.states), sample.prompt_length) for n, sample in samples.items()]
        tensors = {
            "index": torch.tensor(index),
            "tokens": torch.cat([sample.tokens for sample in samples.values()]),
            "states": torch.cat([sample.states for sample in samples.values()]),
        }
        path = self._folder / f"shard-{len(self.samples):09}.safetensors"
        save_whole(tensors, path)
        self._open(path)

    def _open(self, path: Path) -> None:
        file = safe_open(path, framework="pt")
        sources, lengths, prompt_lengths = file.get_tensor("index").T.tolist()
        tokens = file.get_tensor("tokens").split([length + 1 for length in lengths])
        self.samples += map(
            Sample, tokens, file.get_tensor("states").split(lengths), prompt_lengths
        )
        self.sources += sources
        self.answer_tokens += sum(lengths) + len(lengths) - sum(prompt_lengths)


def save_whole(tensors: dict[str, Tensor], path: Path) -> None:
    """An interrupt leaves the file as it was."""
    partial = path.with_suffix(".partial")
    partial.touch()
    mode = partial.stat().st_mode  # safetensors would let only its owner read it
    save_file(tensors, partial, metadata={"format": "pt"})
    partial.chmod(mode)
    partial.replace(path)
