"""Gives expected answers from code that is not ours: transformers and the `dflash` package."""

import time
from unittest import mock

import torch
from dflash import model as dflash


@torch.inference_mode()
def greedy(model, prompt, num_tokens):
    """Return transformers' next `num_tokens` token ids. It does not stop at EOS."""
    input_ids = torch.tensor([prompt])
    output = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=num_tokens,
        do_sample=False,
        eos_token_id=None,
    )
    return output[0, len(prompt) :].tolist()


@torch.no_grad()
def logits(model, token_ids):
    """Return transformers' logits at every position, as `[token, vocab]`."""
    return model(torch.tensor([token_ids])).logits[0]


def speculate(drafter, target, prompt, num_tokens, stop=None):
    """Return the `dflash` package's token ids, and how many of them each step yielded.

    The last steps are left out of the counts, since the package shortens their draft blocks.
    """
    with mock.patch.object(dflash, "_cuda_time", time.perf_counter):
        stats = dflash.dflash_generate(
            drafter, target, torch.tensor([prompt]), num_tokens, stop, return_stats=True
        )
    trace = []
    num_generated = 0
    for num_yielded in stats.acceptance_lengths:
        if num_generated + drafter.block_size <= num_tokens:
            trace.append(num_yielded)
        num_generated += num_yielded
    return stats.output_ids[0, len(prompt) :].tolist(), trace


def assert_logits_close(actual, expected):
    """Allow for float32 sums in another order, and nothing more."""
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
