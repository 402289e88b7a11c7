"""Gives expected answers from code that is not ours: transformers and the `dflash` package."""

import time
from unittest import mock

import torch
from dflash import model as dflash

from splitflash.kernels.interface import UNLISTED_LOGIT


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


def record_draft_logits(oracle):
    """Return a list that gains the oracle's draft logits at each of its steps."""
    recorded = []
    compute_logits = oracle.compute_logits

    def recording_compute_logits(*args):
        recorded.append(compute_logits(*args))
        return recorded[-1]

    oracle.compute_logits = recording_compute_logits
    if hasattr(oracle, "candidate_selector"):
        _record_selector_scores(oracle.candidate_selector, recorded)
    return recorded


def _record_selector_scores(selector, recorded):
    """Replace each step's logits with the selector's scores, which it shows only to `argmax`."""
    select = selector.select

    def recording_select(hidden_states, logits, anchor, temperature):
        scores = []

        def recording_argmax(x, dim):
            scores.append(x)
            return x.argmax(dim)

        with mock.patch("torch.argmax", recording_argmax):
            token_ids, candidate_ids, _ = select(hidden_states, logits, anchor, temperature)
        unlisted = torch.full_like(logits, UNLISTED_LOGIT)
        recorded[-1] = unlisted.scatter(2, candidate_ids, torch.stack(scores, dim=1))
        return token_ids, candidate_ids, None

    selector.select = recording_select


@torch.inference_mode()
def assisted_draft_logits(assistant, target, prompt, num_tokens):
    """Return the draft logits of each step of transformers' own loop for a DFlash drafter.

    They are the plain products with the LM head, and so lack the target's scale and cap.
    """
    recorded = []

    def record(module, inputs, output):
        recorded.append(target.lm_head(output.last_hidden_state[0, 1:]))

    input_ids = torch.tensor([prompt])
    with assistant.register_forward_hook(record):
        target.generate(
            input_ids,
            attention_mask=torch.ones_like(input_ids),
            max_new_tokens=num_tokens,
            do_sample=False,
            eos_token_id=None,
            assistant_model=assistant,
            speculation_type="dflash",
        )
    return recorded


def assert_logits_close(actual, expected):
    """Allow for float32 sums in another order, and nothing more."""
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=1e-4)
