"""Text streams as soon as it is certain, at linear cost, and joins to the tokenizer's own."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from splitflash.router.text.detokenizer import IncrementalDetokenizer
from splitflash.router.text.tokenizer import Tokenizer

SPECIAL = "<s>"
UNKNOWN = "an id beyond the vocabulary"


def byte_level_symbols(text):
    ((symbols, _),) = pre_tokenizers.ByteLevel(False, use_regex=False).pre_tokenize_str(text)
    return symbols


def byte_symbols(utf8):
    return [f"<0x{byte:02X}>" for byte in utf8]


# A byte-level token may be any slice of a text's bytes.
SAMPLE = byte_level_symbols("a é😀\ufffd")
SLICES = sorted({SAMPLE[start : start + size] for start in range(11) for size in (1, 2, 3)})
WORDS = ["▁Hello", "▁world", "▁", "\ufffd"]


class Vocabulary:
    """Decodes tokens that are given by their symbols."""

    def __init__(self, folder, symbols, decoder):
        self._ids = {symbol: token_id for token_id, symbol in enumerate([SPECIAL, *symbols])}
        backend = tokenizers.Tokenizer(tokenizers.models.BPE(self._ids, merges=[]))
        backend.decoder = decoder
        backend.add_special_tokens([SPECIAL])
        PreTrainedTokenizerFast(tokenizer_object=backend).save_pretrained(folder)
        self.tokenizer = Tokenizer(folder)
        self._ids[UNKNOWN] = 9999

    def decode(self, symbols):
        return self.tokenizer.decode([self._ids[symbol] for symbol in symbols])

    def stream(self, symbols, prompt=()):
        """Return each token's text, and last the text that was still held back."""
        prompt_token_ids = [self._ids[symbol] for symbol in prompt]
        detokenizer = IncrementalDetokenizer(self.tokenizer, prompt_token_ids, skip_special=True)
        texts = [detokenizer.push(self._ids[symbol]) for symbol in symbols]
        return [*texts, detokenizer.pending_text()]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    return Vocabulary(tmp_path_factory.mktemp("byte_level"), SLICES, decoders.ByteLevel())


@pytest.fixture(scope="module")
def byte_fallback(tmp_path_factory):
    """Llama 2's decoder drops a leading space, and spells rare characters as bytes."""
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    symbols = [*WORDS, *byte_symbols(range(256))]
    return Vocabulary(tmp_path_factory.mktemp("byte_fallback"), symbols, decoders.Sequence(steps))


def test_a_token_is_decoded_in_the_context_of_the_one_before(byte_fallback):
    texts = byte_fallback.stream(["▁world", "▁", "<0xC3>", "<0xA9>", "▁world"], prompt=["▁Hello"])
    assert texts == [" world", " ", "", "é", " world", ""]


@settings(max_examples=150)
@given(symbols=st.lists(st.sampled_from([*SLICES, SPECIAL, UNKNOWN]), max_size=30))
def test_any_byte_level_tokens_join_to_the_tokenizers_text(byte_level, symbols):
    assert "".join(byte_level.stream(symbols)) == byte_level.decode(symbols)


FALLBACK_PHRASES = [
    *([symbol] for symbol in [*WORDS, SPECIAL, UNKNOWN]),
    *(byte_symbols(char.encode()) for char in " é😀\ufffd"),
    # These runs of bytes are invalid from their start.
    *(["▁", *byte_symbols(utf8), "▁"] for utf8 in (b"\x80", b"\xf0\x9f", b"\xe6a\xc3\xa9\xc3\xa9")),
]


@settings(max_examples=150)
@given(phrases=st.lists(st.sampled_from(FALLBACK_PHRASES), max_size=12))
def test_words_and_fallback_bytes_join_to_the_tokenizers_text(byte_fallback, phrases):
    symbols = [symbol for phrase in phrases for symbol in phrase]
    assert "".join(byte_fallback.stream(symbols)) == byte_fallback.decode(symbols)


@pytest.mark.parametrize(
    ("kind", "first", "repeated"),
    [
        ("byte_level", "a", [SAMPLE[2]]),  # This is the first byte of "é".
        ("byte_level", "a", [SAMPLE[3]]),
        ("byte_level", "a", [SAMPLE[-3:]]),
        ("byte_level", SAMPLE[2], [SPECIAL]),
        ("byte_fallback", "▁Hello", ["<0xC3>"]),
        ("byte_fallback", "▁Hello", ["\ufffd"]),
        ("byte_fallback", "▁Hello", byte_symbols("\ufffd".encode())),
        ("byte_fallback", "▁Hello", [SPECIAL, UNKNOWN]),
    ],
)
def test_2000_tokens_without_a_plain_character_stream_at_linear_cost(
    request, monkeypatch, kind, first, repeated
):
    vocabulary = request.getfixturevalue(kind)
    symbols = [first, *repeated * 2000]
    expected = vocabulary.decode(symbols)
    lengths = []
    decode = vocabulary.tokenizer.decode

    def measured_decode(token_ids, **options):
        lengths.append(len(token_ids))
        return decode(token_ids, **options)

    monkeypatch.setattr(vocabulary.tokenizer, "decode", measured_decode)
    texts = vocabulary.stream(symbols)
    assert "".join(texts) == expected
    assert len(texts[-1]) <= 1
    assert sum(lengths) <= 10 * len(symbols)
