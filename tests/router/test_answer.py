"""An accepted block is never treated as one token."""

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import decoders
from transformers import PreTrainedTokenizerFast

from splitflash.messages import Job, JobOutput, PrefillStats
from splitflash.router.api.schema import Generation
from splitflash.router.text.answer import Answer
from splitflash.router.text.tokenizer import Detokenizer, Tokenizer

TEXT = "ab aab 日本語 😀👍🏽 é\nend"


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny.model)


def follow(tokenizer, tokens, cuts, **options):
    answer, pieces, start = (
        Answer(Job("a", [5], len(tokens)), tokenizer, Generation(**options)),
        [],
        0,
    )
    for end in sorted({1, *cuts, len(tokens)} & set(range(1, len(tokens) + 1))):
        prefill_stats = None if start else PrefillStats("local", 0, 0, 0)
        reason = "length" if end == len(tokens) else None
        pieces.append(answer.take(JobOutput("a", tokens[start:end], reason, prefill_stats)))
        start = end
        if answer.whole.finish_reason:
            break
    assert "".join(piece.text for piece in pieces) == answer.whole.text
    assert 1 + sum(answer.accepted_per_step) == len(answer.whole.token_ids)
    return answer.whole, pieces


@given(st.sets(st.integers(1, 40)), st.integers(1, 40))
def test_e2_characters_split_across_steps(tokenizer, cuts, length):
    tokens = tokenizer.encode(TEXT)[:length]
    whole, pieces = follow(tokenizer, tokens, cuts)
    assert whole.text == TEXT.encode()[:length].decode(errors="replace")
    assert not any("\ufffd" in piece.text for piece in pieces[:-1])


@pytest.mark.parametrize("block", [1, 3, 8])
def test_e1_every_slice_as_a_stop(tokenizer, block):
    tokens, cuts = tokenizer.encode(TEXT), range(1, 50, block)
    for stop in {TEXT[i:j] for i in range(len(TEXT)) for j in range(i + 1, len(TEXT) + 1)}:
        before = TEXT[: TEXT.index(stop)]
        whole, _ = follow(tokenizer, tokens, cuts, stop=[stop, "end!"])
        assert (whole.text, whole.finish_reason, whole.stop_reason) == (before, "stop", stop)
        assert len(whole.token_ids) == len((before + stop).encode())
        kept, _ = follow(tokenizer, tokens, cuts, stop=stop, include_stop_str_in_output=True)
        assert kept.text == before + stop


def test_a_token_whose_text_depends_on_the_one_before(tmp_path):
    """As in Llama 2, where decoding drops a leading space and rare characters come as bytes."""
    symbols = ["<unk>", "▁Hello", "▁world", "▁", *(f"<0x{byte:02X}>" for byte in "é".encode())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({s: i for i, s in enumerate(symbols)}, []))
    steps = (
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    )
    backend.decoder = decoders.Sequence(list(steps))
    PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(tmp_path)
    detokenizer = Detokenizer(Tokenizer(tmp_path), [1], skip_special=True)
    assert [detokenizer.push(token) for token in (2, 3, 4, 5, 2)] == [
        " world",
        " ",
        "",
        "é",
        " world",
    ]


def test_the_start_of_a_stop_that_never_ends_is_given_back(tokenizer):
    whole, pieces = follow(tokenizer, tokenizer.encode(TEXT), range(50), stop="end of it")
    assert (whole.text, whole.finish_reason, pieces[-1].text) == (TEXT, "length", "end")


def test_a_stop_within_min_tokens_does_not_count(tokenizer):
    whole, _ = follow(tokenizer, tokenizer.encode(TEXT), [], stop="ab", min_tokens=2)
    assert whole.text == "ab a"
