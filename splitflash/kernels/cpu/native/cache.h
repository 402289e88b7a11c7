// These helpers find a token's data in a paged cache.
#pragma once

#include "simd.h"

namespace splitflash {
namespace {

// Returns a sequence's row of the block table.
INLINE const Index* pages_of(const AttentionMetadata& metadata, Index seq) {
  return metadata.block_table + metadata.request_slots[seq] * metadata.max_pages_per_seq;
}

// Returns the distance from a token's K to its V, in values.
INLINE Index value_offset(const KVCache& cache) { return cache.page_size * cache.head_dim; }

// Returns the address of a token's K. `token` counts from the start of the page.
template <class T>
INLINE T* key_at(const KVCache& cache, Index page, Index kv_head, Index layer, Index token) {
  const Index block = (page * cache.num_kv_heads + kv_head) * cache.num_layers + layer;
  return static_cast<T*>(cache.data) + 2 * block * value_offset(cache) + token * cache.head_dim;
}

// Returns the address of one part of a token's vector.
template <class T>
INLINE T* part_at(const PerTokenCache& cache, Index page, Index part, Index token) {
  const Index block = page * cache.num_parts + part;
  return static_cast<T*>(cache.data) + (block * cache.page_size + token) * cache.part_dim;
}

}  // namespace
}  // namespace splitflash
