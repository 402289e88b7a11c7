// The small ops of drafters. They are native so that a drafter's whole pass can be replayed.
#pragma once

#include "cache.h"
#include "parallel.h"

namespace splitflash {
namespace {

template <class T>
void copy_columns(const CopyColumns& op, Pool& pool) {
  parallel_rows(pool, op.rows, [&](Index row) {
    __builtin_memcpy(static_cast<T*>(op.out) + row * op.out_width,
                     static_cast<const T*>(op.x) + row * op.width, op.width * sizeof(T));
  });
}

// Calls body(cached, offset, bytes) for each part of one token's state. `offset` is the part's
// place in the state. The last part may be shorter than the room that the cache has for it.
template <class T, class Body>
INLINE void for_each_part(const PerTokenCache& cache, Index page, Index token, Index width,
                          const Body& body) {
  for (Index part = 0; part * cache.part_dim < width; ++part) {
    const Index offset = part * cache.part_dim;
    const Index bytes = min(cache.part_dim, width - offset) * sizeof(T);
    body(part_at<T>(cache, page, part, token), offset, bytes);
  }
}

// Reads the state of the position before a sequence's first query, or zeros if that is hidden.
template <class T>
INLINE void read_previous_state(const PerTokenCache& cache, const AttentionMetadata& metadata,
                                Index seq, Index width, T* out) {
  const Index first_position = metadata.positions[metadata.query_start_loc[seq]];
  if (first_position <= metadata.first_visible[seq]) {
    __builtin_memset(out, 0, width * sizeof(T));
    return;
  }
  const Index position = first_position - 1;
  const Index page = pages_of(metadata, seq)[position / cache.page_size];
  for_each_part<T>(cache, page, position % cache.page_size, width,
                   [&](const T* cached, Index offset, Index bytes) {
                     __builtin_memcpy(out + offset, cached, bytes);
                   });
}

template <class T>
void load_hidden_states(const LoadHiddenStates& op, Pool&) {
  T* out = static_cast<T*>(op.out);
  for (Index seq = 0; seq < op.metadata.num_seqs; ++seq)
    read_previous_state(op.cache, op.metadata, seq, op.width, out + seq * op.width);
}

template <class T>
void store_hidden_states(const StoreHiddenStates& op, Pool&) {
  const AttentionMetadata& metadata = op.metadata;
  if (metadata.num_tokens == 0) return;
  const Index width = op.width;
  const Index page_size = op.cache.page_size;
  const T* states = static_cast<const T*>(op.states);
  T* out = static_cast<T*>(op.out);

  // Each token gets the state before it. For a sequence's first token, that is in the cache.
  __builtin_memcpy(out + width, states, (metadata.num_tokens - 1) * width * sizeof(T));
  for (Index seq = 0; seq < metadata.num_seqs; ++seq)
    read_previous_state(op.cache, metadata, seq, width,
                        out + metadata.query_start_loc[seq] * width);

  // The writes come last: in a ring of pages, one may overwrite a state that was read above.
  for (Index token = 0; token < metadata.num_tokens; ++token) {
    const Index cache_slot = metadata.slot_mapping[token];
    for_each_part<T>(op.cache, cache_slot / page_size, cache_slot % page_size, width,
                     [&](T* cached, Index offset, Index bytes) {
                       __builtin_memcpy(cached, states + token * width + offset, bytes);
                     });
  }
}

// Python has computed the common tokens' logits already. This adds each request's own tokens.
template <class T>
void shortlist_logits(const ShortlistLogits& op, Pool& pool) {
  parallel(pool, op.rows, [&](Index row, int) {
    float* out = op.out + row * op.vocab_size;
    __builtin_memcpy(out, op.common_logits + row * op.num_common, op.num_common * sizeof(float));
    for (Index id = op.num_common; id < op.vocab_size; ++id) out[id] = op.unlisted;

    const Index width = op.width;
    const Index seq = row / (op.rows / op.num_seqs);
    const Index first_entry = op.request_slots[seq] * op.num_entries;
    const T* x = static_cast<const T*>(op.x) + row * width;
    for (Index entry = first_entry; entry < first_entry + op.num_entries; ++entry) {
      if (op.token_ids[entry] < op.num_common) continue;  // a common id marks a free entry
      const T* weights = static_cast<const T*>(op.weights) + entry * width;
      Vec sums = {};
      for (Index i = 0; i < width; i += LANES) {
        __builtin_prefetch(weights + 2 * width + i);
        sums = madd(load(x + i, width - i), load(weights + i, width - i), sums);
      }
      out[op.token_ids[entry]] = sum_of(sums);
    }
  });
}

void peak_probability(const PeakProbability& op, Pool& pool) {
  constexpr float NEGLIGIBLE = 20;  // a score this far below the top adds less than 1e-8
  parallel(pool, op.rows, [&](Index row, int) {
    const float* scores = op.scores + row * op.vocab_size;
    Vec tops = splat(-INFINITE);
    for (Index i = 0; i < op.vocab_size; i += LANES)
      tops = max(load_scores(scores + i, op.vocab_size - i), tops);
    const float top = max_of(tops);
    Vec total = {};
    for (Index i = 0; i < op.vocab_size; i += LANES) {
      const Vec below = load_scores(scores + i, op.vocab_size - i) - top;
      if (any(below > -NEGLIGIBLE)) total += exp2(below * LOG2_E);
    }
    op.out[row] = 1 / max(sum_of(total), 1.0f);
  });
}

template <class T>
void convolve_blocks(const ConvolveBlocks& op, Pool& pool) {
  const Index width = op.width;
  const Index group_size = width / op.num_groups;
  parallel_rows(pool, op.num_tokens, [&](Index token) {
    const Index num_offsets = min(op.kernel_size, token % op.block_size + 1);
    const float* dynamic = op.dynamic + token * op.dynamic_stride;
    for (Index group = 0; group < op.num_groups; ++group) {
      const Index group_end = (group + 1) * group_size;
      for (Index channel = group * group_size; channel < group_end; channel += LANES) {
        const Index count = group_end - channel;
        const Index at = token * width + channel;
        Vec sum = {};
        for (Index offset = 0; offset < num_offsets; ++offset) {
          const Vec base = load(op.base + offset * width + channel, count);
          const Vec earlier = load(static_cast<const T*>(op.x) + at - offset * width, count);
          sum = madd(base + dynamic[offset * op.num_groups + group], earlier, sum);
        }
        if (op.residual)
          sum = rounded<T>(sum) + load(static_cast<const T*>(op.residual) + at, count);
        store(static_cast<T*>(op.out) + at, sum, count);
      }
    }
  });
}

// Keeps the best tokens so far in order. Few later ones beat the last of them, so most of the row
// is passed over a vector at a time.
void top_logits(const TopLogits& op, Pool& pool) {
  parallel(pool, op.rows, [&](Index row, int) {
    const float* logits = op.logits + row * op.vocab_size;
    float* best = op.out_logits + row * op.count;
    Index* best_ids = op.out_ids + row * op.count;
    // Puts a token at `place` or before it, and moves the worse ones back.
    const auto insert = [&](Index token, Index place) {
      const float logit = max(logits[token], -INFINITE);  // NaN counts as the lowest
      for (; place > 0 && best[place - 1] < logit; --place) {
        best[place] = best[place - 1];
        best_ids[place] = best_ids[place - 1];
      }
      best[place] = logit;
      best_ids[place] = token;
    };

    const Index last = op.count - 1;
    for (Index token = 0; token < op.count; ++token) insert(token, token);
    for (Index i = op.count; i < op.vocab_size; i += LANES) {
      if (!any(load_scores(logits + i, op.vocab_size - i) > best[last])) continue;
      for (Index token = i; token < min(i + LANES, op.vocab_size); ++token)
        if (logits[token] > best[last]) insert(token, last);
    }
  });
}

}  // namespace
}  // namespace splitflash
