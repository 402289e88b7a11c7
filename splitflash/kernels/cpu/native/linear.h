// Products with packed weights, and look-ups in them.
//
// A gated matrix's panel has LANES columns of the gate and then the same ones of the up
// projection, so the activation needs nothing from another panel.
#pragma once

#include "panel.h"

namespace splitflash {
namespace {

// The tiles that meet a panel in turn should stay in the second-level cache.
constexpr Index BLOCK_BYTES = 192 << 10;
// Small enough that threads finish together, and large enough that claiming it costs nothing.
constexpr Index TASK_BYTES = 32 << 10;
// In each stream. Covers the latency of memory.
constexpr Index PREFETCH_BYTES = 512;

INLINE Index panel_count(const Matrix& matrix) {
  return ceil_div(matrix.outputs, matrix.gated ? LANES : PANEL_WIDTH);
}

template <class T>
INLINE Panel<T> panel_of(const Matrix& matrix, Index index) {
  const Index depth = round_up(matrix.inputs, DEPTH_STEP);
  return {static_cast<T*>(matrix.panels), index, panel_count(matrix), depth};
}

template <class T>
class Product {
 public:
  Product(const Linear& op, Pool& pool)
      : op_(op),
        pool_(pool),
        tiling_(op.rows),
        depth_(round_up(op.matrix.inputs, DEPTH_STEP)),
        tile_bytes_(depth_ * TILE_ROWS * sizeof(Operand<T>)),
        panel_bytes_(depth_ * PANEL_WIDTH * sizeof(T)),
        tiles_(static_cast<Operand<T>*>(pool.scratch(tiling_.tiles * tile_bytes_))) {}

  void run() const {
    // A second tile is not worth a second thread.
    parallel(pool_, ceil_div(tiling_.tiles, 2), [&](Index task, int) {
      for (Index tile = 2 * task; tile < min(2 * task + 2, tiling_.tiles); ++tile) fill(tile);
    });

    const Index panels = panel_count(op_.matrix);
    const Index task_panels = max<Index>(1, TASK_BYTES / panel_bytes_);
    const Index groups = ceil_div(panels, task_panels);
    const Index blocks = ceil_div(tiling_.tiles, max<Index>(4, BLOCK_BYTES / tile_bytes_));
    parallel(pool_, blocks * groups, [&](Index task, int) {
      const Index block = task / groups, first = task % groups * task_panels;
      for (Index panel = first; panel < min(first + task_panels, panels); ++panel)
        sweep(panel, tiling_.tiles * block / blocks, tiling_.tiles * (block + 1) / blocks);
    });
  }

 private:
  Operand<T>* tile_at(Index tile) const { return tiles_ + tile * depth_ * TILE_ROWS; }

  void fill(Index tile) const {
    const Index width = op_.matrix.inputs;
    const T* x = static_cast<const T*>(op_.x) + tiling_.first(tile) * width;
    for (Index row = 0; row < tiling_.count(tile); ++row, x += width)
      fill_row<T>(tile_at(tile), row, {x, width, op_.norm}, width);
  }

  // One panel times some tiles. Each tile prefetches its share of the weights that come next, so
  // memory is read at an even pace while the first tile never has to wait.
  void sweep(Index panel, Index first_tile, Index end_tile) const {
    const Panel<T> weights = panel_of<T>(op_.matrix, panel);
    const Index tiles = end_tile - first_tile;
    const Index length = depth_ * PANEL_WIDTH / STREAMS, share = length / tiles;
    Prefetch prefetch = {length - share + PREFETCH_BYTES / Index{sizeof(T)},
                         ceil_div(SLICE, tiles)};
    alignas(CACHE_LINE) float sums[TILE_ROWS][PANEL_WIDTH];
    for (Index tile = first_tile; tile < end_tile; ++tile, prefetch.distance += share) {
      const Index rows = tiling_.count(tile);
      multiply<T>(tile_at(tile), rows, weights, depth_, prefetch, sums[0], PANEL_WIDTH);
      for (Index row = 0; row < rows; ++row) finish(tiling_.first(tile) + row, panel, sums[row]);
    }
  }

  INLINE void finish(Index row, Index panel, const float* sums) const {
    Vec left = load(sums), right = load(sums + LANES);
    if (const float* bias = op_.matrix.bias) {
      left += load(bias + panel * PANEL_WIDTH);
      right += load(bias + panel * PANEL_WIDTH + LANES);
    }
    if (op_.matrix.gated) return emit(row, panel * LANES, silu(left) * right);
    emit(row, panel * PANEL_WIDTH, left);
    emit(row, panel * PANEL_WIDTH + LANES, right);
  }

  INLINE void emit(Index row, Index column, Vec y) const {
    const Index at = row * op_.matrix.outputs + column, count = op_.matrix.outputs - column;
    if (op_.residual) y += load(static_cast<const T*>(op_.residual) + at, count);
    if (op_.float_out) store(static_cast<float*>(op_.out) + at, y, count);
    else store(static_cast<T*>(op_.out) + at, y, count);
  }

  const Linear op_;
  Pool& pool_;
  const Tiling tiling_;
  const Index depth_, tile_bytes_, panel_bytes_;
  Operand<T>* const tiles_;
};

template <class T>
void linear(const Linear& op, Pool& pool) {
  if (op.rows > 0) Product<T>(op, pool).run();
}

template <class T>
void embed(const Embed& op, Pool& pool) {
  const Index width = op.matrix.inputs;
  parallel_rows(pool, op.rows, [&](Index row) {
    const Panel<T> panel = panel_of<T>(op.matrix, op.tokens[row] / PANEL_WIDTH);
    T* out = static_cast<T*>(op.out) + row * width;
    for (Index i = 0; i < width; ++i) out[i] = *panel.at(i, op.tokens[row] % PANEL_WIDTH);
  });
}

}  // namespace
}  // namespace splitflash
