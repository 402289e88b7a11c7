"""Text and stops do not depend on how many tokens each step brings."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from splitflash.messages import Job, JobOutput, PrefillStats
from splitflash.router.protocol.requests import GenerationRequest
from splitflash.router.text.output_processor import OutputProcessor
from splitflash.router.text.stop_strings import StopStrings
from splitflash.router.text.tokenizer import Tokenizer

TEXT = "ab aab 日本語 😀👍🏽 é\nend"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    """The tiny model's tokenizer has one token for each byte."""
    return Tokenizer(tiny.model)


def process_in_steps(tokenizer, token_ids, step_ends, **fields):
    """Feed the tokens as a worker would, and return the whole output and its deltas.

    The first step has one token, like prefill's. Further steps end at the `step_ends`.
    """
    job = Job("a", prompt_token_ids=[5], max_tokens=len(token_ids))
    processor = OutputProcessor([job], GenerationRequest(**fields), tokenizer)
    inner_ends = [end for end in step_ends if end < len(token_ids)]
    boundaries = sorted({0, 1, *inner_ends, len(token_ids)})

    deltas = []
    for start, end in itertools.pairwise(boundaries):
        job_output = JobOutput(
            id=job.id,
            token_ids=token_ids[start:end],
            finish_reason="length" if end == len(token_ids) else None,
            prefill_stats=PrefillStats("local", 0, 0, 0) if start == 0 else None,
        )
        # Steps go on after a stop string, as they do until a worker hears of the abort.
        if delta := processor.process(job_output):
            deltas.append(delta)

    (choice,) = processor.choices
    assert processor.finished
    assert "".join(delta.text for delta in deltas) == choice.output.text
    assert 1 + sum(choice.num_tokens_per_step) == len(choice.output.token_ids)
    return choice.output, deltas


@given(step_ends=st.sets(st.integers(1, 40)), num_tokens=st.integers(1, 40))
def test_a_character_may_be_split_across_steps(tokenizer, step_ends, num_tokens):
    token_ids = tokenizer.encode(TEXT)[:num_tokens]
    output, deltas = process_in_steps(tokenizer, token_ids, step_ends)
    assert output.text == TEXT.encode()[:num_tokens].decode(errors="replace")
    assert not any("\ufffd" in delta.text for delta in deltas[:-1])


@pytest.mark.parametrize("tokens_per_step", [1, 3, 8])
def test_any_slice_of_the_text_works_as_a_stop_string(tokenizer, tokens_per_step):
    token_ids = tokenizer.encode(TEXT)
    step_ends = range(1, len(token_ids), tokens_per_step)
    slices = {TEXT[start:end] for start, end in itertools.combinations(range(len(TEXT) + 1), 2)}
    for stop in slices:
        text_before = TEXT[: TEXT.index(stop)]
        output, _ = process_in_steps(tokenizer, token_ids, step_ends, stop=[stop, "end!"])
        assert output.text == text_before
        assert (output.finish_reason, output.stop_reason) == ("stop", stop)
        assert len(output.token_ids) == len((text_before + stop).encode())

        output, _ = process_in_steps(
            tokenizer, token_ids, step_ends, stop=stop, include_stop_str_in_output=True
        )
        assert output.text == text_before + stop


def test_the_start_of_a_stop_string_is_released_when_the_answer_ends(tokenizer):
    token_ids = tokenizer.encode(TEXT)
    step_ends = range(len(token_ids))
    output, deltas = process_in_steps(tokenizer, token_ids, step_ends, stop="end of it")
    assert (output.text, output.finish_reason) == (TEXT, "length")
    assert deltas[-1].text == "end"


def test_a_stop_string_within_min_tokens_does_not_count(tokenizer):
    output, _ = process_in_steps(tokenizer, tokenizer.encode(TEXT), [], stop="ab", min_tokens=2)
    assert output.text == "ab a"


def test_held_text_is_not_searched_again_for_each_stop_string(tokenizer, monkeypatch):
    checks = []
    could_grow_to_match = StopStrings._could_grow_to_match

    def counted(stops, text):
        checks.append(text)
        return could_grow_to_match(stops, text)

    monkeypatch.setattr(StopStrings, "_could_grow_to_match", counted)
    stop = ["a" * 255 + "b", *(f"a{index:0255}" for index in range(31))]
    output, _ = process_in_steps(tokenizer, tokenizer.encode("a" * 1000 + "b"), [], stop=stop)
    assert output.text == "a" * (1000 - 255)
    assert len(checks) <= 2 * 1000
