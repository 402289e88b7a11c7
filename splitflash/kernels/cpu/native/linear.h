// `linear` multiplies by a packed weight, and `embed` looks rows up in one.
//
// A gated matrix's panel has LANES columns of the gate and then the same ones of the up
// projection, so the activation needs nothing from another panel.
#pragma once

#include "coarse.h"
#include "compact.h"
#include "elementwise.h"
#include "quantized.h"

namespace splitflash {
namespace {

// A task reads about this much of the weight. That is small enough that threads finish together,
// and large enough that claiming a task costs nothing.
constexpr Index TASK_BYTES = 32 << 10;
// Each stream is prefetched this far ahead, which covers the latency of memory.
constexpr Index PREFETCH_BYTES = 512;
// From this many tiles on, decoding a compact panel once beats decoding it for each.
constexpr Index EXPANDING_TILES = 4;

INLINE Index panel_count(const Matrix& matrix) {
  return ceil_div(matrix.outputs, matrix.activation ? LANES : PANEL_WIDTH);
}

template <class P>
INLINE P panel_of(const Matrix& matrix, Index index) {
  return {matrix, index, panel_count(matrix), round_up(matrix.inputs, DEPTH_STEP)};
}

// Multiplies rows of T by a matrix whose panels are of the kind P. It first copies the rows into
// tiles, and then multiplies each panel with each tile.
template <class T, class P>
class Product {
  using Factor = typename P::Factor;
  static constexpr bool IS_COMPACT = std::is_same_v<P, CompactPanel>;

 public:
  Product(const Linear& op, Pool& pool)
      : op_(op),
        pool_(pool),
        tiling_(op.rows),
        depth_(round_up(op.matrix.inputs, DEPTH_STEP)),
        tile_size_(depth_ * TILE_ROWS),
        spare_size_(IS_COMPACT ? depth_ * PANEL_WIDTH : 0),
        tiles_(static_cast<Factor*>(pool.scratch(
            (tiling_.tiles * tile_size_ + pool.threads() * spare_size_) * sizeof(Factor)))) {}

  void run() const {
    // Each task fills two tiles, since one is too little work to hand to another thread.
    parallel(pool_, ceil_div(tiling_.tiles, 2), [&](Index task, int) {
      for (Index tile = 2 * task; tile < min(2 * task + 2, tiling_.tiles); ++tile)
        fill_tile(tile);
    });

    const Index panels = panel_count(op_.matrix);
    const Index task_panels = max<Index>(1, TASK_BYTES / (depth_ / RUN_STEPS * P::RUN_BYTES));
    const Index groups = ceil_div(panels, task_panels);
    // The tiles that meet a panel in turn should stay in the second-level cache.
    const Index fitting = pool_.cache_bytes() / 2 / (tile_size_ * sizeof(Factor));
    const Index blocks = ceil_div(tiling_.tiles, max<Index>(4, fitting));
    parallel(pool_, blocks * groups, [&](Index task, int thread) {
      const Index block = task / groups, first = task % groups * task_panels;
      const Span tiles = {tiling_.tiles * block / blocks, tiling_.tiles * (block + 1) / blocks};
      for (Index panel = first; panel < min(first + task_panels, panels); ++panel)
        multiply_panel(panel, tiles, thread);
    });
  }

 private:
  Factor* tile_at(Index tile) const { return tiles_ + tile * tile_size_; }

  // Copies a tile's rows of x, with the norm applied.
  void fill_tile(Index tile) const {
    const Index width = op_.matrix.inputs, first = tiling_.first(tile);
    for (Index row = 0; row < tiling_.count(tile); ++row) {
      const Index from = op_.out_rows ? op_.out_rows[first + row] / op_.fan_out : first + row;
      const T* x = static_cast<const T*>(op_.x) + from * width;
      fill_row<T>(tile_at(tile), row, {x, width, op_.norm}, width);
    }
  }

  // A compact panel that many tiles need is first decoded into this thread's scratch memory.
  void multiply_panel(Index index, Span tiles, int thread) const {
    const P panel = panel_of<P>(op_.matrix, index);
    if constexpr (IS_COMPACT) {
      if (tiles.end - tiles.begin >= EXPANDING_TILES) {
        const Panel<Factor> whole(tile_at(tiling_.tiles) + thread * spare_size_, 0, 1, depth_);
        panel.expand(whole, depth_);
        return multiply_tiles<CACHE_LINE>(whole, panel.cursor, index, tiles);
      }
    }
    multiply_tiles<P::RUN_BYTES>(panel, panel.cursor, index, tiles);
  }

  // Multiplies one panel with some tiles. Each tile prefetches its share of the weights after
  // `ahead`, so memory is read at an even pace while the first tile never has to wait.
  template <Index FETCH_BYTES, class Read>
  void multiply_tiles(const Read& panel, Cursor ahead, Index index, Span tiles) const {
    const Index count = tiles.end - tiles.begin;
    const Index length = depth_ / DEPTH_STEP * P::RUN_BYTES, share = length / count;
    ahead.first += length - share + PREFETCH_BYTES;
    ahead.stride = ceil_div(P::RUN_BYTES, count);
    alignas(CACHE_LINE) float sums[TILE_ROWS][PANEL_WIDTH];
    for (Index tile = tiles.begin; tile < tiles.end; ++tile, ahead.first += share) {
      const Index rows = tiling_.count(tile);
      multiply<FETCH_BYTES>(tile_at(tile), rows, panel, depth_, ahead, sums[0], PANEL_WIDTH);
      for (Index row = 0; row < rows; ++row)
        store_sums(tiling_.first(tile) + row, index, sums[row]);
    }
  }

  // Applies scales, bias and gate to one row's sums for one panel, and stores the result.
  INLINE void store_sums(Index row, Index panel, const float* sums) const {
    if (op_.out_rows) row = op_.out_rows[row];
    Vec left = load(sums), right = load(sums + LANES);
    if (const float* scales = op_.matrix.scales) {
      left *= load(scales + panel * PANEL_WIDTH);
      right *= load(scales + panel * PANEL_WIDTH + LANES);
    }
    if (const float* bias = op_.matrix.bias) {
      left += load(bias + panel * PANEL_WIDTH);
      right += load(bias + panel * PANEL_WIDTH + LANES);
    }
    if (const Activation activation = op_.matrix.activation)
      return store_vector(row, panel * LANES, activate(activation, left, right));
    store_vector(row, panel * PANEL_WIDTH, left);
    store_vector(row, panel * PANEL_WIDTH + LANES, right);
  }

  // Adds the residual to one vector of results, and stores those that lie within the row.
  INLINE void store_vector(Index row, Index column, Vec y) const {
    const Index at = row * op_.matrix.outputs + column, count = op_.matrix.outputs - column;
    if (op_.residual) y += load(static_cast<const T*>(op_.residual) + at, count);
    if (op_.float_out) store(static_cast<float*>(op_.out) + at, y, count);
    else store(static_cast<T*>(op_.out) + at, y, count);
  }

  const Linear op_;
  Pool& pool_;
  const Tiling tiling_;
  const Index depth_, tile_size_, spare_size_;
  Factor* const tiles_;  // After the tiles, each thread has room to expand one panel.
};

template <class T>
constexpr bool MAY_BE_COMPACT = IS_BFLOAT16<T> && HAS_LOOK_UP;

// Calls body with a null pointer to a quantized matrix's kind of panel.
template <class Body>
INLINE void with_quantized_panel(const Matrix& matrix, const Body& body) {
  if (matrix.bits == 8 && !matrix.group) body(static_cast<QuantizedPanel<8, NO_SCALES>*>(nullptr));
  else if (matrix.bits == 8) body(static_cast<QuantizedPanel<8, FLOAT_SCALES>*>(nullptr));
  else if (matrix.group == MXFP4_GROUP) body(static_cast<QuantizedPanel<4, E8M0_SCALES>*>(nullptr));
  else body(static_cast<QuantizedPanel<4, E4M3_SCALES>*>(nullptr));
}

template <class T>
void linear(const Linear& op, Pool& pool) {
  if (op.rows == 0) return;
  if (op.matrix.bits)
    return with_quantized_panel(op.matrix, [&](auto* kind) {
      Product<T, std::remove_pointer_t<decltype(kind)>>(op, pool).run();
    });
  if (op.matrix.scales) return Product<T, CoarsePanel>(op, pool).run();
  if constexpr (MAY_BE_COMPACT<T>)
    if (op.matrix.patches) return Product<T, CompactPanel>(op, pool).run();
  Product<T, Panel<T>>(op, pool).run();
}

template <class T>
void embed(const Embed& op, Pool& pool) {
  const Index width = op.matrix.inputs;
  parallel_rows(pool, op.rows, [&](Index row) {
    const Index index = op.token_ids[row] / PANEL_WIDTH, column = op.token_ids[row] % PANEL_WIDTH;
    T* out = static_cast<T*>(op.out) + row * width;
    if (op.matrix.bits)
      return with_quantized_panel(op.matrix, [&](auto* kind) {
        panel_of<std::remove_pointer_t<decltype(kind)>>(op.matrix, index)
            .copy_column(column, op.matrix.scales[op.token_ids[row]], out, width);
      });
    if constexpr (MAY_BE_COMPACT<T>)
      if (op.matrix.patches)
        return panel_of<CompactPanel>(op.matrix, index).copy_column(column, out, width);
    const auto panel = panel_of<Panel<T>>(op.matrix, index);
    for (Index i = 0; i < width; ++i) out[i] = *panel.at(i, column);
  });
}

}  // namespace
}  // namespace splitflash
