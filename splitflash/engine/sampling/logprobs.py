"""Log-probabilities are the model's own: before any penalty, temperature or mask."""

from collections.abc import Sequence

import torch
from torch import Tensor

from splitflash.messages import Logprob
from splitflash.models.transformer import Transformer

_ROWS_AT_A_TIME = 64  # of a prompt's logits, which are a whole vocabulary each


def read_logprobs(logits: Tensor, tokens: Sequence[int], top: int) -> list[Logprob]:
    """Each token's, from its row of `logits`, with the `top` likeliest of that row."""
    rows = logits[: len(tokens)].log_softmax(dim=1)
    index = torch.tensor(tokens, device=rows.device)[:, None]
    values, ids = rows.topk(min(top, rows.shape[1]), dim=1)
    chosen = rows.gather(1, index)[:, 0].tolist()
    return list(map(Logprob, chosen, ids.tolist(), values.tolist()))


def score_prompt(
    model: Transformer, states: Tensor, following: Sequence[int], top: int
) -> list[Logprob]:
    """Of the token that follows each state. A prompt's last state has none."""
    logprobs = []
    for start in range(0, len(following), _ROWS_AT_A_TIME):
        rows = slice(start, start + _ROWS_AT_A_TIME)
        logprobs += read_logprobs(model.logits(states[rows]), following[rows], top)
    return logprobs
