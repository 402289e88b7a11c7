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

// An op without an overload below follows no index.
template <class Op>
void check(const Op&) {}

inline void check(const Embed& op) {
  for (Index i = 0; i < op.rows; ++i) check_range("token", op.token_ids[i], 0, op.matrix.outputs);
}

inline void check(const ShortlistLogits& op) {
  for (Index seq = 0; seq < op.num_seqs; ++seq) {
    check_range("request slot", op.request_slots[seq], 0, op.num_request_slots);
    const Index* token_ids = op.token_ids + op.request_slots[seq] * op.num_entries;
    for (Index i = 0; i < op.num_entries; ++i) check_range("token", token_ids[i], 0, op.vocab_size);
  }
}

inline void check(const TopLogits& op) {
  check_range("number of top logits", op.count, 1, op.vocab_size + 1);
}

inline void check(const ApplyConstraints& op) {
  const ConstraintState& state = op.state;
  check_range("number of draft positions", op.num_positions, 0, op.num_drafts + 2);
  for (Index seq = 0; seq < op.num_seqs; ++seq) {
    const Index slot = op.request_slots[seq];
    check_range("request slot", slot, 0, state.num_request_slots);
    check_range("number of masks", state.num_masks[slot], -1, state.max_masks + 1);
  }
}

inline void check(const GatherLogprobs& op) {
  check_range("number of top logprobs", op.max_top, 0, op.vocab_size + 1);
  for (Index row = 0; row < op.num_seqs * op.num_positions; ++row)
    check_range("token", op.token_ids[row], 0, op.vocab_size);
}

inline void check(const Route& op) {
  check_range("number of choices", op.top_k, 1, op.num_experts + 1);
  check_range("number of groups", op.num_groups, 1, op.num_experts + 1);
  check_range("number of experts in no group", op.num_experts % op.num_groups, 0, 1);
}

inline void check_slot_mapping(const AttentionMetadata& metadata, Index num_cache_slots) {
  for (Index i = 0; i < metadata.num_tokens; ++i)
    check_range("slot_mapping entry", metadata.slot_mapping[i], 0, num_cache_slots);
}

inline void check_query_start_loc(const AttentionMetadata& metadata, Index min_query_len) {
  const Index* starts = metadata.query_start_loc;
  const Index num_tokens = metadata.num_tokens;
  check_range("first query start", starts[0], 0, 1);
  check_range("last query end", starts[metadata.num_seqs], num_tokens, num_tokens + 1);
  for (Index seq = 0; seq < metadata.num_seqs; ++seq)
    check_range("query end", starts[seq + 1], starts[seq] + min_query_len, num_tokens + 1);
}

// Returns a sequence's row of the block table.
inline const Index* checked_pages(const AttentionMetadata& metadata, Index seq) {
  check_range("request slot", metadata.request_slots[seq], 0, metadata.num_request_slots);
  return metadata.block_table + metadata.request_slots[seq] * metadata.max_pages_per_seq;
}

inline void check(const QKV& qkv) {
  check_range("width of Q", qkv.q_width, 1, qkv.width);
  check_range("width of K", qkv.k_width, 1, qkv.width - qkv.q_width + 1);
}

inline void check(const QKMeanSquares& op) { check(op.qkv); }
inline void check(const NormQK& op) { check(op.qkv); }

inline void check(const RopeStore& op) {
  check_range("number of rotated dimensions", op.rotary_dim, 0, op.cache.head_dim + 1);
  check_range("layer", op.layer, 0, op.cache.num_layers);
  for (Index i = 0; i < op.metadata.num_tokens; ++i)
    check_range("position", op.metadata.positions[i], 0, op.max_positions);
  check_slot_mapping(op.metadata, op.cache.num_pages * op.cache.page_size);
}

inline void check(const LoadHiddenStates& op) {
  const AttentionMetadata& metadata = op.metadata;
  const PerTokenCache& cache = op.cache;
  check_range("width", op.width, 0, cache.num_parts * cache.part_dim + 1);
  check_query_start_loc(metadata, 1);
  for (Index seq = 0; seq < metadata.num_seqs; ++seq) {
    const Index position = metadata.positions[metadata.query_start_loc[seq]];
    if (position <= metadata.first_visible[seq]) continue;
    const Index* pages = checked_pages(metadata, seq);
    check_range("position", position, 1, metadata.max_pages_per_seq * cache.page_size);
    check_range("page", pages[(position - 1) / cache.page_size], 0, cache.num_pages);
  }
}

inline void check(const StoreHiddenStates& op) {
  check(LoadHiddenStates{op.cache, op.metadata, op.width, op.out});
  check_slot_mapping(op.metadata, op.cache.num_pages * op.cache.page_size);
}

inline void check(const Attention& op) {
  const AttentionMetadata& metadata = op.metadata;
  const Index page_size = op.cache.page_size;
  check_range("layer", op.layer, 0, op.cache.num_layers);
  check_query_start_loc(metadata, 0);
  for (Index seq = 0; seq < metadata.num_seqs; ++seq) {
    const Index query_len = metadata.query_start_loc[seq + 1] - metadata.query_start_loc[seq];
    if (query_len == 0) continue;
    const Index seq_len = metadata.seq_lens[seq];
    const Index first_visible = metadata.first_visible[seq];
    const Index* pages = checked_pages(metadata, seq);
    check_range("length", seq_len, query_len, metadata.max_pages_per_seq * page_size + 1);
    check_range("first visible position", first_visible, 0, seq_len - query_len + 1);
    // Entries behind the window are not read, and may name pages that were freed.
    const Index first_read = std::max(first_visible, seq_len - query_len - op.window + 1);
    for (Index i = first_read / page_size; i * page_size < seq_len; ++i)
      check_range("page", pages[i], 0, op.cache.num_pages);
  }
}

inline void check(const DeltaNetLayer& net) {
  const AttentionMetadata& metadata = net.metadata;
  const StateCaches& caches = net.caches;
  check_range("layer", net.layer, 0, caches.num_layers);
  check_range("block table column", 0, 0, metadata.max_pages_per_seq);
  check_query_start_loc(metadata, 1);
  check_slot_mapping(metadata, caches.num_pages);
  for (Index seq = 0; seq < metadata.num_seqs; ++seq) {
    check_range("page", checked_pages(metadata, seq)[0], 0, caches.num_pages);
    if (!net.has_drafts[seq]) continue;
    const Index query_len = metadata.query_start_loc[seq + 1] - metadata.query_start_loc[seq];
    check_range("request slot", metadata.request_slots[seq], 0, caches.num_request_slots);
    check_range("number of pending tokens", query_len, 1, caches.max_pending_tokens + 1);
  }
}

inline void check(const GatedDeltaRule& op) { check(op.net); }

inline void check(const ApplyPendingInputs& op) {
  check(op.net);
  const Index* starts = op.net.metadata.query_start_loc;
  for (Index seq = 0; seq < op.net.metadata.num_seqs; ++seq) {
    const Index query_len = starts[seq + 1] - starts[seq];
    if (op.net.has_drafts[seq])
      check_range("number of tokens to apply", op.num_tokens[seq], 0, query_len + 1);
  }
}

}  // namespace splitflash
