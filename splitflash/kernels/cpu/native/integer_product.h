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
// Integer products go through a stream faster than the others, so they look further ahead.
constexpr Index INTEGER_PREFETCH_BYTES = 2 * PREFETCH_BYTES;

// One block of one row of x. A tile is [block, row] of these.
struct InputBlock {
  std::int8_t codes[BLOCK_STEPS];
  float scale;
  std::int32_t first_sum;  // A sum that starts here cancels the offset in the weights' bytes.
};

// The weights of a block, as bytes that exceed their values by OFFSET.
// Only 4-bit codes may have zero points. A branch for them would cost the block its registers.
template <int BITS, bool BY_INSTRUCTION, bool HAS_ZERO_POINTS>
class WeightBlock {
  static constexpr bool IS_SIGNED = BITS == 8 && !(BY_INSTRUCTION && DOT_IS_UNSIGNED);

 public:
  using Panel = IntegerPanel<BITS>;
  // A 4-bit code less its zero point is at least -15, so 16 more is positive.
  static constexpr int OFFSET = IS_SIGNED ? 0 : HAS_ZERO_POINTS ? 16 : Panel::MIDDLE_CODE;

  // Reads the block at the panel's cursor.
  INLINE WeightBlock(const Panel& panel) {
    // The scales come first, since their branch would otherwise have to carry all the bytes.
    scales_[0] = panel.scales(0);
    scales_[1] = panel.scales(1);
#pragma GCC unroll 8
    for (int run = 0; run < BLOCK_RUNS; ++run) {
      const char* at = panel.cursor.run(run % STREAMS) + run / STREAMS * panel.RUN_BYTES;
      panel.read_codes(at, bytes_[run]);
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        if (IS_SIGNED) bytes_[run][side] ^= 0x80808080;
        if (HAS_ZERO_POINTS) bytes_[run][side] += (OFFSET - panel.zero_points(side)) * 0x01010101;
      }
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
#pragma GCC unroll 4
    for (int row = 0; row < ROWS; ++row) {
      // Loads limit this loop, so the scale must not be loaded again for the second side.
      const Vec input_scale = in_register(splat(inputs[row].scale));
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        float* at = sums + row * PANEL_WIDTH + side * LANES;
        const Vec scaled = __builtin_convertvector(dots[row][side], Vec) * input_scale;
        store(at, madd(scaled, scales_[side], load(at)));
      }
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
template <class Block>
__attribute__((noinline)) void multiply_integers(const InputBlock* tile, Index rows,
                                                 const Matrix& matrix, Index index, float* sums) {
  using P = typename Block::Panel;
  constexpr Index STREAM_BYTES = BLOCK_RUNS / STREAMS * P::RUN_BYTES;  // of a block
  P panel = panel_of<P>(matrix, index);
  const InputBlock* const end = tile + ceil_div(matrix.inputs, BLOCK_STEPS) * rows;
  const auto prefetch = [&](Index first, Index last) {
    for (Index stream = first; stream < last; ++stream)
      for (Index line = 0; line < STREAM_BYTES; line += CACHE_LINE)
        __builtin_prefetch(panel.cursor.run(stream) + INTEGER_PREFETCH_BYTES + line);
  };

  __builtin_memset(sums, 0, rows * PANEL_WIDTH * sizeof(float));
  for (; tile != end; panel.cursor.first += STREAM_BYTES) {
    const Block weights(panel);
    panel.prefetch_scales();
    // Half of the prefetches come before the rows and half after, since a burst stalls the core.
    prefetch(0, STREAMS / 2);
    float* out = sums;
    const InputBlock* const last = tile + rows;
    for (; last - tile >= ROWS_AT_ONCE; tile += ROWS_AT_ONCE, out += ROWS_AT_ONCE * PANEL_WIDTH)
      weights.template accumulate<ROWS_AT_ONCE>(tile, out);
    prefetch(STREAMS / 2, STREAMS);
    for (; tile != last; ++tile, out += PANEL_WIDTH) weights.template accumulate<1>(tile, out);
  }
}

template <class T, class Block>
void round_and_multiply(const Linear& op, Pool& pool) {
  const Index blocks = ceil_div(op.matrix.inputs, BLOCK_STEPS);
  // A tile meets every panel, so it should stay in the second-level cache.
  const Index fitting = pool.cache_bytes() / 2 / (blocks * sizeof(InputBlock));
  const Index max_height = min(MAX_INTEGER_TILE_ROWS, max(MAX_INTEGER_TILE_ROWS / 4, fitting));
  const Index height = round_up(ceil_div(op.rows, ceil_div(op.rows, max_height)), ROWS_AT_ONCE);
  const auto rows_of = [&](Index tile) { return min(height, op.rows - tile * height); };
  auto* tiles = static_cast<InputBlock*>(pool.scratch(op.rows * blocks * sizeof(InputBlock)));

  // Eight rows' blocks fill whole cache lines.
  parallel_rows<8>(pool, op.rows, [&](Index row) {
    const Index tile = row / height;
    InputBlock* out = tiles + tile * height * blocks + row % height;
    round_row<T>(op, row, Block::OFFSET, out, rows_of(tile));
  });

  const auto multiply_panel = [&](Index tile, Index panel, int) {
    alignas(CACHE_LINE) float sums[MAX_INTEGER_TILE_ROWS][PANEL_WIDTH];
    const Index first = tile * height, rows = rows_of(tile);
    const InputBlock* inputs = tiles + first * blocks;
    multiply_integers<Block>(inputs, rows, op.matrix, panel, sums[0]);
    const Linear copy = op;  // No store can change a copy, so its fields stay in registers.
    for (Index row = 0; row < rows; ++row) store_sums<T>(copy, first + row, panel, sums[row]);
  };
  parallel_panels<typename Block::Panel>(pool, op.matrix, ceil_div(op.rows, height), multiply_panel);
}

template <class T, bool BY_INSTRUCTION>
void integer_product_by(const Linear& op, Pool& pool) {
  if (op.matrix.format == INT8)
    round_and_multiply<T, WeightBlock<8, BY_INSTRUCTION, false>>(op, pool);
  else if (op.matrix.zero_points)
    round_and_multiply<T, WeightBlock<4, BY_INSTRUCTION, true>>(op, pool);
  else
    round_and_multiply<T, WeightBlock<4, BY_INSTRUCTION, false>>(op, pool);
}

template <class T>
void integer_product(const Linear& op, Pool& pool) {
  if constexpr (HAS_DOT_INSTRUCTION)
    if (op.matrix.arithmetic == INTEGERS_BY_DOT_INSTRUCTION)
      return integer_product_by<T, true>(op, pool);
  integer_product_by<T, false>(op, pool);
}

}  // namespace
}  // namespace splitflash
