// The inner loop of every product: a tile of rows times a panel of columns.
//
//   tile    [depth / DEPTH_STEP, TILE_ROWS, DEPTH_STEP], so that every offset is a constant
//   slice   two steps of depth: [PANEL_WIDTH, 2] in bfloat16, and [2, PANEL_WIDTH] otherwise
//   matrix  [STREAMS, panel, depth / 2 / STREAMS, slice]: slices are dealt to the streams in turn
//
// Each result has a lane to itself and is summed in order of depth. Its bits therefore depend on
// its own row and column, and on nothing else.
#pragma once

#include "norm.h"

namespace splitflash {
namespace {

constexpr Index PANEL_WIDTH = 2 * LANES, SLICE = 2 * PANEL_WIDTH;
// A core reads several distant runs of memory faster than it reads one.
constexpr Index STREAMS = 4;

// Values that share a lane of a slice.
template <class T>
constexpr Index PAIR = IS_BFLOAT16<T> ? 2 : 1;

template <class T>
struct Panel {
  T* data;
  Index stream_stride;

  // The panel at `index` of a matrix that has `count`.
  Panel(T* matrix, Index index, Index count, Index depth)
      : data(matrix + index * depth * PANEL_WIDTH / STREAMS),
        stream_stride(count * depth * PANEL_WIDTH / STREAMS) {}

  INLINE T* at(std::uint64_t step, Index column) const {
    T* slice = data + step / 2 % STREAMS * stream_stride + step / 2 / STREAMS * SLICE;
    return slice + (IS_BFLOAT16<T> ? 2 * column + step % 2 : step % 2 * PANEL_WIDTH + column);
  }
};

// What a tile holds, to be multiplied with a panel of T.
template <class T>
using Operand = std::conditional_t<IS_BFLOAT16<T> && HAS_DOT_PAIRS, BFloat16, float>;

// Cuts rows into tiles of nearly equal height: 4 and 4 keep the multipliers busier than 6 and 2.
struct Tiling {
  Index rows, tiles, height;

  explicit Tiling(Index rows)
      : rows(rows), tiles(ceil_div(rows, TILE_ROWS)), height(ceil_div(rows, tiles)) {}

  Index first(Index tile) const { return tile * height; }
  Index count(Index tile) const { return min(height, rows - first(tile)); }
};

// Writes one row of a tile, rounded to T and padded with zeros.
template <class T>
INLINE void fill_row(Operand<T>* tile, Index row, const NormedRow<T>& x, Index width) {
  for (Index step = 0; step < width; step += DEPTH_STEP) {
    Operand<T>* to = tile + step * TILE_ROWS + row * DEPTH_STEP;
    for (Index i = 0; i < DEPTH_STEP; i += LANES)
      store(to + i, rounded<T>(x.at(step + i, width - step - i)));
  }
}

// Calls body(std::integral_constant<int, rows>), for 1 to TILE_ROWS rows.
template <int ROWS = TILE_ROWS, class Body>
INLINE void with_constant(Index rows, const Body& body) {
  if (rows == ROWS) body(std::integral_constant<int, ROWS>{});
  else if constexpr (ROWS > 1) with_constant<ROWS - 1>(rows, body);
}

// sums[row] += x[row * stride] * (left, right)
template <int ROWS>
INLINE void accumulate(Vec (&sums)[ROWS][2], const float* x, Index stride, Vec left, Vec right) {
#pragma GCC unroll 16
  for (int row = 0; row < ROWS; ++row) {
    const Vec factor = splat(x[row * stride]);
    sums[row][0] = madd(factor, left, sums[row][0]);
    sums[row][1] = madd(factor, right, sums[row][1]);
  }
}

// The two steps of depth that the slice at `w` holds.
template <int ROWS, class T>
INLINE void accumulate_slice(Vec (&sums)[ROWS][2], const Operand<T>* x, const T* w) {
  if constexpr (!IS_BFLOAT16<T>) {
    accumulate(sums, x, DEPTH_STEP, load(w), load(w + LANES));
    accumulate(sums, x + 1, DEPTH_STEP, load(w + 2 * LANES), load(w + 3 * LANES));
  } else if constexpr (HAS_DOT_PAIRS) {
    const Words left = read<Words>(w), right = read<Words>(w + 2 * LANES);
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; ++row) {
      const Words factors = Words{} + read<std::uint32_t>(x + row * DEPTH_STEP);
      sums[row][0] = dot_pairs(factors, left, sums[row][0]);
      sums[row][1] = dot_pairs(factors, right, sums[row][1]);
    }
  } else {
    accumulate(sums, x, DEPTH_STEP, evens(w), evens(w + 2 * LANES));
    asm("" : "+r"(w));  // Read the pairs again: keeping them would push a sum out of its register.
    accumulate(sums, x + 1, DEPTH_STEP, odds(w), odds(w + 2 * LANES));
  }
}

// What to fetch meanwhile in each stream: from `distance` values past the panel's start, and
// `stride` values further for each slice that is read.
struct Prefetch {
  Index distance, stride;
};

template <int ROWS, class T>
__attribute__((noinline)) void multiply_rows(const Operand<T>* tile, Panel<T> panel, Index depth,
                                             Prefetch prefetch, float* out, Index out_stride) {
  const T* ahead = panel.data + prefetch.distance;
  Vec sums[ROWS][2] = {};
  for (Index step = 0; step < depth; step += DEPTH_STEP, tile += TILE_ROWS * DEPTH_STEP) {
#pragma GCC unroll 1
    for (Index i = 0; i < DEPTH_STEP; i += 2 * STREAMS) {
#pragma GCC unroll 8
      for (Index stream = 0; stream < STREAMS; ++stream) {
        const Index offset = stream * panel.stream_stride;
        for (Index line = 0; line < SLICE; line += CACHE_LINE / sizeof(T))
          __builtin_prefetch(ahead + offset + line);
        accumulate_slice<ROWS, T>(sums, tile + i + 2 * stream, panel.data + offset);
      }
      panel.data += SLICE;
      ahead += prefetch.stride;
    }
  }
#pragma GCC unroll 16
  for (int row = 0; row < ROWS; ++row) {
    store(out + row * out_stride, sums[row][0]);
    store(out + row * out_stride + LANES, sums[row][1]);
  }
}

// out[row, column] = tile[row] . panel[column]
template <class T>
INLINE void multiply(const Operand<T>* tile, Index rows, Panel<T> panel, Index depth,
                     Prefetch prefetch, float* out, Index out_stride) {
  with_constant(rows, [&](auto height) {
    multiply_rows<decltype(height)::value, T>(tile, panel, depth, prefetch, out, out_stride);
  });
}

}  // namespace
}  // namespace splitflash
