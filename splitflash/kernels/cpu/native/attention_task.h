// Takes some rows of attention through a span of paged keys, with a running softmax.
//
// A row is one head of one query. It takes its keys in blocks that start at multiples of
// BLOCK_KEYS, whatever the pages and the other rows are. Within a block it adds up just the values
// that it sees, in order of position. So its bits depend on its query and its visible keys alone.
#pragma once

#include "cache.h"
#include "partial_attention.h"

namespace splitflash {
namespace {

constexpr Index BLOCK_KEYS = 64;
// This many rows share the work of unpacking a block.
constexpr Index TASK_ROWS = 96;
constexpr Index WIDTH_STEP = PANEL_WIDTH > DEPTH_STEP ? PANEL_WIDTH : DEPTH_STEP;

// Returns the factor that turns a score into a power of two.
INLINE float log2_scale(const Attention& op) {
  return op.scale ? LOG2_E * op.scale : LOG2_E / __builtin_sqrtf(op.cache.head_dim);
}

// The rows of a sequence and a KV head are numbered by query, and then by head.
INLINE Index token_of(const Attention& op, Index sequence, Index row) {
  return op.metadata.query_start_loc[sequence] + row / (op.num_heads / op.cache.num_kv_heads);
}

INLINE Index head_of(const Attention& op, Index kv_head, Index row) {
  const Index heads_per_kv_head = op.num_heads / op.cache.num_kv_heads;
  return kv_head * heads_per_kv_head + row % heads_per_kv_head;
}

// Returns where a row lies in q and in out.
INLINE Index offset_of(const Attention& op, Index sequence, Index kv_head, Index row) {
  const Index head = token_of(op, sequence, row) * op.num_heads + head_of(op, kv_head, row);
  return head * op.cache.head_dim;
}

// Loads PANEL_WIDTH dimensions of V as two vectors. In bfloat16, these are the even and the odd.
template <class T>
INLINE void load_halves(const T* from, Vec& left, Vec& right) {
  if constexpr (IS_BFLOAT16<T>) left = evens(from), right = odds(from);
  else left = load(from), right = load(from + LANES);
}

// The next block is prefetched at an even pace, since a burst would stall the core. Its keys come
// while this block's are transposed. Of each panel's values, the first half come while the scores
// are computed, and the second half while this block's values are added.
// A half is taken to lie in one page. With smaller pages, some prefetches are merely wasted.
constexpr Index HALF_PANEL = PANEL_WIDTH / 2;
// The pages of the block after that are only touched, for so many bytes.
constexpr Index TOUCHED_BYTES = 4 * CACHE_LINE;
constexpr int TO_SECOND_LEVEL = 2;  // as __builtin_prefetch numbers the caches

// out[row] += weights[row, keys] @ values[keys], where out and values are `width` wide.
// It takes PANELS * PANEL_WIDTH columns at a time. `values` goes on into the next block.
template <int ROWS, int PANELS, class T>
__attribute__((noinline)) void add_values_by_panels(const float* weights, const T* const* values,
                                                    Span keys, Index width, float* out) {
  for (Index column = 0; column < width; column += PANELS * PANEL_WIDTH) {
    Vec sums[PANELS][ROWS][2], left, right;
    const auto for_each_sum = [&](const auto& body) __attribute__((always_inline)) {
#pragma GCC unroll 32
      for (int i = 0; i < 2 * ROWS * PANELS; ++i) {
        const int side = i % 2, row = i / 2 % ROWS, panel = i / 2 / ROWS;
        float* at = out + row * width + column + panel * PANEL_WIDTH + side * LANES;
        body(sums[panel][row][side], at);
      }
    };
    for_each_sum([](Vec& sum, float* at) { sum = load(at); });
#pragma GCC unroll 1
    for (Index key = keys.begin; key < keys.end; ++key) {
      const Index in_panel = key & (PANEL_WIDTH - 1);
      const T* second_half = values[BLOCK_KEYS + key - in_panel + HALF_PANEL];
      __builtin_prefetch(second_half + (column + in_panel * PANELS) * HALF_PANEL);
#pragma GCC unroll 2
      for (int panel = 0; panel < PANELS; ++panel) {
        load_halves(values[key] + column + panel * PANEL_WIDTH, left, right);
        accumulate(sums[panel], weights + key, BLOCK_KEYS, left, right);
      }
    }
    for_each_sum([](Vec& sum, float* at) { store(at, sum); });
  }
}

// Few rows leave registers for two panels, and need that many sums to keep the multipliers busy.
template <int ROWS, class T>
INLINE void add_weighted_values(const float* weights, const T* const* values, Span keys,
                                Index width, float* out) {
  if constexpr (2 * ROWS < TILE_ROWS)
    if (width % (2 * PANEL_WIDTH) == 0)
      return add_values_by_panels<ROWS, 2>(weights, values, keys, width, out);
  add_values_by_panels<ROWS, 1>(weights, values, keys, width, out);
}

// One task computes up to TASK_ROWS rows, which share a sequence and a KV head.
template <class T>
class AttentionTask {
  // Keys become a panel of this type. Pairs of bfloat16 move as they are, as one word.
  using Key = std::conditional_t<IS_BFLOAT16<T>, BFloat16, float>;

 public:
  static Index scratch_floats(Index head_dim) {
    return (2 * TASK_ROWS + 2 * BLOCK_KEYS) * round_up(head_dim, WIDTH_STEP);
  }

  AttentionTask(const Attention& op, Index sequence, Index kv_head, Span rows, float* scratch)
      : op_(op),
        dim_(op.cache.head_dim),
        depth_(round_up(dim_, DEPTH_STEP)),
        width_(round_up(dim_, WIDTH_STEP)),
        kv_head_(kv_head),
        pages_(pages_of(op.metadata, sequence)),
        scale_(log2_scale(op)),
        tiling_(rows.end - rows.begin),
        queries_(reinterpret_cast<Operand<Key>*>(scratch)),
        sums_(scratch + TASK_ROWS * width_),
        keys_(reinterpret_cast<Key*>(sums_ + TASK_ROWS * width_)),
        padded_values_(reinterpret_cast<T*>(sums_ + (TASK_ROWS + BLOCK_KEYS) * width_)) {
    const AttentionMetadata& metadata = op.metadata;
    const Index seq_len = metadata.seq_lens[sequence];
    for (Index i = 0; i < tiling_.rows; ++i) {
      const Index token = token_of(op, sequence, rows.begin + i);
      const Index position = seq_len - (metadata.query_start_loc[sequence + 1] - token);
      const Span allowed = {metadata.first_visible[sequence], op.causal ? position + 1 : seq_len};
      const Span near = {position - op.window + 1, position + op.window};
      rows_[i].visible = allowed & near;
      const T* query =
          static_cast<const T*>(op.q) + offset_of(op, sequence, kv_head, rows.begin + i);
      fill_row<T>(tile_at(i / tiling_.height), i % tiling_.height, {query, dim_, {}}, dim_);
    }
  }

  // Adds each row's attention over `keys`, which are whole blocks, to an array of PartialAttention.
  void add_keys(Span keys, float* partials) {
    const Span seen = seen_by_any(0, tiling_.rows), walked = seen & keys;
    if (walked.empty()) return;
    __builtin_memset(sums_, 0, tiling_.rows * width_ * sizeof(float));
    for (Index i = 0; i < tiling_.rows; ++i) {
      rows_[i].totals = Vec{};
      rows_[i].peak = -INFINITE;
    }
    for (Index start = walked.begin - walked.begin % BLOCK_KEYS; start < walked.end;
         start += BLOCK_KEYS) {
      unpack(start, seen);
      touch_pages(Span{start + 2 * BLOCK_KEYS, start + 3 * BLOCK_KEYS} & seen);
      for (Index tile = 0; tile < tiling_.tiles; ++tile) attend(tile, start);
    }
    for (Index i = 0; i < tiling_.rows; ++i)
      PartialAttention(partials, i, width_)
          .add(sums_of(i), rows_[i].peak, sum_of(rows_[i].totals), scale_);
  }

 private:
  struct Row {
    Vec totals;  // of the weights so far, by position modulo LANES
    float peak;  // the score to which those weights are relative
    Span visible;
  };

  Operand<Key>* tile_at(Index tile) const { return queries_ + tile * depth_ * TILE_ROWS; }

  Panel<Key> panel_with(Index key) const {
    return {keys_, key / PANEL_WIDTH, BLOCK_KEYS / PANEL_WIDTH, width_};
  }

  // Neither end of a row's span lies before that of the row above.
  Span seen_by_any(Index first, Index count) const {
    return {rows_[first].visible.begin, rows_[first + count - 1].visible.end};
  }

  Span seen_by_all(Index first, Index count) const {
    return rows_[first].visible & rows_[first + count - 1].visible;
  }

  // Finds the seen keys and values of a block and of the next, and turns its keys into panels.
  void unpack(Index start, Span seen) {
    const Index page_size = op_.cache.page_size, dim = dim_, to_value = value_offset(op_.cache);
    const Span found = (seen - start) & Span{0, 2 * BLOCK_KEYS};
    const T* keys[2 * BLOCK_KEYS];
    for (Index i = found.begin; i < found.end;) {
      const Index page = pages_[(start + i) / page_size], token = (start + i) % page_size;
      const T* key = key_at<T>(op_.cache, page, kv_head_, op_.layer, token);
      for (const Index end = min(found.end, i + page_size - token); i < end; ++i, key += dim)
        keys[i] = key;
    }
    // Unseen keys' scores are masked, so any readable row can stand in for them.
    for (Index i = 0; i < found.begin; ++i) keys[i] = keys[found.begin];
    for (Index i = found.end; i < 2 * BLOCK_KEYS; ++i) keys[i] = keys[found.begin];
    for (Index i = 0; i < 2 * BLOCK_KEYS; ++i) values_[i] = keys[i] + to_value;

    const Span held = found & Span{0, BLOCK_KEYS}, panels = whole_panels(held);
    for (Index i = panels.begin; i < panels.end; i += LANES)
      transpose_keys(keys + i, panel_with(i), i % PANEL_WIDTH);
    if (dim == width_) return;
    for (Index i = held.begin; i < held.end; ++i) {
      T* padded = padded_values_ + i * width_;
      __builtin_memcpy(padded, values_[i], dim * sizeof(T));
      __builtin_memset(padded + dim, 0, (width_ - dim) * sizeof(T));
      values_[i] = padded;
    }
  }

  // Pages lie far apart. Asking early for the start of each has its address translated, and sets
  // the processor's own prefetcher going.
  void touch_pages(Span keys) const {
    const Index page_size = op_.cache.page_size;
    for (Index at = keys.begin; at < keys.end; at += max(page_size, HALF_PANEL)) {
      const Index page = pages_[at / page_size];
      const T* key = key_at<T>(op_.cache, page, kv_head_, op_.layer, at % page_size);
      for (Index i = 0; i < TOUCHED_BYTES / Index{sizeof(T)}; i += CACHE_LINE / sizeof(T)) {
        __builtin_prefetch(key + i, 0, TO_SECOND_LEVEL);
        __builtin_prefetch(key + value_offset(op_.cache) + i, 0, TO_SECOND_LEVEL);
      }
    }
  }

  static Span whole_panels(Span keys) {
    return {keys.begin - keys.begin % PANEL_WIDTH, round_up(keys.end, PANEL_WIDTH)};
  }

  // Writes LANES keys as columns of a panel, and prefetches those of the next block.
  INLINE void transpose_keys(const T* const* keys, Panel<Key> panel, Index column) const {
    const Index dim = dim_;
    for (Index d = 0; d < depth_; d += LANES * PAIR<Key>) {
      Vec square[LANES];
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i) {
        __builtin_prefetch(keys[BLOCK_KEYS + i] + d);
        if constexpr (IS_BFLOAT16<T>)
          square[i] = load(reinterpret_cast<const float*>(keys[i] + d), (dim - d) / 2);
        else square[i] = load(keys[i] + d, dim - d);
      }
      transpose(square, EachLane{});
#pragma GCC unroll 16
      for (int i = 0; i < LANES; ++i) write(panel.at(d + i * PAIR<Key>, column), square[i]);
    }
  }

  // Takes one tile of rows through the block at `start`.
  void attend(Index tile, Index start) {
    const Index first = tiling_.first(tile), count = tiling_.count(tile);
    const Span block = {0, BLOCK_KEYS}, seen = (seen_by_any(first, count) - start) & block;
    if (seen.empty()) return;
    const Span panels = whole_panels(seen);
    for (Index key = panels.begin; key < panels.end; key += PANEL_WIDTH)
      score_panel(tile, key);

    // Keys that only some rows see are added row by row: a weight of 0 would not hide a NaN.
    Span shared = (seen_by_all(first, count) - start) & block;
    if (shared.empty()) shared = {0, 0};
    const auto add_for_row = [&](Index i, Span part) {
      const Span keys = (rows_[first + i].visible - start) & part;
      if (keys.empty()) return;
      add_weighted_values<1>(weights_[i], values_, keys, width_, sums_of(first + i));
    };
    for (Index i = 0; i < count; ++i) {
      update_softmax(first + i, (rows_[first + i].visible - start) & block, weights_[i]);
      add_for_row(i, {0, shared.begin});
    }
    with_constant(count, [&](auto height) {
      constexpr int ROWS = decltype(height)::value;
      add_weighted_values<ROWS>(weights_[0], values_, shared, width_, sums_of(first));
    });
    for (Index i = 0; i < count; ++i) add_for_row(i, {shared.end, BLOCK_KEYS});
  }

  // Scores the panel that starts at `key`, and prefetches values of the next block's.
  INLINE void score_panel(Index tile, Index key) {
    constexpr Index FETCH_BYTES = RUN_STEPS * HALF_PANEL * sizeof(T);  // beside each run
    char* first_half = reinterpret_cast<char*>(const_cast<T*>(values_[BLOCK_KEYS + key]));
    const Cursor ahead = {first_half, FETCH_BYTES, STREAMS * FETCH_BYTES};
    multiply<FETCH_BYTES>(tile_at(tile), tiling_.count(tile), panel_with(key), depth_, ahead,
                          weights_[0] + key, BLOCK_KEYS);
  }

  float* sums_of(Index row) const { return sums_ + row * width_; }

  // Turns a row's scores into weights, and rescales its sums if there is a new peak.
  INLINE void update_softmax(Index index, Span visible, float* scores) {
    if (visible.empty()) return;
    for (Index key = 0; key < visible.begin; ++key) scores[key] = -INFINITE;
    for (Index key = visible.end; key < BLOCK_KEYS; ++key) scores[key] = -INFINITE;
    Row& row = rows_[index];
    Vec peaks = load(scores);
    for (Index key = LANES; key < BLOCK_KEYS; key += LANES) peaks = max(load(scores + key), peaks);
    if (any(peaks > row.peak)) {
      const float peak = max_of(peaks);
      const Vec rescale = exp2(splat((row.peak - peak) * scale_));
      float* sums = sums_of(index);
      for (Index d = 0; d < width_; d += LANES) store(sums + d, load(sums + d) * rescale);
      row.totals *= rescale;
      row.peak = peak;
    }
    const Vec peak = splat(row.peak), scale = splat(scale_);
    Vec totals = row.totals;
    for (Index key = 0; key < BLOCK_KEYS; key += LANES) {
      const Vec weights = exp2((load(scores + key) - peak) * scale);
      store(scores + key, weights);
      totals += weights;
    }
    row.totals = totals;
  }

  const Attention& op_;
  const Index dim_, depth_, width_, kv_head_;  // depth_ and width_ are dim_, padded
  const Index* const pages_;
  const float scale_;
  const Tiling tiling_;
  Operand<Key>* const queries_;  // tiles
  float* const sums_;            // [row, width]
  Key* const keys_;              // a matrix with a column for each key
  T* const padded_values_;       // [key, width], unless the cache's rows are that wide
  const T* values_[2 * BLOCK_KEYS];
  Row rows_[TASK_ROWS];
  alignas(CACHE_LINE) float weights_[TILE_ROWS][BLOCK_KEYS];
};

}  // namespace
}  // namespace splitflash
