"""The router's tokenizer keeps nothing of the texts that it has encoded."""

import ctypes
import random
import string

from splitflash.router.text.tokenizer import Tokenizer


class MallocInfo(ctypes.Structure):
    """This is glibc's `mallinfo2`, of whose ten counts the eighth is the bytes in use."""

    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("bytes_in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def heap_bytes_in_use():
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = MallocInfo
    return mallinfo2().bytes_in_use


def test_words_that_were_never_seen_before_take_no_memory_for_good(tiny):
    tokenizer = Tokenizer(tiny.model)
    rng = random.Random(0)
    tokenizer.encode("first use")
    bytes_before = heap_bytes_in_use()
    for _ in range(2000):
        tokenizer.encode("".join(rng.choices(string.ascii_letters, k=100)))
    assert heap_bytes_in_use() - bytes_before < 1 << 20  # a cache of them takes over 6 MiB
