"""Turns FP8, NVFP4 and MXFP4 codes into floats: by tiles for a product, or whole for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.quantized import Quantized
from splitflash.kernels.triton.launching import Gpu, ceil_div, kernel, launch

_BLOCK_N = 16
_BLOCK_K = 256


def dequantize(weight: Quantized, gpu: Gpu) -> Tensor:
    """Return `[output, input]` in the dtype of the activations."""
    num_outputs, num_inputs = weight.shape
    out = weight.codes.new_empty(weight.shape, dtype=weight.dtype)
    launch(
        dequantize_weight,
        (ceil_div(num_outputs, _BLOCK_N), ceil_div(num_inputs, _BLOCK_K)),
        weight.codes,
        weight.factors,
        weight.factors if weight.scales is None else weight.scales,  # a pointer must be given
        out,
        NUM_INPUTS=num_inputs,
        NUM_OUTPUTS=num_outputs,
        BITS=weight.bits,
        GROUP=weight.group,
        HAS_FP8=gpu.has_fp8,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=_BLOCK_K,
    )
    return out


@triton.jit
def load_columns(
    rows: tl.tensor, first: int, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Return `[row, BLOCK]` from pointers to the rows, with zeros past their end."""
    columns = first + tl.arange(0, BLOCK)[None, :]
    if WIDTH // BLOCK * BLOCK == WIDTH:
        values = tl.load(rows[:, None] + columns)
    else:
        values = tl.load(rows[:, None] + columns, columns < WIDTH, other=0.0)
    return values


@triton.jit
def load_weights(
    codes: tl.tensor,
    weight_rows: tl.tensor,  # [BLOCK_N]
    first_input: int,
    NUM_INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    HALF: tl.constexpr,  # float16 or bfloat16, each of which holds every code exactly
    HAS_FP8: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return `[BLOCK_N, BLOCK_K]` without scales: codes as HALF, or plain values as stored."""
    if BITS == 4:
        NUM_BYTES: tl.constexpr = NUM_INPUTS // 2
        rows = codes + weight_rows * NUM_BYTES
        pairs = load_columns(rows, first_input // 2, NUM_BYTES, BLOCK_K // 2)
        weights = _decode_e2m1_pairs(pairs, HALF)
    else:
        weights = load_columns(codes + weight_rows * NUM_INPUTS, first_input, NUM_INPUTS, BLOCK_K)
        if BITS == 8:
            weights = _decode_e4m3(weights, HALF, HAS_FP8)
    return weights


@triton.jit
def apply_group_scales(
    weights: tl.tensor,  # [BLOCK_N, BLOCK_K]
    scales: tl.tensor,
    weight_rows: tl.tensor,  # [BLOCK_N]
    first_input: int,
    NUM_INPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """Multiply a tile by its groups' scales. With 4 bits, a result has six significant bits."""
    BLOCK_N: tl.constexpr = weights.shape[0]
    BLOCK_K: tl.constexpr = weights.shape[1]
    NUM_GROUPS: tl.constexpr = (NUM_INPUTS - 1) // GROUP + 1
    BLOCK_GROUPS: tl.constexpr = (BLOCK_K - 1) // GROUP + 1
    rows = scales + weight_rows * NUM_GROUPS
    stored = load_columns(rows, first_input // GROUP, NUM_GROUPS, BLOCK_GROUPS)
    by_group = tl.reshape(weights, [BLOCK_N, BLOCK_GROUPS, BLOCK_K // BLOCK_GROUPS])
    scaled = by_group * decode_scales(stored, BITS, GROUP, weights.dtype, HAS_FP8)[:, :, None]
    return tl.reshape(scaled, [BLOCK_N, BLOCK_K])


@triton.jit
def decode_scales(
    scales: tl.tensor,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HALF: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """Convert scales to HALF where that holds them, and else to float32, as FP8's are already."""
    if BITS == 8:
        decoded = scales
    elif GROUP == 16:
        decoded = _decode_e4m3(scales, HALF, HAS_FP8)
    # An E8M0 byte is the exponent of these two types. The byte 0 is 2**-127, a subnormal of theirs.
    elif HALF.is_bf16():
        decoded = tl.maximum(scales.to(tl.int16) << 7, 1 << 6).to(tl.int16).to(HALF, bitcast=True)
    else:
        decoded = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return decoded


@triton.jit
def _decode_e4m3(codes: tl.tensor, HALF: tl.constexpr, HAS_FP8: tl.constexpr) -> tl.tensor:
    if HAS_FP8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(HALF)
    else:
        # Shifted into place, a code's bits are those of a HALF with another exponent bias.
        # Extending the sign puts it in all the bits above, and the mask clears all but the top one.
        SHIFT: tl.constexpr = HALF.fp_mantissa_width - 3
        bits = codes.to(tl.int8, bitcast=True).to(tl.int16) << SHIFT
        bits &= (0x7F << SHIFT) - 0x8000
        values = bits.to(HALF, bitcast=True) * 2.0 ** (HALF.exponent_bias - 7)
    return values


@triton.jit
def _decode_e2m1_pairs(pairs: tl.tensor, HALF: tl.constexpr) -> tl.tensor:
    """Convert `[row, byte]` to `[row, 2 * byte]`, with both codes of a byte in one register.

    Shifted into place, a code's bits are those of a HALF with another exponent bias.
    """
    SHIFT: tl.constexpr = HALF.fp_mantissa_width - 1
    # This puts the first code at bit SHIFT, and the second 16 bits higher.
    spread = pairs.to(tl.uint32) * (0x1001 << SHIFT)
    magnitudes = spread & (0x70007 << SHIFT)
    signs = (spread & (0x80008 << SHIFT)) << (12 - SHIFT)
    bits = magnitudes | signs
    halves = tl.interleave(bits.to(tl.uint16), (bits >> 16).to(tl.uint16))
    return halves.to(HALF, bitcast=True) * 2.0 ** (HALF.exponent_bias - 1)


@kernel(aligned="codes scales out")
def dequantize_weight(
    codes: tl.tensor,  # [output, byte]
    factors: tl.tensor,  # [output]
    scales: tl.tensor,  # [output, group]
    out: tl.tensor,  # [output, input]
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    BITS: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(outputs, NUM_OUTPUTS - 1)
    first_input = tl.program_id(1) * BLOCK_K
    weights = load_weights(codes, rows, first_input, NUM_INPUTS, BITS, tl.float16, HAS_FP8, BLOCK_K)
    if GROUP > 0:
        weights = apply_group_scales(
            weights, scales, rows, first_input, NUM_INPUTS, BITS, GROUP, HAS_FP8
        )
    weights = weights.to(tl.float32) * tl.load(factors + rows)[:, None]
    inputs = first_input + tl.arange(0, BLOCK_K)[None, :]
    mask = (outputs < NUM_OUTPUTS)[:, None] & (inputs < NUM_INPUTS)
    tl.store(out + rows[:, None] * NUM_INPUTS + inputs, weights.to(out.dtype.element_ty), mask)
