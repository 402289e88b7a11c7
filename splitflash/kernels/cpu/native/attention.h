// Paged attention: how its rows and keys are divided among threads.
//
// A row's keys come in segments that start at multiples of SEGMENT_KEYS. Each segment has a softmax
// of its own, and the segments are merged in order. That gives the same bits whether one thread
// takes all of a row's segments, or several threads take some each.
#pragma once

#include "attention_task.h"

namespace splitflash {
namespace {

constexpr Index SEGMENT_KEYS = 8 * BLOCK_KEYS;

template <class T>
class AttentionRun {
 public:
  AttentionRun(const Attention& op, Pool& pool)
      : op_(op),
        pool_(pool),
        kv_heads_(op.cache.num_kv_heads),
        groups_(op.metadata.num_seqs * kv_heads_),
        width_(round_up(op.cache.head_dim, WIDTH_STEP)),
        task_floats_(AttentionTask<T>::scratch_floats(op.cache.head_dim)),
        partial_floats_(PartialAttention::floats(width_)) {
    for (Index sequence = 0; sequence < op.metadata.num_seqs; ++sequence) {
      if (rows_of(sequence) == 0) continue;
      const Span segments = segments_of(sequence);
      max_rows_ = max(max_rows_, rows_of(sequence));
      max_segments_ = max(max_segments_, segments.end - segments.begin);
    }
  }

  void run() const {
    if (max_rows_ == 0) return;
    const bool threads_would_idle = pool_.threads() > 1 && groups_ < 4 * pool_.threads();
    if (threads_would_idle && max_rows_ <= TASK_ROWS && max_segments_ > 1) run_by_segments();
    else run_by_rows();
  }

 private:
  // A task takes some rows of a group through all their segments.
  void run_by_rows() const {
    // Tasks get fewer rows where threads would otherwise idle.
    const Index wanted_parts = ceil_div(2 * pool_.threads(), groups_);
    const Index task_rows = min(TASK_ROWS, round_up(ceil_div(max_rows_, wanted_parts), TILE_ROWS));
    const Index parts = ceil_div(max_rows_, task_rows);
    const Index thread_floats = task_floats_ + task_rows * partial_floats_;
    float* scratch = scratch_floats(pool_.threads() * thread_floats);

    parallel(pool_, groups_ * parts, [&](Index index, int thread) {
      const Index sequence = index / parts / kv_heads_, kv_head = index / parts % kv_heads_;
      // Later queries see more keys. They go first, so that short tasks fill the gaps at the end.
      const Index first = (parts - 1 - index % parts) * task_rows;
      const Span rows = {first, min(first + task_rows, rows_of(sequence))};
      if (rows.empty()) return;
      AttentionTask<T> task(op_, sequence, kv_head, rows, scratch + thread * thread_floats);
      float* merged = scratch + thread * thread_floats + task_floats_;
      for (Index row = rows.begin; row < rows.end; ++row)
        start({merged, row - first, width_}, kv_head, row);
      const Span segments = segments_of(sequence);
      for (Index segment = segments.begin; segment < segments.end; ++segment)
        task.add_keys(keys_of(segment), merged);
      for (Index row = rows.begin; row < rows.end; ++row)
        finish({merged, row - first, width_}, sequence, kv_head, row);
    });
  }

  // A task takes all rows of a group through one segment. A second round of tasks merges them.
  void run_by_segments() const {
    // Each group has [1 + segment, row] partial results. The first ones receive the others.
    const Index segment_floats = max_rows_ * partial_floats_;
    const Index group_floats = (1 + max_segments_) * segment_floats;
    float* partials = scratch_floats(groups_ * group_floats + pool_.threads() * task_floats_);
    float* task_scratch = partials + groups_ * group_floats;

    parallel(pool_, groups_ * max_segments_, [&](Index index, int thread) {
      const Index group = index / max_segments_, nth = index % max_segments_;
      const Index sequence = group / kv_heads_, rows = rows_of(sequence);
      float* own = partials + group * group_floats + (1 + nth) * segment_floats;
      for (Index row = 0; row < rows; ++row) PartialAttention(own, row, width_).clear();
      const Span segments = segments_of(sequence);
      if (rows == 0 || segments.begin + nth >= segments.end) return;
      float* scratch = task_scratch + thread * task_floats_;
      AttentionTask<T>(op_, sequence, group % kv_heads_, {0, rows}, scratch)
          .add_keys(keys_of(segments.begin + nth), own);
    });

    parallel_rows(pool_, groups_ * max_rows_, [&](Index index) {
      const Index group = index / max_rows_, row = index % max_rows_;
      const Index sequence = group / kv_heads_, kv_head = group % kv_heads_;
      if (row >= rows_of(sequence)) return;
      float* of_group = partials + group * group_floats;
      const PartialAttention merged(of_group, row, width_);
      start(merged, kv_head, row);
      for (Index nth = 1; nth <= max_segments_; ++nth)
        merged.add({of_group + nth * segment_floats, row, width_}, log2_scale(op_));
      finish(merged, sequence, kv_head, row);
    });
  }

  void start(const PartialAttention& merged, Index kv_head, Index row) const {
    if (!op_.sinks) return merged.clear();
    merged.start_with_sink(op_.sinks[head_of(op_, kv_head, row)] * LOG2_E / log2_scale(op_));
  }

  void finish(const PartialAttention& merged, Index sequence, Index kv_head, Index row) const {
    T* out = static_cast<T*>(op_.out) + offset_of(op_, sequence, kv_head, row);
    merged.store_result(out, op_.cache.head_dim);
  }

  Index queries_of(Index sequence) const {
    return op_.metadata.query_start_loc[sequence + 1] - op_.metadata.query_start_loc[sequence];
  }

  Index rows_of(Index sequence) const { return queries_of(sequence) * (op_.num_heads / kv_heads_); }

  // Returns the segments that any of a sequence's queries may see.
  Span segments_of(Index sequence) const {
    const Index seq_len = op_.metadata.seq_lens[sequence];
    const Index window_start = seq_len - queries_of(sequence) - op_.window + 1;
    const Index first_key = max(op_.metadata.first_visible[sequence], window_start);
    return {first_key / SEGMENT_KEYS, ceil_div(seq_len, SEGMENT_KEYS)};
  }

  static Span keys_of(Index segment) {
    return {segment * SEGMENT_KEYS, (segment + 1) * SEGMENT_KEYS};
  }

  float* scratch_floats(Index count) const {
    return static_cast<float*>(pool_.scratch(count * sizeof(float)));
  }

  const Attention& op_;
  Pool& pool_;
  const Index kv_heads_, groups_;  // A group is the rows of one sequence and one KV head.
  const Index width_, task_floats_, partial_floats_;
  Index max_rows_ = 0, max_segments_ = 0;
};

template <class T>
void attention(const Attention& op, Pool& pool) {
  AttentionRun<T>(op, pool).run();
}

}  // namespace
}  // namespace splitflash
