"""Gives the Triton back end in Triton's interpreter, which runs kernels on the CPU with numpy.

A process has to choose the interpreter before it imports triton, so tests start a new one for it.
"""

import os
import sys
from dataclasses import replace

import numpy as np


def interpreted_kernels():
    assert "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1"
    os.environ["TRITON_INTERPRET"] = "1"
    from splitflash.kernels.triton import Gpu, TritonKernels

    np.seterr(all="ignore")  # the interpreter also computes the lanes that nothing reads
    _skip_repeated_set_up()
    _skip_unused_overflow_checks()
    # With so few multiprocessors, tiny batches take both the split and the whole attention path.
    return TritonKernels(Gpu(4, 227 << 10))


def _skip_repeated_set_up():
    """Spare the interpreter a large part of its time.

    For each launch, it swaps the functions of `triton.language` for its own. It does so again at
    every call of a jit function, `tl.sum` included, although once for each module is enough.
    """
    from triton.runtime import interpreter

    patch_language = interpreter._patch_lang
    run_launch = interpreter.GridExecutor.__call__
    patched_modules = set()

    def patch_language_once(function):
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return patch_language(function)

    def run_launch_afresh(executor, *args, **kwargs):
        patched_modules.clear()
        return run_launch(executor, *args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = run_launch_afresh


def _skip_unused_overflow_checks():
    """Triton redoes integer arithmetic in 64 bits, but looks at the result only in debug mode."""
    from triton.runtime.interpreter import interpreter_builder

    options = interpreter_builder.options
    interpreter_builder.options = replace(options, sanitize_overflow=options.debug)
