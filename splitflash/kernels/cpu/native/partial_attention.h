// A row's attention over some of its keys, and how two such parts become one.
#pragma once

#include "panel.h"

namespace splitflash {
namespace {

template <class T>
INLINE void store_halves(T* to, Vec left, Vec right, Index count) {
  if constexpr (IS_BFLOAT16<T>) {
    const Words pairs = round_to_bfloat16(left) >> 16 | round_to_bfloat16(right);
    store(reinterpret_cast<float*>(to), (Vec)pairs, count / 2);
  } else {
    store(to, left, count);
    store(to + LANES, right, count - LANES);
  }
}

// This is a view of `width` weighted sums of values, followed by their peak and their total.
class PartialAttention {
 public:
  static Index floats(Index width) { return width + LANES; }

  // Views entry `index` of an array of these.
  PartialAttention(float* array, Index index, Index width)
      : sums_(array + index * floats(width)), width_(width) {}

  void clear() const { total() = 0; }

  // A sink is a first key, with a weight of 1 and a value of 0.
  void start_with_sink(float score) const {
    __builtin_memset(sums_, 0, width_ * sizeof(float));
    peak() = score;
    total() = 1;
  }

  // Adds later keys. Their weights are relative to the score `new_peak`, and sum to `new_total`.
  // The first keys are taken as they are, so a part has the same bits after a stay in one of these.
  void add(const float* new_sums, float new_peak, float new_total, float scale) const {
    if (new_total == 0) return;
    if (total() == 0) {
      __builtin_memcpy(sums_, new_sums, width_ * sizeof(float));
      peak() = new_peak;
      total() = new_total;
      return;
    }
    const float highest = max(peak(), new_peak);
    const Vec old_share = exp2(splat((peak() - highest) * scale));
    const Vec new_share = exp2(splat((new_peak - highest) * scale));
    for (Index d = 0; d < width_; d += LANES)
      store(sums_ + d, madd(load(sums_ + d), old_share, load(new_sums + d) * new_share));
    peak() = highest;
    total() = total() * old_share[0] + new_total * new_share[0];
  }

  void add(const PartialAttention& later, float scale) const {
    add(later.sums_, later.peak(), later.total(), scale);
  }

  template <class T>
  void store_result(T* out, Index head_dim) const {
    for (Index d = 0; d < head_dim; d += PANEL_WIDTH)
      store_halves(out + d, load(sums_ + d) / total(), load(sums_ + d + LANES) / total(),
                   head_dim - d);
  }

 private:
  float& peak() const { return sums_[width_]; }
  float& total() const { return sums_[width_ + 1]; }  // 0 until there is a key

  float* sums_;
  Index width_;
};

}  // namespace
}  // namespace splitflash
