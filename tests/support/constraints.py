"""An oracle for the constraints: transformers' processors, on one position at a time."""

import torch
from transformers import (
    MinNewTokensLengthLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SequenceBiasLogitsProcessor,
)


def openai_penalties(num_prompt_tokens, frequency, presence):
    """Return a processor for the two penalties that transformers lacks."""

    def process(token_ids, logits):
        counts = token_ids[0, num_prompt_tokens:].bincount(minlength=logits.shape[1])
        return logits - counts * frequency - (counts > 0) * presence

    return process


def constrain(logits, job, answer):
    """Return the `[vocab]` logits of the token after `answer`. The job has no grammar."""
    if job.constraints is None:
        return logits
    token_ids = torch.tensor([job.prompt_token_ids + answer])
    for process in _processors(job):
        logits = process(token_ids, logits[None])[0]
    return logits


def _processors(job):
    constraints = job.constraints
    num_prompt_tokens = len(job.prompt_token_ids)
    if constraints.logit_bias:
        biases = {(token_id,): bias for token_id, bias in constraints.logit_bias.items()}
        yield SequenceBiasLogitsProcessor(biases)
    yield RepetitionPenaltyLogitsProcessor(float(constraints.repetition_penalty))
    yield openai_penalties(
        num_prompt_tokens, constraints.frequency_penalty, constraints.presence_penalty
    )
    stop_ids = torch.tensor(list(job.stop_token_ids))
    yield MinNewTokensLengthLogitsProcessor(num_prompt_tokens, constraints.min_tokens, stop_ids)
