"""Takes integer codes out of the int32 words in which GPTQ, AWQ and compressed-tensors pack them.

A word has its first code in its lowest bits, except in AWQ. So on a little-endian host, a row of
words is already a row of our bytes. Words are sliced before anything is copied, and a weight's
codes are never widened to a byte each.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from splitflash.kernels.quantized import split_nibbles

_WORD_BITS = 32
_AWQ_CODES_PER_WORD = 8
# From its lowest nibble up, an AWQ word holds these of its eight outputs.
_AWQ_OUTPUT_BY_NIBBLE = (0, 2, 4, 6, 1, 3, 5, 7)
_AWQ_BLOCK_INPUTS = 256  # so many are transposed at once, which keeps the temporaries small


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
    num_inputs, words_per_input = words.shape
    shape = (words_per_input, _AWQ_CODES_PER_WORD, num_words(num_inputs, bits=4))
    by_output = torch.empty(shape, dtype=torch.int32)
    blocks = words.split(_AWQ_BLOCK_INPUTS)
    destinations = by_output.split(_AWQ_BLOCK_INPUTS // _AWQ_CODES_PER_WORD, dim=2)
    for block, destination in zip(blocks, destinations, strict=True):
        transposed = _transpose_nibbles(block)
        for nibble, output in enumerate(_AWQ_OUTPUT_BY_NIBBLE):
            destination[:, output] = transposed[:, nibble].T
    return by_output.flatten(0, 1).view(torch.uint8)[within, : num_inputs // 2]


def awq_unpacked_codes(words: Tensor, outputs: slice) -> Tensor:
    """Return `[row, output]` from `[row, word]`, with a byte for each code."""
    covering_words, within = _covering_words(outputs, _AWQ_CODES_PER_WORD)
    nibbles = split_nibbles(_as_bytes(words[:, covering_words]))
    nibble_by_output = torch.tensor(_AWQ_OUTPUT_BY_NIBBLE).argsort()
    codes = nibbles.unflatten(1, (-1, _AWQ_CODES_PER_WORD))[..., nibble_by_output]
    return codes.flatten(1)[:, within]


def _transpose_nibbles(words: Tensor) -> Tensor:
    """Take each eight words of a column as a square of 8 by 8 nibbles, and transpose the squares.

    Given `[row, column]`, word `[square, n, column]` of the result has nibble `n` of eight rows.
    Working on whole words is several times faster than moving bytes.
    """
    padded = F.pad(words, (0, 0, 0, -len(words) % 8))  # this is a copy, even without padding
    squares = padded.unflatten(0, (-1, 8))
    # Swap the two off-diagonal quarters of every block of 2 by 2, then 4 by 4, and then 8 by 8.
    for size, mask in ((1, 0x0F0F0F0F), (2, 0x00FF00FF), (4, 0x0000FFFF)):
        upper, lower = squares.unflatten(1, (-1, 2, size)).unbind(dim=2)
        difference = ((upper >> 4 * size) ^ lower) & mask
        lower ^= difference
        upper ^= difference << 4 * size
    return squares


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
