// rope_store turns the QKV projection into rotated queries, and stores K and V in the cache.
#pragma once

#include "cache.h"
#include "norm.h"

namespace splitflash {
namespace {

// Norms and rotates one head. The two halves of the first `rotary_dim` dimensions form the pairs.
// The dimensions after them are only normed, which is all of them in a layer without RoPE.
template <class T>
INLINE void rotate(const T* head, const RopeStore& op, Norm norm, const float* cos_sin, T* out) {
  const Index head_dim = op.cache.head_dim;
  const Index half = op.rotary_dim / 2;
  const NormedRow<T> x(head, head_dim, norm);
  for (Index i = 2 * half; i < head_dim; i += LANES)
    store(out + i, x.at(i, head_dim - i), head_dim - i);
  for (Index i = 0; i < half; i += LANES) {
    const Index count = half - i;
    const Vec low = x.at(i, count), high = x.at(half + i, count);
    const Vec cos = load(cos_sin + i, count), sin = load(cos_sin + half + i, count);
    store(out + i, low * cos - high * sin, count);
    store(out + half + i, high * cos + low * sin, count);
  }
}

template <class T>
void rope_store(const RopeStore& op, Pool& pool) {
  const KVCache& cache = op.cache;
  const Index dim = cache.head_dim;
  parallel_rows(pool, op.metadata.num_tokens, [&](Index token) {
    const float* cos_sin = op.cos_sin + op.metadata.positions[token] * op.rotary_dim;
    const T* head = static_cast<const T*>(op.qkv) + token * op.qkv_stride;
    T* q = static_cast<T*>(op.q) + token * op.num_heads * dim;
    for (Index h = 0; h < op.num_heads; ++h, head += dim)
      rotate(head, op, op.q_norm, cos_sin, q + h * dim);

    const Index cache_slot = op.metadata.slot_mapping[token];
    const Index page = cache_slot / cache.page_size;
    for (Index h = 0; h < cache.num_kv_heads; ++h, head += dim) {
      T* key = key_at<T>(cache, page, h, op.layer, cache_slot % cache.page_size);
      rotate(head, op, op.k_norm, cos_sin, key);
      const T* value = head + cache.num_kv_heads * dim;
      T* cached_value = key + value_offset(cache);
      if (op.v_norm.weight) NormedRow<T>(value, dim, op.v_norm).store_to(cached_value, dim);
      else __builtin_memcpy(cached_value, value, dim * sizeof(T));
    }
  });
}

}  // namespace
}  // namespace splitflash
