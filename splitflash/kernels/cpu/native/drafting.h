// Small ops without which a drafter's pass could not be recorded whole.
#pragma once

#include "cache.h"
#include "parallel.h"

namespace splitflash {
namespace {

template <class T>
void place(const Place& op, Pool& pool) {
  parallel_rows(pool, op.rows, [&](Index row) {
    __builtin_memcpy(static_cast<T*>(op.out) + row * op.out_width,
                     static_cast<const T*>(op.x) + row * op.width, op.width * sizeof(T));
  });
}

// Calls body(cached, offset, bytes) for each piece of the state that a row of the cache keeps.
template <class T, class Body>
INLINE void each_piece(const Cache& cache, Index row, Index width, const Body& body) {
  for (Index piece = 0, at = 0; at < width; ++piece, at += cache.head_dim) {
    const Index part = row / cache.page_size * cache.kv_heads + piece;
    const Index token = part * cache.page_size + row % cache.page_size;
    T* cached = static_cast<T*>(cache.data) + token * cache.head_dim;
    body(cached, at, min(cache.head_dim, width - at) * sizeof(T));
  }
}

template <class T>
void keep(const Keep& op, Pool&) {
  const Batch& batch = op.batch;
  const Index width = op.width, size = op.cache.page_size;
  const T* states = static_cast<const T*>(op.states);
  T* out = static_cast<T*>(op.out);
  if (states && batch.tokens)
    __builtin_memcpy(out + width, states, (batch.tokens - 1) * width * sizeof(T));

  // All is read before the first write, which under a ring may take the place of what is read.
  for (Index s = 0; s < batch.sequences; ++s) {
    const Index first = batch.query_starts[s], position = batch.positions[first];
    T* to = out + (states ? first : s) * width;
    __builtin_memset(to, 0, width * sizeof(T));
    if (position <= batch.first_visible[s]) continue;
    const Index page = batch.table[batch.slots[s] * batch.table_width + (position - 1) / size];
    each_piece<T>(op.cache, page * size + (position - 1) % size, width,
                  [&](T* kept, Index at, Index bytes) { __builtin_memcpy(to + at, kept, bytes); });
  }
  for (Index token = 0; states && token < batch.tokens; ++token, states += width)
    each_piece<T>(op.cache, batch.rows[token], width, [&](T* kept, Index at, Index bytes) {
      __builtin_memcpy(kept, states + at, bytes);
    });
}

template <class T>
void complete(const Complete& op, Pool& pool) {
  parallel(pool, op.rows, [&](Index row, int) {
    float* out = op.out + row * op.vocab_size;
    __builtin_memcpy(out, op.scores + row * op.common, op.common * sizeof(float));
    for (Index id = op.common; id < op.vocab_size; ++id) out[id] = op.unlisted;

    const Index first = op.slots[row / (op.rows / op.sequences)] * op.places, width = op.width;
    const T* x = static_cast<const T*>(op.x) + row * width;
    for (Index place = first; place < first + op.places; ++place) {
      if (op.ids[place] < op.common) continue;
      const T* weights = static_cast<const T*>(op.weights) + place * width;
      Vec sums = {};
      for (Index i = 0; i < width; i += LANES) {
        __builtin_prefetch(weights + 2 * width + i);
        sums = madd(load(x + i, width - i), load(weights + i, width - i), sums);
      }
      out[op.ids[place]] = sum_of(sums);
    }
  });
}

void peak(const Peak& op, Pool& pool) {
  constexpr float NEGLIGIBLE = 20;  // a score this far below the top adds less than 1e-8
  parallel(pool, op.rows, [&](Index row, int) {
    const float* scores = op.scores + row * op.vocab_size;
    Vec tops = splat(-INFINITE), total = {};
    for (Index i = 0; i < op.vocab_size; i += LANES)
      tops = max(load_scores(scores + i, op.vocab_size - i), tops);
    const float top = max_of(tops);
    for (Index i = 0; i < op.vocab_size; i += LANES) {
      const Vec below = load_scores(scores + i, op.vocab_size - i) - top;
      if (any(below > -NEGLIGIBLE)) total += exp2(below * LOG2_E);
    }
    op.out[row] = 1 / max(sum_of(total), 1.0f);
  });
}

}  // namespace
}  // namespace splitflash
