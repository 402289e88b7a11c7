"""A plain oracle for the constraints: one request and one position at a time, on the host."""

from collections import Counter

import torch


def constrain(logits, job, answer, allowed=None):
    """Return the `[vocab]` logits of the token after `answer`. `allowed` is a grammar's mask."""
    logits = logits.clone()
    constraints = job.constraints
    if constraints is None:
        return logits
    for token_id, bias in constraints.logit_bias.items():
        logits[token_id] += bias

    factor = constraints.repetition_penalty
    seen_ids = sorted({*job.prompt_token_ids, *answer})
    seen = logits[seen_ids]
    logits[seen_ids] = torch.where(seen > 0, seen / factor, seen * factor)

    counts = Counter(answer)
    penalties = torch.tensor(list(counts.values())) * constraints.frequency_penalty
    logits[list(counts)] -= penalties + constraints.presence_penalty

    if allowed is not None:
        logits[~allowed] = -torch.inf
    if len(answer) < constraints.min_tokens:
        without_stops = logits.clone()
        without_stops[list(job.stop_token_ids)] = -torch.inf
        # A grammar that is complete allows nothing but a stop. It then prevails.
        if without_stops.amax() > -torch.inf:
            return without_stops
    return logits
