// A product in integers, by an INT8 or INT4 matrix.
//
// Each row of x is rounded to int8 on its own, with a scale for each block of 32 inputs. A block's
// products are summed exactly, as integers. The blocks' sums are then scaled, and added as floats
// in order of depth. A result's bits therefore depend on its own row and column, and nothing else.
//
// One block of a panel stays in registers while it meets all the rows of a tile. So it is unpacked
// once for all of them, and only the rows' running sums go through the first-level cache.
#pragma once

#include "byte_dots.h"
#include "integer.h"
#include "product.h"

namespace splitflash {
namespace {

constexpr Index BLOCK_RUNS = BLOCK_STEPS / RUN_STEPS;
// A tile's running sums and one block of its inputs fit the first-level cache with room to spare.
constexpr Index MAX_INTEGER_TILE_ROWS = 96;
// So many rows are summed at once, which hides the latency of a dot instruction.
constexpr int ROWS_AT_ONCE = 4;

// One block of one row of x. A tile is [block, row] of these.
struct InputBlock {
  std::int8_t codes[BLOCK_STEPS];
  float scale;
  std::int32_t first_sum;  // A sum that starts here cancels the offset in the weights' bytes.
};

// The weights of a block, as bytes that exceed their values by `offset`.
template <int BITS, bool BY_INSTRUCTION>
class WeightBlock {
  static constexpr bool IS_SIGNED = BITS == 8 && !(BY_INSTRUCTION && DOT_IS_UNSIGNED);
  // A 4-bit code less its zero point is at least -15, so this much more is positive.
  static constexpr int ZERO_POINT_OFFSET = 16;

 public:
  static int offset(const Matrix& matrix) {
    if (IS_SIGNED) return 0;
    return matrix.zero_points ? ZERO_POINT_OFFSET : IntegerPanel<BITS>::MIDDLE_CODE;
  }

  // Reads the block at the panel's cursor. Only 4-bit codes may have zero points.
  INLINE WeightBlock(const IntegerPanel<BITS>& panel, bool has_zero_points) {
#pragma GCC unroll 16
    for (int i = 0; i < 2 * BLOCK_RUNS; ++i) {
      const int run = i / 2, side = i % 2;
      const char* at = panel.cursor.run(run % STREAMS) + run / STREAMS * panel.RUN_BYTES;
      bytes_[run][side] = panel.codes(at, side) ^ (IS_SIGNED ? 0x80808080 : 0);
    }
#pragma GCC unroll 2
    for (int side = 0; side < 2; ++side) {
      scales_[side] = panel.scales(side);
      if (BITS == 8 || !has_zero_points) continue;
      const Words in_each_byte = (ZERO_POINT_OFFSET - panel.zero_points(side)) * 0x01010101;
#pragma GCC unroll 8
      for (int run = 0; run < BLOCK_RUNS; ++run) bytes_[run][side] += in_each_byte;
    }
  }

  // sums[row, column] += inputs[row] . block[column]
  template <int ROWS>
  INLINE void accumulate(const InputBlock* inputs, float* sums) const {
    Ints dots[ROWS][2];
#pragma GCC unroll 8
    for (int i = 0; i < 2 * ROWS; ++i) dots[i / 2][i % 2] = Ints{} + inputs[i / 2].first_sum;
#pragma GCC unroll 8
    for (int run = 0; run < BLOCK_RUNS; ++run) {
#pragma GCC unroll 4
      for (int row = 0; row < ROWS; ++row) {
        const Words x = Words{} + read<std::uint32_t>(inputs[row].codes + run * RUN_STEPS);
        add_dots(dots[row][0], bytes_[run][0], x);
        add_dots(dots[row][1], bytes_[run][1], x);
      }
    }
#pragma GCC unroll 8
    for (int i = 0; i < 2 * ROWS; ++i) {
      const Vec scaled = __builtin_convertvector(dots[i / 2][i % 2], Vec) * inputs[i / 2].scale;
      store(sums + i * LANES, madd(scaled, scales_[i % 2], load(sums + i * LANES)));
    }
  }

 private:
  static INLINE void add_dots(Ints& sum, Words w, Words x) {
    if constexpr (BY_INSTRUCTION) add_dots_by_instruction(sum, w, x);
    else if constexpr (IS_SIGNED) add_dots_of_signed(sum, w, x);
    else add_dots_of_small(sum, w, x);
  }

  Words bytes_[BLOCK_RUNS][2];
  Vec scales_[2];
};

// Rounds a block to int8, with its largest magnitude at 127. A NaN or an infinity spoils its sums.
INLINE void round_block(const Vec (&values)[BLOCK_STEPS / LANES], int offset, InputBlock& out) {
  constexpr float ROUNDER = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
  // Magnitudes are compared as integers, among which a NaN is the largest.
  const auto larger = [](Vec a, Vec b) { return (Vec)max((Ints)a, (Ints)b); };
  Vec peaks = splat(1e-30f);  // so that a block of zeros divides to zeros
  for (const Vec value : values) peaks = larger(peaks, (Vec)((Words)value & 0x7fffffff));
  const float peak = reduce(peaks, larger, EachLane{});

  const Vec multiplier = splat(127 / peak);
  Vec totals = {};
  for (int i = 0; i < BLOCK_STEPS / LANES; ++i) {
    const Vec shifted = values[i] * multiplier + ROUNDER;
    write(out.codes + i * LANES, low_byte_of_each((Words)shifted));
    totals += shifted - ROUNDER;
  }
  out.scale = peak * (1.f / 127);
  // Sums of these integers are exact. After a NaN, the scale alone decides the result.
  const float total = sum_of(totals);
  out.first_sum = total == total ? -offset * static_cast<int>(total) : 0;
}

// Writes the blocks of one row of x, `stride` apart.
template <class T>
void round_row(const Linear& op, Index row, int offset, InputBlock* out, Index stride) {
  const Index width = op.matrix.inputs;
  const NormedRow<T> x = input_row<T>(op, row);
  for (Index first = 0; first < width; first += BLOCK_STEPS, out += stride) {
    Vec values[BLOCK_STEPS / LANES];
    for (Index i = 0; i < BLOCK_STEPS; i += LANES)
      values[i / LANES] = x.rounded_at(first + i, width - first - i);
    if (op.matrix.is_rotated) rotate(values, EachLane{});
    round_block(values, offset, *out);
  }
}

// sums[row, column] = tile[row] . panel[column]
template <int BITS, bool BY_INSTRUCTION>
__attribute__((noinline)) void multiply_integers(const InputBlock* tile, Index rows,
                                                 const Matrix& matrix, Index index, float* sums) {
  using P = IntegerPanel<BITS>;
  constexpr Index STREAM_BYTES = BLOCK_RUNS / STREAMS * P::RUN_BYTES;  // of a block
  P panel = panel_of<P>(matrix, index);
  const Index blocks = ceil_div(matrix.inputs, BLOCK_STEPS);
  const bool has_zero_points = matrix.zero_points;
  const auto prefetch = [&](Index stream) {
    for (Index line = 0; line < STREAM_BYTES; line += CACHE_LINE)
      __builtin_prefetch(panel.cursor.run(stream) + PREFETCH_BYTES + line);
  };

  __builtin_memset(sums, 0, rows * PANEL_WIDTH * sizeof(float));
  for (Index block = 0; block < blocks; ++block, tile += rows) {
    const WeightBlock<BITS, BY_INSTRUCTION> weights(panel, has_zero_points);
    panel.prefetch_scales();
    // Prefetches are spread among the rows, since a burst of them would stall the core.
    Index row = 0, stream = 0;
    for (; row + ROWS_AT_ONCE <= rows; row += ROWS_AT_ONCE) {
      if (stream < STREAMS) prefetch(stream++);
      weights.template accumulate<ROWS_AT_ONCE>(tile + row, sums + row * PANEL_WIDTH);
    }
    while (stream < STREAMS) prefetch(stream++);
    for (; row < rows; ++row) weights.template accumulate<1>(tile + row, sums + row * PANEL_WIDTH);
    panel.cursor.first += STREAM_BYTES;
  }
}

template <class T, int BITS, bool BY_INSTRUCTION>
void round_and_multiply(const Linear& op, Pool& pool) {
  const Index blocks = ceil_div(op.matrix.inputs, BLOCK_STEPS);
  // A tile meets every panel, so it should stay in the second-level cache.
  const Index fitting = pool.cache_bytes() / 2 / (blocks * sizeof(InputBlock));
  const Index max_height = min(MAX_INTEGER_TILE_ROWS, max(MAX_INTEGER_TILE_ROWS / 4, fitting));
  const Index height = round_up(ceil_div(op.rows, ceil_div(op.rows, max_height)), ROWS_AT_ONCE);
  const auto rows_of = [&](Index tile) { return min(height, op.rows - tile * height); };
  auto* tiles = static_cast<InputBlock*>(pool.scratch(op.rows * blocks * sizeof(InputBlock)));

  const int offset = WeightBlock<BITS, BY_INSTRUCTION>::offset(op.matrix);
  // Eight rows' blocks fill whole cache lines.
  parallel_rows<8>(pool, op.rows, [&](Index row) {
    const Index tile = row / height;
    round_row<T>(op, row, offset, tiles + tile * height * blocks + row % height, rows_of(tile));
  });

  const auto multiply_panel = [&](Index tile, Index panel, int) {
    alignas(CACHE_LINE) float sums[MAX_INTEGER_TILE_ROWS][PANEL_WIDTH];
    const Index first = tile * height, rows = rows_of(tile);
    const InputBlock* inputs = tiles + first * blocks;
    multiply_integers<BITS, BY_INSTRUCTION>(inputs, rows, op.matrix, panel, sums[0]);
    const Linear copy = op;  // No store can change a copy, so its fields stay in registers.
    for (Index row = 0; row < rows; ++row) store_sums<T>(copy, first + row, panel, sums[row]);
  };
  parallel_panels<IntegerPanel<BITS>>(pool, op.matrix, ceil_div(op.rows, height), multiply_panel);
}

template <class T>
void integer_product(const Linear& op, Pool& pool) {
  const bool is_int8 = op.matrix.format == INT8;
  if constexpr (HAS_DOT_INSTRUCTION)
    if (op.matrix.arithmetic == INTEGERS_BY_DOT_INSTRUCTION)
      return (is_int8 ? round_and_multiply<T, 8, true> : round_and_multiply<T, 4, true>)(op, pool);
  (is_int8 ? round_and_multiply<T, 8, false> : round_and_multiply<T, 4, false>)(op, pool);
}

}  // namespace
}  // namespace splitflash
