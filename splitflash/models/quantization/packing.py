"""Takes integer codes out of the int32 words in which GPTQ, AWQ and compressed-tensors pack them.

A word has its first code in its lowest bits, except in AWQ. So on a little-endian host, a row of
words is already a row of our bytes. Words are sliced before anything is copied, and a weight's
codes are never widened to a byte each.
"""

import torch
from torch import Tensor

from splitflash.kernels.quantized import split_nibbles

_WORD_BITS = 32
_AWQ_CODES_PER_WORD = 8
# From its lowest nibble up, an AWQ word holds these of its eight outputs.
_AWQ_OUTPUT_BY_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
_LOW_NIBBLES = 0x0F0F0F0F


def num_words(num_codes: int, bits: int) -> int:
    return -(-num_codes * bits // _WORD_BITS)


def packed_codes(words: Tensor, bits: int, run: slice) -> Tensor:
    """Return `[row, byte]` for a run of each row's codes. `words` may be a transposed view."""
    covering_words, within = _covering_words(run, _WORD_BITS // bits)
    codes = _as_bytes(words[:, covering_words])
    return codes[:, within.start * bits // 8 : within.stop * bits // 8]


def unpacked_codes(words: Tensor, bits: int, run: slice) -> Tensor:
    """Return the same run with a byte for each code, as zero points are held."""
    covering_words, within = _covering_words(run, _WORD_BITS // bits)
    codes = _as_bytes(words[:, covering_words])
    return (split_nibbles(codes) if bits == 4 else codes)[:, within]


def awq_packed_codes(words: Tensor, outputs: slice, inputs: slice) -> Tensor:
    """Return `[output, byte]` from `[input, word]`, where a word has 4-bit codes of 8 outputs."""
    covering_words, within = _covering_words(outputs, _AWQ_CODES_PER_WORD)
    words = words[inputs, covering_words]
    even_inputs, odd_inputs = words[0::2], words[1::2]
    num_pairs, words_per_input = even_inputs.shape

    codes = torch.empty(words_per_input, _AWQ_CODES_PER_WORD, num_pairs, dtype=torch.uint8)
    for half in (0, 1):
        # Take one half of every byte. Each byte of `pairs` then has two inputs of one output.
        firsts = (even_inputs >> 4 * half) & _LOW_NIBBLES
        seconds = (odd_inputs >> 4 * half) & _LOW_NIBBLES
        pairs = _as_bytes((firsts | seconds << 4).T)  # [word, pair * 4 + byte]
        for byte, output in enumerate(_AWQ_OUTPUT_BY_NIBBLE[half::2]):
            codes[:, output] = pairs[:, byte::4]
    return codes.flatten(0, 1)[within]


def awq_unpacked_codes(words: Tensor, outputs: slice) -> Tensor:
    """Return `[row, output]` from `[row, word]`, with a byte for each code."""
    covering_words, within = _covering_words(outputs, _AWQ_CODES_PER_WORD)
    nibbles = split_nibbles(_as_bytes(words[:, covering_words]))
    nibble_by_output = torch.tensor(_AWQ_OUTPUT_BY_NIBBLE).argsort()
    codes = nibbles.unflatten(1, (-1, _AWQ_CODES_PER_WORD))[..., nibble_by_output]
    return codes.flatten(1)[:, within]


def _covering_words(run: slice, codes_per_word: int) -> tuple[slice, slice]:
    """Return the words that hold a run of codes, and where the run is among those words' codes."""
    first_word, offset = divmod(run.start, codes_per_word)
    words = slice(first_word, -(-run.stop // codes_per_word))
    return words, slice(offset, offset + run.stop - run.start)


def _as_bytes(words: Tensor) -> Tensor:
    """Return `[row, byte]`, which is a view if each row's words are adjacent."""
    if words.stride(1) != 1:
        # `contiguous` would leave the stride of a single column as it is, which `view` refuses.
        words = torch.empty(words.shape, dtype=words.dtype).copy_(words)
    return words.view(torch.uint8)
