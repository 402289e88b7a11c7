// Every index that an op would follow is checked before the op starts, on the calling thread.
// Python checks the shapes.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>

#include "ops.h"

namespace splitflash {

inline void check_range(const char* what, Index value, Index begin, Index end) {
  if (value < begin || value >= end)
    throw std::out_of_range(std::string(what) + " " + std::to_string(value) + " is outside [" +
                            std::to_string(begin) + ", " + std::to_string(end) + ")");
}

template <class Op>
void check(const Op&) {}

inline void check(const Embed& op) {
  for (Index i = 0; i < op.rows; ++i) check_range("token", op.tokens[i], 0, op.matrix.outputs);
}

inline void check(const Complete& op) {
  for (Index s = 0; s < op.sequences; ++s) {
    check_range("slot", op.slots[s], 0, op.slot_count);
    for (Index i = 0; i < op.places; ++i)
      check_range("token", op.ids[op.slots[s] * op.places + i], 0, op.vocab_size);
  }
}

inline void check(const Route& op) {
  check_range("number of choices", op.chosen, 1, op.experts + 1);
  check_range("number of groups", op.groups, 1, op.experts + 1);
  check_range("number of experts in no group", op.experts % op.groups, 0, 1);
}

inline void check(const RopeStore& op) {
  check_range("number of rotated dimensions", op.rotated, 0, op.cache.head_dim + 1);
  check_range("layer", op.layer, 0, op.cache.layers);
  for (Index i = 0; i < op.batch.tokens; ++i) {
    check_range("position", op.batch.positions[i], 0, op.max_positions);
    check_range("row", op.batch.rows[i], 0, op.cache.pages * op.cache.page_size);
  }
}

inline void check_queries(const Batch& batch, Index least) {
  check_range("first query start", batch.query_starts[0], 0, 1);
  check_range("last query end", batch.query_starts[batch.sequences], batch.tokens,
              batch.tokens + 1);
  for (Index s = 0; s < batch.sequences; ++s)
    check_range("query end", batch.query_starts[s + 1], batch.query_starts[s] + least,
                batch.tokens + 1);
}

inline void check(const Keep& op) {
  const Batch& batch = op.batch;
  const Cache& cache = op.cache;
  check_range("layers", cache.layers, 0, 1);  // a per-token cache has none
  check_range("width", op.width, 0, cache.kv_heads * cache.head_dim + 1);
  check_queries(batch, 1);
  for (Index i = 0; i < batch.tokens; ++i)
    check_range("row", batch.rows[i], 0, cache.pages * cache.page_size);
  for (Index s = 0; s < batch.sequences; ++s) {
    const Index position = batch.positions[batch.query_starts[s]];
    if (position <= batch.first_visible[s]) continue;
    check_range("slot", batch.slots[s], 0, batch.table_slots);
    check_range("position", position, 1, batch.table_width * cache.page_size);
    const Index* pages = batch.table + batch.slots[s] * batch.table_width;
    check_range("page", pages[(position - 1) / cache.page_size], 0, cache.pages);
  }
}

inline void check(const Attention& op) {
  const Batch& batch = op.batch;
  const Index page_size = op.cache.page_size;
  check_range("layer", op.layer, 0, op.cache.layers);
  check_queries(batch, 0);
  for (Index s = 0; s < batch.sequences; ++s) {
    const Index queries = batch.query_starts[s + 1] - batch.query_starts[s];
    if (queries == 0) continue;
    const Index length = batch.lengths[s];
    check_range("slot", batch.slots[s], 0, batch.table_slots);
    check_range("length", length, queries, batch.table_width * page_size + 1);
    check_range("first visible position", batch.first_visible[s], 0, length - queries + 1);
    // Entries behind the window are not read, and may name pages that were freed.
    const Index first = std::max(batch.first_visible[s], length - queries - op.window + 1);
    const Index* pages = batch.table + batch.slots[s] * batch.table_width;
    for (Index i = first / page_size; i * page_size < length; ++i)
      check_range("page", pages[i], 0, op.cache.pages);
  }
}

}  // namespace splitflash
