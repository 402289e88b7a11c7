"""Turns the codes of quantized weights into floats: by tiles for a product, or whole for cuBLAS."""

import triton
import triton.language as tl
from torch import Tensor

from splitflash.kernels.quantized import Quantized, WeightFormat
from splitflash.kernels.triton.launching import Gpu, ceil_div, kernel, launch, next_power_of_two

_BLOCK_N = 16
_MAX_BLOCK_K = 256

# These are the values of a kernel's FORMAT. A kernel can read only globals that are constexpr.
PLAIN = tl.constexpr(0)  # the values are multiplied as they are stored
_FP8 = tl.constexpr(WeightFormat.FP8.value)
_NVFP4 = tl.constexpr(WeightFormat.NVFP4.value)
_MXFP4 = tl.constexpr(WeightFormat.MXFP4.value)
_INT8 = tl.constexpr(WeightFormat.INT8.value)
_INT4 = tl.constexpr(WeightFormat.INT4.value)


def dequantize(weight: Quantized, gpu: Gpu) -> Tensor:
    """Return `[output, input]` in the dtype of the activations."""
    num_outputs, num_inputs = weight.shape
    out = weight.codes.new_empty(weight.shape, dtype=weight.dtype)
    block_k = min(_MAX_BLOCK_K, next_power_of_two(num_inputs))
    launch(
        dequantize_weight,
        (ceil_div(num_outputs, _BLOCK_N), ceil_div(num_inputs, block_k)),
        weight.codes,
        weight.factors,
        weight.factors if weight.scales is None else weight.scales,  # a pointer must be given
        weight.factors if weight.zero_points is None else weight.zero_points,
        out,
        NUM_INPUTS=num_inputs,
        NUM_OUTPUTS=num_outputs,
        FORMAT=weight.format.value,
        GROUP=weight.group,
        HAS_ZERO_POINTS=weight.zero_points is not None,
        HAS_FP8=gpu.has_fp8,
        BLOCK_N=_BLOCK_N,
        BLOCK_K=block_k,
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
    zero_points: tl.tensor,
    weight_rows: tl.tensor,  # [BLOCK_N]
    first_input: int,
    NUM_INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    HALF: tl.constexpr,  # float16 or bfloat16, each of which holds every code exactly
    HAS_FP8: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return `[BLOCK_N, BLOCK_K]` without scales: codes as HALF, or plain values as stored.

    Integer codes have their zero points subtracted.
    """
    IS_E2M1: tl.constexpr = FORMAT == _NVFP4 or FORMAT == _MXFP4  # Triton has no `in`
    if IS_E2M1 or FORMAT == _INT4:
        NUM_BYTES: tl.constexpr = NUM_INPUTS // 2
        rows = codes + weight_rows * NUM_BYTES
        stored = load_columns(rows, first_input // 2, NUM_BYTES, BLOCK_K // 2)
    else:
        stored = load_columns(codes + weight_rows * NUM_INPUTS, first_input, NUM_INPUTS, BLOCK_K)

    if FORMAT == PLAIN:
        weights = stored
    elif FORMAT == _FP8:
        weights = _decode_e4m3(stored, HALF, HAS_FP8)
    elif IS_E2M1:
        weights = _decode_e2m1_pairs(stored, HALF)
    elif HAS_ZERO_POINTS:
        zeros = _load_by_group(zero_points, weight_rows, first_input, NUM_INPUTS, GROUP, BLOCK_K)
        weights = _decode_integers(stored, zeros, FORMAT, HALF)
    else:
        weights = _decode_integers(stored, None, FORMAT, HALF)
    return weights


@triton.jit
def apply_group_scales(
    weights: tl.tensor,  # [BLOCK_N, BLOCK_K]
    scales: tl.tensor,
    weight_rows: tl.tensor,  # [BLOCK_N]
    first_input: int,
    NUM_INPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_FP8: tl.constexpr,
) -> tl.tensor:
    """Multiply a tile by its groups' scales. With E2M1 codes, a result has six significant bits."""
    stored = _load_by_group(scales, weight_rows, first_input, NUM_INPUTS, GROUP, weights.shape[1])
    decoded = decode_scales(stored, FORMAT, weights.dtype, HAS_FP8)
    scaled = _split_into_groups(weights, stored.shape[1]) * decoded[:, :, None]
    return tl.reshape(scaled, weights.shape)


@triton.jit
def decode_scales(
    scales: tl.tensor, FORMAT: tl.constexpr, HALF: tl.constexpr, HAS_FP8: tl.constexpr
) -> tl.tensor:
    """Convert scales to HALF where that holds their products with codes, and else to float32."""
    if FORMAT == _NVFP4:
        decoded = _decode_e4m3(scales, HALF, HAS_FP8)
    elif FORMAT != _MXFP4:
        decoded = scales.to(tl.float32)
    # An E8M0 byte is the exponent of these two types. The byte 0 is 2**-127, a subnormal of theirs.
    elif HALF.is_bf16():
        decoded = tl.maximum(scales.to(tl.int16) << 7, 1 << 6).to(tl.int16).to(HALF, bitcast=True)
    else:
        decoded = tl.maximum(scales.to(tl.int32) << 23, 1 << 22).to(tl.float32, bitcast=True)
    return decoded


@triton.jit
def _load_by_group(
    values: tl.tensor,  # [row, group]: scales or zero points
    weight_rows: tl.tensor,  # [BLOCK_N]
    first_input: int,
    NUM_INPUTS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> tl.tensor:
    """Return `[BLOCK_N, group]` for the groups that a tile covers, or the one that it lies in."""
    NUM_GROUPS: tl.constexpr = (NUM_INPUTS - 1) // GROUP + 1
    BLOCK_GROUPS: tl.constexpr = (BLOCK_K - 1) // GROUP + 1
    rows = values + weight_rows * NUM_GROUPS
    return load_columns(rows, first_input // GROUP, NUM_GROUPS, BLOCK_GROUPS)


@triton.jit
def _split_into_groups(tile: tl.tensor, NUM_GROUPS: tl.constexpr) -> tl.tensor:
    return tl.reshape(tile, [tile.shape[0], NUM_GROUPS, tile.shape[1] // NUM_GROUPS])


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


@triton.jit
def _decode_integers(
    stored: tl.tensor,  # [row, byte]
    zeros: tl.tensor | None,  # [row, group]: the zero points, unless the weight is symmetric
    FORMAT: tl.constexpr,
    HALF: tl.constexpr,
) -> tl.tensor:
    """Return `[row, input]`: each code less its zero point, which HALF holds exactly."""
    if FORMAT == _INT4:
        # This puts the first code at bit 0 and the second at bit 16, so they share a register.
        spread = (stored.to(tl.uint32) * 0x1001) & 0xF000F
        codes = tl.interleave(spread.to(tl.uint16), (spread >> 16).to(tl.uint16))
    else:
        codes = stored
    # Eight bits do not fit the mantissa of bfloat16.
    FLOAT: tl.constexpr = tl.float32 if FORMAT == _INT8 and HALF.is_bf16() else HALF
    # Both sides of each difference have the same offset, which cancels.
    offset_codes = _to_float_with_offset(codes, FLOAT)
    if zeros is None:
        # Triton decodes in the layout of the matrix instruction only if this is a plain constant.
        MIDDLE_CODE: tl.constexpr = 8 if FORMAT == _INT4 else 128
        values = offset_codes - (2.0**FLOAT.fp_mantissa_width + MIDDLE_CODE)
    else:
        offset_zeros = _to_float_with_offset(zeros, FLOAT)
        by_group = _split_into_groups(offset_codes, zeros.shape[1]) - offset_zeros[:, :, None]
        values = tl.reshape(by_group, codes.shape)
    return values.to(HALF)


@triton.jit
def _to_float_with_offset(integers: tl.tensor, FLOAT: tl.constexpr) -> tl.tensor:
    """Return `2**m + integers`, where FLOAT has m bits of mantissa and the integers fit those.

    That float is the bits of 2**m with the integer in the lowest, so no slow conversion is needed.
    """
    MANTISSA_BITS: tl.constexpr = FLOAT.fp_mantissa_width
    OFFSET_BITS: tl.constexpr = (FLOAT.exponent_bias + MANTISSA_BITS) << MANTISSA_BITS
    bits = integers.to(tl.uint32 if FLOAT.is_fp32() else tl.uint16) | OFFSET_BITS
    return bits.to(FLOAT, bitcast=True)


@kernel(aligned="codes scales out")
def dequantize_weight(
    codes: tl.tensor,  # [output, byte]
    factors: tl.tensor,  # [output]
    scales: tl.tensor,  # [output, group]
    zero_points: tl.tensor,  # [output, group]
    out: tl.tensor,  # [output, input]
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP: tl.constexpr,
    HAS_ZERO_POINTS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    outputs = tl.program_id(0).to(tl.int64) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.minimum(outputs, NUM_OUTPUTS - 1)
    first_input = tl.program_id(1) * BLOCK_K
    weights = load_weights(
        codes,
        zero_points,
        rows,
        first_input,
        NUM_INPUTS,
        FORMAT,
        GROUP,
        HAS_ZERO_POINTS,
        tl.float16,
        HAS_FP8,
        BLOCK_K,
    )
    if GROUP > 0:
        weights = apply_group_scales(
            weights, scales, rows, first_input, NUM_INPUTS, FORMAT, GROUP, HAS_FP8
        )
    weights = weights.to(tl.float32) * tl.load(factors + rows)[:, None]
    inputs = first_input + tl.arange(0, BLOCK_K)[None, :]
    mask = (outputs < NUM_OUTPUTS)[:, None] & (inputs < NUM_INPUTS)
    tl.store(out + rows[:, None] * NUM_INPUTS + inputs, weights.to(out.dtype.element_ty), mask)
