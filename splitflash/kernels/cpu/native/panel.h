// The inner loop of every product: a tile of rows times a panel of columns.
//
// A row is one token's activations, and a column is the weights of one output. Depth counts along
// the inputs, which is K in the usual M, N and K. A panel is two vectors of columns.
//
//   tile    [depth / DEPTH_STEP, TILE_ROWS, DEPTH_STEP], so that every offset is a constant
//   slice   two steps of depth: [PANEL_WIDTH, 2] in bfloat16, and [2, PANEL_WIDTH] otherwise
//   run     two slices. The other kinds of panel hold one in fewer bytes.
//   matrix  [STREAMS, panel, depth / DEPTH_STEP, run]: runs are dealt to the streams in turn
//
// Each result has a lane to itself and is summed in order of depth. Its bits therefore depend on
// its own row and column, and on nothing else.
#pragma once

#include "norm.h"

namespace splitflash {
namespace {

constexpr Index PANEL_WIDTH = 2 * LANES, SLICE = 2 * PANEL_WIDTH;
// A core reads several distant stretches of memory faster than it reads one.
constexpr Index STREAMS = 4, RUN_STEPS = DEPTH_STEP / STREAMS, RUN = RUN_STEPS * PANEL_WIDTH;

// This many values share a lane of a slice.
template <class T>
constexpr Index PAIR = IS_BFLOAT16<T> ? 2 : 1;

// A tile holds values of this type when it is multiplied with a panel of T.
template <class T>
using Operand = std::conditional_t<IS_BFLOAT16<T> && HAS_DOT_PAIRS, BFloat16, float>;

// A cursor points to a panel's next run in each stream, and steps along the depth.
struct Cursor {
  char* first;
  Index stream_bytes, stride;

  // Returns a cursor at the start of panel `index`, in a matrix of `count` panels.
  static Cursor to(void* matrix, Index index, Index count, Index depth, Index run_bytes) {
    const Index length = depth / DEPTH_STEP * run_bytes;
    return {static_cast<char*>(matrix) + index * length, count * length, run_bytes};
  }

  INLINE char* run(Index stream) const { return first + stream * stream_bytes; }
  INLINE void advance() { first += stride; }
};

// Cuts rows into tiles of nearly equal height: 4 and 4 keep the multipliers busier than 6 and 2.
struct Tiling {
  Index rows, tiles, height;

  explicit Tiling(Index rows)
      : rows(rows), tiles(ceil_div(rows, TILE_ROWS)), height(ceil_div(rows, tiles)) {}

  Index first(Index tile) const { return tile * height; }
  Index count(Index tile) const { return min(height, rows - first(tile)); }
};

// Writes one row of a tile, rounded to T and padded with zeros.
template <class T, class O>
INLINE void fill_row(O* tile, Index row, const NormedRow<T> x, Index width) {
  for (Index step = 0; step < width; step += DEPTH_STEP) {
    O* to = tile + step * TILE_ROWS + row * DEPTH_STEP;
    for (Index i = 0; i < DEPTH_STEP; i += LANES)
      store(to + i, x.rounded_at(step + i, width - step - i));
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
    add_product(sums[row][0], factor, left);
    add_product(sums[row][1], factor, right);
  }
}

// Accumulates both steps of depth of a slice of bfloat16.
template <int ROWS, class O>
INLINE void accumulate_pairs(Vec (&sums)[ROWS][2], const O* x, Words left, Words right) {
  if constexpr (IS_BFLOAT16<O>) {
#pragma GCC unroll 16
    for (int row = 0; row < ROWS; ++row) {
      const Words factors = Words{} + read<std::uint32_t>(x + row * DEPTH_STEP);
      sums[row][0] = dot_pairs(factors, left, sums[row][0]);
      sums[row][1] = dot_pairs(factors, right, sums[row][1]);
    }
  } else {
    accumulate(sums, x, DEPTH_STEP, evens(left), evens(right));
    accumulate(sums, x + 1, DEPTH_STEP, odds(left), odds(right));
  }
}

// A plain panel holds values of T as they are. Every kind of panel has the members that
// `multiply` uses: Factor, RUN_BYTES, cursor and accumulate_run.
template <class T>
struct Panel {
  using Factor = Operand<T>;
  static constexpr Index RUN_BYTES = RUN * sizeof(T);
  Cursor cursor;

  Panel(void* matrix, Index index, Index count, Index depth)
      : cursor(Cursor::to(matrix, index, count, depth, RUN_BYTES)) {}
  Panel(const Matrix& matrix, Index index, Index count, Index depth)
      : Panel(matrix.panels, index, count, depth) {}

  INLINE T* at(std::uint64_t step, Index column) const {
    T* run = reinterpret_cast<T*>(cursor.run(step / RUN_STEPS % STREAMS)) + step / DEPTH_STEP * RUN;
    T* slice = run + step / 2 % 2 * SLICE;
    return slice + (IS_BFLOAT16<T> ? 2 * column + step % 2 : step % 2 * PANEL_WIDTH + column);
  }

  template <int ROWS>
  INLINE void accumulate_run(Vec (&sums)[ROWS][2], const Factor* x, Index stream) const {
    const T* w = reinterpret_cast<const T*>(cursor.run(stream));
#pragma GCC unroll 2
    for (Index step = 0; step < RUN_STEPS; step += 2, w += SLICE) {
      if constexpr (!IS_BFLOAT16<T>) {
        accumulate(sums, x + step, DEPTH_STEP, load(w), load(w + LANES));
        accumulate(sums, x + step + 1, DEPTH_STEP, load(w + 2 * LANES), load(w + 3 * LANES));
      } else if constexpr (HAS_DOT_PAIRS) {
        accumulate_pairs(sums, x + step, read<Words>(w), read<Words>(w + 2 * LANES));
      } else {
        accumulate(sums, x + step, DEPTH_STEP, evens(w), evens(w + 2 * LANES));
        asm("" : "+r"(w));  // Read the pairs again: keeping them would cost a sum its register.
        accumulate(sums, x + step + 1, DEPTH_STEP, odds(w), odds(w + 2 * LANES));
      }
    }
  }
};

template <int ROWS, Index FETCH_BYTES, class P>
__attribute__((noinline)) void multiply_rows(const typename P::Factor* tile, P panel, Index depth,
                                             Cursor ahead, float* out, Index out_stride) {
  Vec sums[ROWS][2] = {};
  for (Index step = 0; step < depth; step += DEPTH_STEP, tile += TILE_ROWS * DEPTH_STEP) {
#pragma GCC unroll 1
    for (Index stream = 0; stream < STREAMS; ++stream) {
      for (Index line = 0; line < FETCH_BYTES; line += CACHE_LINE)
        __builtin_prefetch(ahead.run(stream) + line);
      panel.accumulate_run(sums, tile + stream * RUN_STEPS, stream);
    }
    panel.cursor.advance();
    ahead.advance();
  }
#pragma GCC unroll 16
  for (int row = 0; row < ROWS; ++row) {
    store(out + row * out_stride, sums[row][0]);
    store(out + row * out_stride + LANES, sums[row][1]);
  }
}

// out[row, column] = tile[row] . panel[column]. Beside each run, it prefetches from `ahead`.
template <Index FETCH_BYTES, class P>
INLINE void multiply(const typename P::Factor* tile, Index rows, const P& panel, Index depth,
                     Cursor ahead, float* out, Index out_stride) {
  with_constant(rows, [&](auto height) {
    multiply_rows<decltype(height)::value, FETCH_BYTES>(tile, panel, depth, ahead, out, out_stride);
  });
}

}  // namespace
}  // namespace splitflash
