"""The options that change a token's logits by what came before it."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from splitflash.engine.sampling.grammar import Grammar, Vocabulary
from splitflash.messages import Job


class Steering:
    """One request's. Each slot of a block is steered as if the drafts before it were the answer.

    They are, wherever that slot's token is kept. So speculation changes no option's meaning.
    """

    def __init__(
        self, job: Job, answer: Sequence[int], vocabulary: Vocabulary | None, device: str
    ) -> None:
        assert job.constraints
        self._rules, self._device = job.constraints, device
        self._prompt = self._ids(
            set(job.prompt_token_ids) if job.constraints.repetition_penalty != 1 else []
        )
        self._stops = self._ids(job.stop_token_ids)
        self._biased = self._ids(job.constraints.logit_bias)
        self._bias = self._floats(job.constraints.logit_bias.values())
        self._counts: Counter[int] = Counter()
        self._length = 0
        self._grammar = None
        if job.constraints.grammar:
            assert vocabulary
            self._grammar = Grammar(vocabulary, job.constraints.grammar)
        self.accept(list(answer))

    @property
    def error(self) -> str:
        return self._grammar.error if self._grammar else ""

    def accept(self, tokens: list[int]) -> None:
        self._counts.update(tokens)
        self._length += len(tokens)
        if self._grammar:
            self._grammar.accept(tokens)

    def apply(self, logits: Tensor, drafts: Sequence[int]) -> None:
        """Change the `[vocab]` logits of the token that follows the answer and these drafts."""
        rules = self._rules
        if rules.logit_bias:
            logits[self._biased] += self._bias
        if rules.repetition_penalty != 1 or rules.frequency_penalty or rules.presence_penalty:
            self._penalize(logits, drafts)
        forbidden = self._grammar.forbidden(tuple(drafts)) if self._grammar else None
        if forbidden is not None:
            logits.masked_fill_(forbidden.to(self._device), -torch.inf)
        if self._length + len(drafts) < rules.min_tokens:
            stops = logits[self._stops]
            logits[self._stops] = -torch.inf
            if logits.amax() == -torch.inf:  # the grammar is complete, and that prevails
                logits[self._stops] = stops

    def _penalize(self, logits: Tensor, drafts: Sequence[int]) -> None:
        """Repetition counts the prompt too. Frequency and presence count only the answer."""
        rules, counts = self._rules, self._counts.copy()
        counts.update(drafts)
        said = self._ids(counts)
        if (factor := rules.repetition_penalty) != 1:
            seen = torch.cat([self._prompt, said])
            values = logits[seen]
            logits[seen] = torch.where(values > 0, values / factor, values * factor)
        times = self._floats(counts.values())
        logits[said] -= times * rules.frequency_penalty + rules.presence_penalty

    def _ids(self, tokens: Iterable[int]) -> Tensor:
        return torch.tensor(list(tokens), dtype=torch.int64, device=self._device)

    def _floats(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=self._device)
