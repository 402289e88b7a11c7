// From the QKV projection to queries and cache rows.
#pragma once

#include "cache.h"
#include "norm.h"

namespace splitflash {
namespace {

// Pairs the two halves of the rotated dimensions. Any after them are only normed.
template <class T>
INLINE void rotate(const T* head, const RopeStore& op, Norm norm, const float* angles, T* out) {
  const Index head_dim = op.cache.head_dim, half = op.rotated / 2;
  const NormedRow<T> x(head, head_dim, norm);
  for (Index i = 2 * half; i < head_dim; i += LANES)
    store(out + i, x.at(i, head_dim - i), head_dim - i);
  for (Index i = 0; i < half; i += LANES) {
    const Index count = half - i;
    const Vec low = x.at(i, count), high = x.at(half + i, count);
    const Vec cos = load(angles + i, count), sin = load(angles + half + i, count);
    store(out + i, low * cos - high * sin, count);
    store(out + half + i, high * cos + low * sin, count);
  }
}

template <class T>
void rope_store(const RopeStore& op, Pool& pool) {
  const Cache& cache = op.cache;
  const Index dim = cache.head_dim;
  parallel_rows(pool, op.batch.tokens, [&](Index token) {
    const float* angles = op.angles + op.batch.positions[token] * op.rotated;
    const T* head = static_cast<const T*>(op.qkv) + token * op.qkv_stride;
    T* q = static_cast<T*>(op.q) + token * op.heads * dim;
    for (Index h = 0; h < op.heads; ++h, head += dim)
      rotate(head, op, op.q_norm, angles, q + h * dim);

    const Index row = op.batch.rows[token];
    for (Index h = 0; h < cache.kv_heads; ++h, head += dim) {
      T* key = key_at<T>(cache, row / cache.page_size, h, op.layer, row % cache.page_size);
      rotate(head, op, op.k_norm, angles, key);
      __builtin_memcpy(key + value_offset(cache), head + cache.kv_heads * dim, dim * sizeof(T));
    }
  });
}

}  // namespace
}  // namespace splitflash
