"""Gives the Triton back end in Triton's interpreter, which runs kernels on the CPU with numpy.

A process has to choose the interpreter before it imports triton, so tests start a new one for it.
"""

import os
import sys
from dataclasses import replace
from functools import cache

import numpy as np
import torch


def interpreted_kernels(capability=90, **options):
    assert "triton" not in sys.modules or os.environ.get("TRITON_INTERPRET") == "1"
    os.environ["TRITON_INTERPRET"] = "1"
    from splitflash.kernels.triton import Gpu, TritonKernels

    np.seterr(all="ignore")  # the interpreter also computes the lanes that nothing reads
    _patch_interpreter()
    # With so few multiprocessors, tiny batches take both the split and the whole attention path.
    return TritonKernels(Gpu(4, 227 << 10, capability), **options)


@cache
def _patch_interpreter():
    _convert_floats_as_a_gpu_does()
    _compute_in_bfloat16()
    _skip_repeated_set_up()
    _skip_unused_overflow_checks()


def _convert_floats_as_a_gpu_does():
    """A GPU rounds to the nearest even value, and saturates FP8.

    The interpreter rounds ties up, truncates subnormals, and loses a carry into the exponent.
    """
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    # numpy lacks the first two, so the interpreter holds them as unsigned integers.
    dtypes = {
        tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
        tl.bfloat16: (torch.bfloat16, torch.uint16),
        tl.float16: (torch.float16, torch.float16),
        tl.float32: (torch.float32, torch.float32),
    }

    def convert(builder, source, result_type, rounding_mode=None):
        from_dtype, _ = dtypes[source.dtype.scalar]
        to_dtype, held_as = dtypes[result_type.scalar]
        values = torch.tensor(source.data).view(from_dtype).float()
        if to_dtype == torch.float8_e4m3fn:
            values = values.clamp(-448, 448)
        return TensorHandle(values.to(to_dtype).view(held_as).numpy(), result_type.scalar)

    InterpreterBuilder.create_fp_to_fp = convert
    InterpreterBuilder.create_fp_ext = convert
    InterpreterBuilder.create_fp_trunc = convert


def _compute_in_bfloat16():
    """Add as much of bfloat16 as the product kernel needs. The interpreter computes on its bits."""
    import triton.language as tl
    from triton.runtime.interpreter import InterpreterBuilder

    dot = InterpreterBuilder.create_dot

    def widened(builder, *operands):
        return [builder.create_fp_ext(operand, tl.float32) for operand in operands]

    def with_bfloat16(operation):
        def create(builder, left, right):
            if left.dtype.scalar != tl.bfloat16:
                return operation(builder, left, right)
            result = operation(builder, *widened(builder, left, right))
            return builder.create_fp_trunc(result, tl.bfloat16)

        return create

    def create_dot(builder, left, right, *others):
        if left.dtype.scalar in (tl.bfloat16, tl.float8e4nv):
            left, right = widened(builder, left, right)
        return dot(builder, left, right, *others)

    def get_bf16(builder, value):
        return builder.create_fp_trunc(builder.get_fp32(value), tl.bfloat16)

    InterpreterBuilder.create_fmul = with_bfloat16(InterpreterBuilder.create_fmul)
    InterpreterBuilder.create_fsub = with_bfloat16(InterpreterBuilder.create_fsub)
    InterpreterBuilder.create_dot = create_dot
    InterpreterBuilder.get_bf16 = get_bf16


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
