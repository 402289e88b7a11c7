// RMSNorm, alone and as the first stage of other ops.
#pragma once

#include "parallel.h"

namespace splitflash {
namespace {

// A row that is normalized as it is read, if there is a norm. The norm's weight is of T.
template <class T, class Value = T>
class NormedRow {
 public:
  INLINE NormedRow(const Value* x, Index width, Norm norm)
      : x_(x), weight_(static_cast<const T*>(norm.weight)), is_centred_(norm.is_centred) {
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
    if (!weight_) return value;
    const Vec weight = load(weight_ + i, count);
    return value * scale_ * (is_centred_ ? 1 + weight : weight);
  }

  INLINE Vec rounded_at(Index i, Index count) const {
    return weight_ ? rounded<T>(at(i, count)) : load(x_ + i, count);
  }

 private:
  const Value* x_;
  const T* weight_;
  bool is_centred_;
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
