// RMSNorm, alone, across heads, and as the first stage of other ops.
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
      Vec value = load(x + i, width - i);
      // Either way, the result is x * weight / rms. Only the vector whose rms it is differs.
      if (norm.scales_input) value *= weight_at(i, width - i);
      squares = madd(value, value, squares);
    }
    scale_ = 1 / __builtin_sqrtf(sum_of(squares) / width + norm.eps);
  }

  INLINE Vec at(Index i, Index count) const {
    const Vec value = load(x_ + i, count);
    return weight_ ? value * scale_ * weight_at(i, count) : value;
  }

  INLINE Vec rounded_at(Index i, Index count) const {
    return weight_ ? rounded<T>(at(i, count)) : load(x_ + i, count);
  }

  INLINE void store_to(T* out, Index width) const {
    for (Index i = 0; i < width; i += LANES) store(out + i, at(i, width - i), width - i);
  }

 private:
  INLINE Vec weight_at(Index i, Index count) const {
    const Vec weight = load(weight_ + i, count);
    return is_centred_ ? 1 + weight : weight;
  }

  const Value* x_;
  const T* weight_;
  bool is_centred_;
  float scale_ = 1;
};

template <class T>
void normalize(const Normalize& op, Pool& pool) {
  parallel_rows(pool, op.rows, [&](Index row) {
    const NormedRow<T> x(static_cast<const T*>(op.x) + row * op.width, op.width, op.norm);
    x.store_to(static_cast<T*>(op.out) + row * op.width, op.width);
  });
}

template <class T>
void add_residual(const AddResidual& op, Pool& pool) {
  parallel_rows(pool, op.rows, [&](Index row) {
    const Index start = row * op.width;
    const NormedRow<T> x(static_cast<const T*>(op.x) + start, op.width, op.norm);
    for (Index i = 0; i < op.width; i += LANES) {
      const Index count = op.width - i;
      Vec residual = load(static_cast<const T*>(op.residual) + start + i, count);
      Vec branch = x.rounded_at(i, count);
      if (op.branch_weights) {
        residual *= load(op.residual_weights + i, count);
        branch *= load(op.branch_weights + i, count);
      }
      store(static_cast<T*>(op.out) + start + i, residual + branch, count);
    }
  });
}

template <class T>
INLINE float mean_square(const T* x, Index width) {
  Vec squares = {};
  for (Index i = 0; i < width; i += LANES) {
    const Vec value = load(x + i, width - i);
    squares = madd(value, value, squares);
  }
  return sum_of(squares) / width;
}

template <class T>
void qk_mean_squares(const QKMeanSquares& op, Pool& pool) {
  const QKV& qkv = op.qkv;
  parallel_rows(pool, qkv.num_tokens, [&](Index token) {
    const T* q = static_cast<const T*>(qkv.data) + token * qkv.width;
    op.out[2 * token] = mean_square(q, qkv.q_width);
    op.out[2 * token + 1] = mean_square(q + qkv.q_width, qkv.k_width);
  });
}

template <class T>
INLINE void norm_by(float mean_square, Norm norm, const T* x, Index width, T* out) {
  const T* weight = static_cast<const T*>(norm.weight);
  const float scale = 1 / __builtin_sqrtf(mean_square + norm.eps);
  for (Index i = 0; i < width; i += LANES)
    store(out + i, load(x + i, width - i) * scale * load(weight + i, width - i), width - i);
}

template <class T>
void norm_qk(const NormQK& op, Pool& pool) {
  const QKV& qkv = op.qkv;
  const Index k_start = qkv.q_width, v_start = k_start + qkv.k_width;
  parallel_rows(pool, qkv.num_tokens, [&](Index token) {
    const T* x = static_cast<const T*>(qkv.data) + token * qkv.width;
    T* out = static_cast<T*>(op.out) + token * qkv.width;
    norm_by(op.mean_squares[2 * token], op.q_norm, x, qkv.q_width, out);
    norm_by(op.mean_squares[2 * token + 1], op.k_norm, x + k_start, qkv.k_width, out + k_start);
    __builtin_memcpy(out + v_start, x + v_start, (qkv.width - v_start) * sizeof(T));
  });
}

}  // namespace
}  // namespace splitflash
