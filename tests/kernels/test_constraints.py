"""The native ops for constraints and logprobs give the reference's results, at every level."""

import pytest
import torch

from splitflash.bench.gpu.constraint_ops import constrained_logits, defined_logprobs
from tests.kernels.cases import REFERENCE

VOCAB_SIZES = [37, 256, 4203]


def results_of(case, kernels, vocab_size):
    torch.manual_seed(0)
    return list(case(kernels, vocab_size))


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_constrained_logits_have_the_references_bits(cpu, vocab_size):
    expected = results_of(constrained_logits, REFERENCE, vocab_size)
    actual = results_of(constrained_logits, cpu, vocab_size)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)

    # The first sequence is too short to stop, and its first mask allows nothing else.
    first_row, second_row, _ = actual[0][0]
    assert first_row.isfinite().nonzero().tolist() == [[0]]
    assert second_row.isfinite().nonzero().tolist() == [[vocab_size - 1]]


@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
def test_logprobs_equal_the_references(cpu, vocab_size):
    expected = results_of(defined_logprobs, REFERENCE, vocab_size)
    torch.testing.assert_close(results_of(defined_logprobs, cpu, vocab_size), expected)


def test_a_token_outside_the_vocabulary_is_refused(cpu):
    one = torch.ones(1, dtype=torch.int64)
    with pytest.raises(IndexError, match="token 8 is outside"):
        cpu.gather_logprobs(torch.zeros(1, 1, 8), torch.tensor([[8]]), one, one, max_top=1)
