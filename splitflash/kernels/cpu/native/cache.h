// Where a token's K and V lie in a cache.
#pragma once

#include "simd.h"

namespace splitflash {
namespace {

// From a token's K to its V, in values.
INLINE Index value_offset(const Cache& cache) { return cache.page_size * cache.head_dim; }

template <class T>
INLINE T* key_at(const Cache& cache, Index page, Index kv_head, Index layer, Index token) {
  const Index block = (page * cache.kv_heads + kv_head) * cache.layers + layer;
  return static_cast<T*>(cache.data) + 2 * block * value_offset(cache) + token * cache.head_dim;
}

}  // namespace
}  // namespace splitflash
