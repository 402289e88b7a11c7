// This panel holds FP8 or FP4 codes, which become floats as they are multiplied.
//
// Either code is a float16 with fewer bits, so a shift and a mask make it one, smaller by a power
// of two. The matrix's factor for each column makes up for that.
//
//   run           16 bits for each column: its four steps of depth, or two and then the other two
//   group scales  [panel, group, column] floats for FP8. For FP4, [panel, group, lane] pairs of
//                 bytes: that of the left column, and of the right.
#pragma once

#include "panel.h"

namespace splitflash {
namespace {

// FP8 has the first two kinds of group scale, NVFP4 the third, and MXFP4 the last.
enum GroupScales { NO_SCALES, FLOAT_SCALES, E4M3_SCALES, E8M0_SCALES };

typedef std::int16_t SignedShorts __attribute__((vector_size(2 * LANES)));

// Decodes the code at `index`, counted from the lowest bits. The right shift keeps its sign on top.
template <int BITS>
INLINE Vec shifted(Shorts codes, int index) {
  constexpr int EXPONENT_BITS = BITS / 2;
  constexpr std::uint16_t MASK = BITS == 8 ? 0xbf80 : 0x8e00;
  const auto top = (SignedShorts)(codes << (16 - BITS * (index + 1)));
  return from_float16((Shorts)(top >> (5 - EXPONENT_BITS)) & MASK);
}

// Where one vector holds all 16 values of E2M1, picking among them takes half as long.
template <int BITS>
INLINE Vec decode(const void* codes, int index) {
  if constexpr (BITS == 4 && HAS_LOOK_UP) {
    const Vec values = shifted<4>(__builtin_convertvector(LANE_NUMBERS, Shorts), 0);
    return pick(values, widen(read<Shorts>(codes)) >> 4 * index);
  }
  return shifted<BITS>(read<Shorts>(codes), index);
}

template <int BITS, GroupScales SCALES>
struct SmallFloatPanel {
  using Factor = float;
  static constexpr bool GROUPED = SCALES != NO_SCALES;
  static constexpr Index RUN_BYTES = RUN * BITS / 8;
  static constexpr Index GROUP_BYTES = PANEL_WIDTH * (BITS == 8 ? sizeof(float) : 1);
  Cursor cursor;

  SmallFloatPanel(const Matrix& matrix, Index index, Index count, Index depth)
      : cursor(Cursor::to(matrix.panels, index, count, depth, RUN_BYTES)), start_(cursor.first) {
    if constexpr (GROUPED) {
      shift_ = __builtin_ctzll(matrix.group / DEPTH_STEP * RUN_BYTES);
      scales_ = static_cast<const char*>(matrix.group_scales) +
                index * ceil_div(matrix.inputs, matrix.group) * GROUP_BYTES;
    }
  }

  template <int ROWS>
  INLINE void accumulate_run(Vec (&sums)[ROWS][2], const float* x, Index stream) const {
    const Vec left = scale(0), right = scale(1);
#pragma GCC unroll 4
    for (int step = 0; step < RUN_STEPS; ++step)
      accumulate(sums, x + step, DEPTH_STEP, value(stream, step, 0, left),
                 value(stream, step, 1, right));
  }

  // Writes one column's dequantized values. This advances the cursor, so it can be called once.
  template <class T>
  void copy_column(Index column, float factor, T* out, Index width) {
    const int side = column / LANES;
    for (Index i = 0; i < width; ++i) {
      if (i && i % DEPTH_STEP == 0) cursor.advance();
      const Vec values = value(i / RUN_STEPS % STREAMS, i % RUN_STEPS, side, scale(side));
      store(out + i, splat(values[column % LANES] * factor), 1);
    }
  }

 private:
  INLINE Vec scale(int side) const {
    if constexpr (!GROUPED) return Vec{};
    const char* group = scales_ + ((cursor.first - start_) >> shift_) * GROUP_BYTES;
    if constexpr (SCALES == FLOAT_SCALES) return read<Vec>(group + side * sizeof(Vec));
    if constexpr (SCALES == E4M3_SCALES) return decode<8>(group, side);
    // An E8M0 code is a float's exponent.
    return (Vec)(widen(read<Shorts>(group)) << (23 - 8 * side) & 0x7f800000);
  }

  INLINE Vec value(Index stream, int step, int side, Vec scale) const {
    constexpr int CODES = 16 / BITS;
    const char* codes = cursor.run(stream) + (step / CODES * 2 + side) * sizeof(Shorts);
    const Vec unscaled = decode<BITS>(codes, step % CODES);
    return GROUPED ? unscaled * scale : unscaled;
  }

  const char *start_, *scales_ = nullptr;
  int shift_ = 0;
};

}  // namespace
}  // namespace splitflash
