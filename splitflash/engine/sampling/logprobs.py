"""Computes a prompt's logprobs, which the host waits for. An answer's come from the sampler."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.messages import Logprob
from splitflash.models.transformer import Transformer

# Each token's logits are a whole vocabulary, so a prompt's are computed a few tokens at a time.
_PROMPT_TOKENS_AT_A_TIME = 64


def _gather_logprobs(logits: Tensor, token_ids: Sequence[int], num_top: int) -> list[Logprob]:
    """Return each token's logprob from its row of `logits`, with that row's likeliest tokens."""
    logprobs = logits[: len(token_ids)].log_softmax(dim=1)
    index = torch.tensor(token_ids, device=logprobs.device)[:, None]
    chosen = logprobs.gather(1, index)[:, 0]
    top_values, top_ids = logprobs.topk(min(num_top, logprobs.shape[1]), dim=1)
    ranks = (logprobs > chosen[:, None]).sum(dim=1) + 1
    rows = zip(chosen.tolist(), top_ids.tolist(), top_values.tolist(), ranks.tolist(), strict=True)
    return [Logprob(*row) for row in rows]


def compute_prompt_logprobs(
    model: Transformer, hidden_states: Tensor, next_token_ids: Sequence[int], num_top: int
) -> list[Logprob]:
    """Return the logprob of the token after each hidden state. A prompt's last state has none."""
    logprobs = []
    for start in range(0, len(next_token_ids), _PROMPT_TOKENS_AT_A_TIME):
        rows = slice(start, start + _PROMPT_TOKENS_AT_A_TIME)
        logits = model.logits(hidden_states[rows])
        logprobs += _gather_logprobs(logits, next_token_ids[rows], num_top)
    return logprobs
