// RMSNorm, alone and as the first stage of other ops.
#pragma once

#include "parallel.h"

namespace splitflash {
namespace {

// A row that is normalized as it is read, if there is a norm.
template <class T>
class NormedRow {
 public:
  INLINE NormedRow(const T* x, Index width, Norm norm)
      : x_(x), weight_(static_cast<const T*>(norm.weight)) {
    if (!weight_) return;
    Vec squares = {};
    for (Index i = 0; i < width; i += LANES) {
      const Vec value = load(x + i, width - i);
      squares = madd(value, value, squares);
    }
    scale_ = 1 / __builtin_sqrtf(sum_of(squares) / width + norm.eps);
  }

  INLINE Vec at(Index i, Index count) const {
    const Vec value = load(x_ + i, count);
    return weight_ ? value * scale_ * load(weight_ + i, count) : value;
  }

  INLINE Vec rounded_at(Index i, Index count) const {
    return weight_ ? rounded<T>(at(i, count)) : load(x_ + i, count);
  }

 private:
  const T *x_, *weight_;
  float scale_ = 1;
};

template <class T>
void normalize(const Normalize& op, Pool& pool) {
  parallel_rows(pool, op.rows, [&](Index row) {
    const NormedRow<T> x(static_cast<const T*>(op.x) + row * op.width, op.width, op.norm);
    T* out = static_cast<T*>(op.out) + row * op.width;
    for (Index i = 0; i < op.width; i += LANES) store(out + i, x.at(i, op.width - i), op.width - i);
  });
}

}  // namespace
}  // namespace splitflash
