// A product in floating point, by any kind of panel.
#pragma once

#include "compact.h"
#include "product.h"

namespace splitflash {
namespace {

// From this many tiles on, decoding a compact panel once beats decoding it for each.
constexpr Index EXPANDING_TILES = 4;

// Multiplies rows of T by a matrix whose panels are of the kind P. It first copies the rows into
// tiles, and then multiplies each panel with each tile.
template <class T, class P>
class FloatProduct {
  using Factor = typename P::Factor;
  static constexpr bool IS_COMPACT = std::is_same_v<P, CompactPanel>;

 public:
  FloatProduct(const Linear& op, Pool& pool)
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

    // The tiles that meet a panel in turn should stay in the second-level cache.
    const Index fitting = pool_.cache_bytes() / 2 / (tile_size_ * sizeof(Factor));
    const Index parts = ceil_div(tiling_.tiles, max<Index>(4, fitting));
    parallel_panels<P>(pool_, op_.matrix, parts, [&](Index part, Index panel, int thread) {
      const Span tiles = {tiling_.tiles * part / parts, tiling_.tiles * (part + 1) / parts};
      multiply_panel(panel, tiles, thread);
    });
  }

 private:
  Factor* tile_at(Index tile) const { return tiles_ + tile * tile_size_; }

  void fill_tile(Index tile) const {
    const Index first = tiling_.first(tile);
    for (Index row = 0; row < tiling_.count(tile); ++row)
      fill_row<T>(tile_at(tile), row, input_row<T>(op_, first + row), op_.matrix.inputs);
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
        store_sums<T>(op_, tiling_.first(tile) + row, index, sums[row]);
    }
  }

  const Linear op_;
  Pool& pool_;
  const Tiling tiling_;
  const Index depth_, tile_size_, spare_size_;
  Factor* const tiles_;  // After the tiles, each thread has room to expand one panel.
};

}  // namespace
}  // namespace splitflash
