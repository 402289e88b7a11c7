"""Gives freed memory back to the operating system."""

import ctypes


def trim_heap() -> None:
    """Release the free pages of every thread's heap. Other threads run meanwhile.

    On its own, glibc releases only the end of a heap. So one small live allocation would keep all
    that a burst of large requests has left before it.
    """
    ctypes.CDLL(None).malloc_trim(0)
