"""Answers from code that is not ours."""

import time
from unittest import mock

import torch
from dflash import model as dflash


@torch.inference_mode()
def greedy(model, prompt, count):
    """transformers' next `count` tokens, with no stop at EOS."""
    ids = torch.tensor([prompt])
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=count,
        do_sample=False,
        eos_token_id=None,
    )
    return output[0, len(prompt) :].tolist()


def speculate(drafter, target, prompt, count, stop=None):
    """The `dflash` package's tokens, and its accepted counts while a whole block fits."""
    with mock.patch.object(dflash, "_cuda_time", time.perf_counter):
        stats = dflash.dflash_generate(
            drafter, target, torch.tensor([prompt]), count, stop, return_stats=True
        )
    whole, done = [], 0
    for accepted in stats.acceptance_lengths:
        if done + drafter.block_size <= count:
            whole.append(accepted)
        done += accepted
    return stats.output_ids[0, len(prompt) :].tolist(), whole
