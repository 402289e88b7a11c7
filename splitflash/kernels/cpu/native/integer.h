// An integer panel holds INT8 or INT4 codes. This file reads them, and integer_product.h
// multiplies them as integers. Where inputs must not be rounded, they become floats instead.
//
//   run           a word for each column, with its four steps of depth from the lowest byte up.
//                 With 4 bits, a left and a right column share each byte: the left has the low half.
//   group scales  [panel, group, column], in float16 or float32
//   zero points   [panel, group, column] bytes, unless they are all the middle code
#pragma once

#include "panel.h"

namespace splitflash {
namespace {

// Multiplies a block by the Hadamard matrix of its size, whose entries are 1 and -1.
// That spreads an outlier over the whole block. Doing it twice multiplies by BLOCK_STEPS.
template <int SPAN = 1, int... LANE>
INLINE void rotate(Vec (&block)[BLOCK_STEPS / LANES], std::integer_sequence<int, LANE...> lanes) {
#pragma GCC unroll 8
  for (int i = 0; i < BLOCK_STEPS / LANES; ++i) {
    const Vec x = block[i];
    if constexpr (SPAN < LANES) {
      block[i] = madd(x, Vec{(LANE & SPAN ? -1.f : 1.f)...}, shuffle<(LANE ^ SPAN)...>(x, x));
    } else if (!(i & SPAN / LANES)) {
      block[i] = x + block[i + SPAN / LANES];
      block[i + SPAN / LANES] = x - block[i + SPAN / LANES];
    }
  }
  if constexpr (2 * SPAN < BLOCK_STEPS) rotate<2 * SPAN>(block, lanes);
}

template <int BITS>
struct IntegerPanel {
  using Factor = float;
  static constexpr Index RUN_BYTES = RUN * BITS / 8;
  static constexpr int MIDDLE_CODE = 1 << (BITS - 1);
  Cursor cursor;

  IntegerPanel(const Matrix& matrix, Index index, Index count, Index depth)
      : cursor(Cursor::to(matrix.panels, index, count, round_up(depth, BLOCK_STEPS), RUN_BYTES)),
        start_(cursor.first),
        scales_(matrix.group_scales),
        zero_points_(matrix.zero_points),
        first_group_(index * ceil_div(matrix.inputs, matrix.group)),
        shift_(__builtin_ctzll(matrix.group / DEPTH_STEP * RUN_BYTES)),
        has_float16_scales_(matrix.has_float16_scales),
        is_rotated_(matrix.is_rotated) {}

  // Side 0 is the panel's left vector of columns, and side 1 its right.
  static INLINE void read_codes(const char* run, Words (&sides)[2]) {
    if constexpr (BITS == 8) {
      sides[0] = read<Words>(run);
      sides[1] = read<Words>(run + sizeof(Words));
    } else {
      const Words both = in_register(read<Words>(run));
      sides[0] = both & 0x0f0f0f0f;
      sides[1] = both >> 4 & 0x0f0f0f0f;
    }
  }

  // These two are for the group at the cursor.
  INLINE Vec scales(int side) const {
    if (has_float16_scales_) return load(static_cast<const Float16*>(scales_) + group_at(side));
    return load(static_cast<const float*>(scales_) + group_at(side));
  }

  INLINE Words zero_points(int side) const {
    if (!zero_points_) return Words{} + MIDDLE_CODE;
    return widen(read<LaneBytes>(zero_points_ + group_at(side)));
  }

  INLINE void prefetch_scales() const {
    const Index size = has_float16_scales_ ? sizeof(Float16) : sizeof(float);
    __builtin_prefetch(static_cast<const char*>(scales_) + (group_at(0) + 8 * PANEL_WIDTH) * size);
  }

  template <int ROWS>
  INLINE void accumulate_run(Vec (&sums)[ROWS][2], const float* x, Index stream) const {
#pragma GCC unroll 4
    for (int step = 0; step < RUN_STEPS; ++step)
      accumulate(sums, x + step, DEPTH_STEP, values(stream, step, 0), values(stream, step, 1));
  }

  // Writes one column's dequantized values. This advances the cursor, so it can be called once.
  template <class T>
  void copy_column(Index column, float factor, T* out, Index width) {
    for (Index first = 0; first < width; first += BLOCK_STEPS) {
      Vec block[BLOCK_STEPS / LANES];
      for (Index i = 0; i < BLOCK_STEPS; ++i) {
        const Vec all_columns = values(i / RUN_STEPS % STREAMS, i % RUN_STEPS, column / LANES);
        block[i / LANES][i % LANES] = all_columns[column % LANES] * factor;
        if ((i + 1) % DEPTH_STEP == 0) cursor.advance();
      }
      if (is_rotated_) rotate(block, EachLane{});
      for (Index i = 0; i < BLOCK_STEPS; i += LANES)
        store(out + first + i, block[i / LANES], width - first - i);
    }
  }

 private:
  INLINE Index group_at(int side) const {
    const Index group = first_group_ + ((cursor.first - start_) >> shift_);
    return group * PANEL_WIDTH + side * LANES;
  }

  INLINE Vec values(Index stream, int step, int side) const {
    Words codes[2];
    read_codes(cursor.run(stream), codes);
    const Words code = codes[side] >> 8 * step & 0xff;
    return __builtin_convertvector((Ints)(code - zero_points(side)), Vec) * scales(side);
  }

  const char* start_;
  const void* scales_;
  const std::uint8_t* zero_points_;
  Index first_group_;
  int shift_;  // from bytes along a stream to groups
  bool has_float16_scales_, is_rotated_;
};

}  // namespace
}  // namespace splitflash
