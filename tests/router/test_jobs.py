"""A job has the sampling that was asked for, or is refused in words that clients know."""

import re

import pytest

from splitflash.messages import SamplingOptions
from splitflash.router.protocol.errors import ApiError
from tests.router.test_input_processor import job_for, load_served_model


@pytest.fixture(scope="module")
def model(tiny):
    return load_served_model(tiny.model)


def test_a_top_p_of_0_is_greedy_at_any_temperature(model):
    assert job_for(model, prompt="a", top_p=0, temperature=2).sampling == SamplingOptions()


def overflow_message(model, **fields):
    with pytest.raises(ApiError) as refusal:
        job_for(model, **fields)
    assert (refusal.value.status, refusal.value.code) == (400, "context_length_exceeded")
    # LiteLLM looks for these words.
    assert f"This model's maximum context length is {model.max_model_len} " in str(refusal.value)
    return str(refusal.value)


@pytest.mark.parametrize("is_counted", [True, False])
def test_a_prompt_that_is_too_long_has_anthropics_words_and_numbers(model, is_counted):
    limit = model.max_prompt_tokens
    message = overflow_message(model, prompt="a" * (limit + 1 if is_counted else 100_000))
    numbers = re.search(r"prompt is too long\D*(\d+) tokens > (\d+) maximum", message).groups()
    assert numbers == (str(limit + 1), str(limit))


def test_a_max_tokens_that_does_not_fit_has_the_sum(model):
    message = overflow_message(model, prompt="abc", max_tokens=9000)
    assert f"exceed context limit: 3 + 9000 > {model.max_model_len}" in message
