"""This module encodes JSON in fragments, so that no single call renders or holds a large reply.

Each fragment takes little work to make. One may be empty, which only marks a place to pause.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec

# JSON always escapes this byte, so it cannot occur in anything that is encoded around it.
_PLACEHOLDER = b"\0"
_NUMBERS_PER_FRAGMENT = 1024
_BYTES_PER_FRAGMENT = 32 << 10


class Deferred:
    """Stands for a JSON value whose fragments are made only as they are written."""

    def __init__(self, fragments: Iterable[bytes]) -> None:
        self.fragments = fragments


def encode_fragments(value: Any, *, prefix: bytes = b"", suffix: bytes = b"") -> Iterable[bytes]:
    """Encode a value that may have `Deferred` parts. Without any, it is one fragment."""
    try:
        return [prefix + msgspec.json.encode(value) + suffix]
    except TypeError:
        # It has such a part. Nearly all chunks have none, and so are spared the slower way.
        return _encode_around_deferred(value, prefix, suffix)


def _encode_around_deferred(value: Any, prefix: bytes, suffix: bytes) -> Iterator[bytes]:
    parts: list[Deferred] = []

    def hold_place(part: Deferred) -> msgspec.Raw:
        parts.append(part)
        return msgspec.Raw(_PLACEHOLDER)

    encoded = prefix + msgspec.json.encode(value, enc_hook=hold_place) + suffix
    for part in parts:
        before, _, encoded = encoded.partition(_PLACEHOLDER)
        yield before
        yield from part.fragments
    yield encoded


def encode_items(items: Iterable[Any]) -> bytes:
    """Encode some consecutive items of an array, without its brackets."""
    return msgspec.json.encode(list(items))[1:-1]


def deferred_array(encoded_items: Iterable[bytes]) -> Deferred:
    """Join results of `encode_items`, none of them empty, into one array."""

    def fragments() -> Iterator[bytes]:
        yield b"["
        separator = b""
        for items in encoded_items:
            yield separator + items
            separator = b","
        yield b"]"

    return Deferred(fragments())


def deferred_json(encoded: bytes) -> msgspec.Raw | Deferred:
    """Stand for a value that is encoded already. It is deferred if it is long."""
    if len(encoded) <= _BYTES_PER_FRAGMENT:
        return msgspec.Raw(encoded)
    starts = range(0, len(encoded), _BYTES_PER_FRAGMENT)
    return Deferred(encoded[start : start + _BYTES_PER_FRAGMENT] for start in starts)


def number_array(*sequences: Sequence[int]) -> list[int] | Deferred:
    """Return one array of the numbers in all the sequences. It is deferred if it is long."""
    if sum(map(len, sequences)) <= _NUMBERS_PER_FRAGMENT:
        return [number for sequence in sequences for number in sequence]
    return deferred_array(
        encode_items(sequence[start : start + _NUMBERS_PER_FRAGMENT])
        for sequence in sequences
        for start in range(0, len(sequence), _NUMBERS_PER_FRAGMENT)
    )
