"""Applies a request's constraints to its logits: bias, penalties, a grammar and `min_tokens`."""

from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from splitflash.messages import Job


class LogitsProcessor:
    """Follows one request's answer, and changes the logits of the tokens that come next.

    Each draft position is processed as if the drafts before it were already part of the answer.
    Wherever that position's token is kept, they are. So speculation changes no option's meaning.
    """

    def __init__(self, job: Job, output_token_ids: Sequence[int], device: str) -> None:
        assert job.constraints
        constraints = job.constraints
        self._constraints = constraints
        self._device = device
        penalizes_prompt = constraints.repetition_penalty != 1
        self._prompt_ids = self._to_ids(set(job.prompt_token_ids) if penalizes_prompt else [])
        self._stop_ids = self._to_ids(job.stop_token_ids)
        self._biased_ids = self._to_ids(constraints.logit_bias)
        self._biases = self._to_floats(constraints.logit_bias.values())
        self._output_counts: Counter[int] = Counter()
        self._num_output_tokens = 0
        self.accept_tokens(list(output_token_ids))

    def accept_tokens(self, token_ids: list[int]) -> None:
        self._output_counts.update(token_ids)
        self._num_output_tokens += len(token_ids)

    def apply(
        self, logits: Tensor, draft_token_ids: Sequence[int], forbidden: Tensor | None
    ) -> None:
        """Change in place the `[vocab]` logits of the token after the answer and these drafts.

        `forbidden` is the grammar's mask for that token.
        """
        constraints = self._constraints
        if constraints.logit_bias:
            logits[self._biased_ids] += self._biases
        if constraints.has_penalties:
            self._apply_penalties(logits, draft_token_ids)
        if forbidden is not None:
            logits.masked_fill_(forbidden, -torch.inf)
        if self._num_output_tokens + len(draft_token_ids) < constraints.min_tokens:
            self._forbid_stop_tokens(logits)

    def _apply_penalties(self, logits: Tensor, draft_token_ids: Sequence[int]) -> None:
        """The repetition penalty counts the prompt too. The other two count only the answer."""
        constraints = self._constraints
        counts = self._output_counts.copy()
        counts.update(draft_token_ids)
        output_ids = self._to_ids(counts)

        factor = constraints.repetition_penalty
        if factor != 1:
            seen_ids = torch.cat([self._prompt_ids, output_ids])
            seen = logits[seen_ids]
            logits[seen_ids] = torch.where(seen > 0, seen / factor, seen * factor)

        frequency_penalties = self._to_floats(counts.values()) * constraints.frequency_penalty
        logits[output_ids] -= frequency_penalties + constraints.presence_penalty

    def _forbid_stop_tokens(self, logits: Tensor) -> None:
        stop_logits = logits[self._stop_ids]
        logits[self._stop_ids] = -torch.inf
        # A grammar that is complete allows nothing but a stop. It then prevails over `min_tokens`.
        if logits.amax() == -torch.inf:
            logits[self._stop_ids] = stop_logits

    def _to_ids(self, token_ids: Iterable[int]) -> Tensor:
        return torch.tensor(list(token_ids), dtype=torch.int64, device=self._device)

    def _to_floats(self, values: Iterable[float]) -> Tensor:
        return torch.tensor(list(values), dtype=torch.float32, device=self._device)
