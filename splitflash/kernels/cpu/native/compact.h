// A compact panel holds bfloat16 in 12 bits a value, with no loss. A small step waits for memory,
// so fewer bytes make it faster.
//
// A value's high byte is its sign and most of its exponent, and nearly all of a matrix uses only
// 16 different ones. So a run is three vectors: the low bytes of each slice, and then a code of
// four bits for each high byte, the first slice's in the low half. The rare others are patched in
// as they are read, so a product has the same bits as with plain panels.
#pragma once

#include "panel.h"

namespace splitflash {
namespace {

// The panel keeps track of its next patch, so its runs must be read once, in order of depth.
struct CompactPanel {
  using Factor = Operand<BFloat16>;
  static constexpr Index RUN_BYTES = 3 * sizeof(Words);
  Cursor cursor;

  CompactPanel(const Matrix& matrix, Index index, Index count, Index depth)
      : cursor(Cursor::to(matrix.panels, index, count, depth, RUN_BYTES)),
        high_bytes_(matrix.high_bytes),
        patch_(matrix.patches + matrix.first_patches[index]),
        to_patch_(patch_->place - index * depth * LANES) {}

  template <int ROWS>
  INLINE void accumulate_run(Vec (&sums)[ROWS][2], const Factor* x, Index stream) {
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      Words left, right;
      decode(stream, half, left, right);
      accumulate_pairs(sums, x + 2 * half, left, right);
    }
  }

  // Decodes the whole panel into a plain one.
  void expand(const Panel<Factor>& whole, Index depth) const {
    each_slice(depth, [&](Index step, Words left, Words right) {
      Factor* to = whole.at(step, 0);
      if constexpr (HAS_DOT_PAIRS) {
        write(to, left), write(to + PANEL_WIDTH, right);
      } else {
        write(to, evens(left)), write(to + LANES, evens(right));
        write(to + 2 * LANES, odds(left)), write(to + 3 * LANES, odds(right));
      }
    });
  }

  void copy_column(Index column, BFloat16* out, Index width) const {
    each_slice(round_up(width, DEPTH_STEP), [&](Index step, Words left, Words right) {
      const std::uint32_t pair = (column < LANES ? left : right)[column % LANES];
      if (step < width) out[step] = BFloat16(pair);
      if (step + 1 < width) out[step + 1] = BFloat16(pair >> 16);
    });
  }

 private:
  INLINE void decode(Index stream, int half, Words& left, Words& right) {
    const char* run = cursor.run(stream);
    const Words codes = read<Words>(run + 2 * sizeof(Words)) >> 4 * half & 0x0f0f0f0f;
    const Words low = read<Words>(run + half * sizeof(Words));
    const Words high = look_up(read<Words>(high_bytes_), codes);
    left = zip(low, high, false), right = zip(low, high, true);
    for (; __builtin_expect(to_patch_ < PANEL_WIDTH, false); ++patch_) {
      const int lane = to_patch_;
      left = LANE_NUMBERS == lane ? Words{} + patch_->word : left;
      right = LANE_NUMBERS == lane - LANES ? Words{} + patch_->word : right;
      to_patch_ += patch_[1].place - patch_->place;
    }
    to_patch_ -= PANEL_WIDTH;
  }

  template <class Body>
  INLINE void each_slice(Index depth, const Body& body) const {
    CompactPanel panel = *this;
    for (Index step = 0; step < depth; step += DEPTH_STEP, panel.cursor.advance()) {
#pragma GCC unroll 8
      for (Index slice = 0; slice < 2 * STREAMS; ++slice) {
        Words left, right;
        panel.decode(slice / 2, slice % 2, left, right);
        body(step + 2 * slice, left, right);
      }
    }
  }

  const std::uint8_t* high_bytes_;
  const Patch* patch_;
  Index to_patch_;  // in words, from the start of the next slice
};

}  // namespace
}  // namespace splitflash
