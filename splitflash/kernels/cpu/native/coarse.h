// A coarse panel holds 8-bit integers, with a scale for each column. That loses precision, so only
// drafters use it: the target verifies every draft.
//
// A run is a word for each column, with its four steps of depth from the lowest byte up.
#pragma once

#include "panel.h"

namespace splitflash {
namespace {

struct CoarsePanel {
  using Factor = float;
  static constexpr Index RUN_BYTES = RUN;
  Cursor cursor;

  CoarsePanel(const Matrix& matrix, Index index, Index count, Index depth)
      : cursor(Cursor::to(matrix.panels, index, count, depth, RUN_BYTES)) {}

  template <int ROWS>
  INLINE void accumulate_run(Vec (&sums)[ROWS][2], const float* x, Index stream) const {
    const char* run = cursor.run(stream);
#pragma GCC unroll 4
    for (int step = 0; step < RUN_STEPS; ++step)
      accumulate(sums, x + step, DEPTH_STEP, byte(run, step), byte(run + sizeof(Words), step));
  }

 private:
  static INLINE Vec byte(const char* words, int index) {
    return __builtin_convertvector((Ints)(read<Words>(words) << (24 - 8 * index)) >> 24, Vec);
  }
};

}  // namespace
}  // namespace splitflash
