// The gated delta net. kernels/interface/delta_net.py has the maths.
//
// One task takes one key head of one sequence, with all the value heads that use it. So they share
// one convolution, and no other task reads the convolution's inputs that this one overwrites.
// A task works on a copy of its state, since verification must leave the page as it is. Padding
// sequences may all write the scratch page at once, which spoils only their own results.
//
// Each column of a state has a vector lane to itself, and every token takes the same instructions
// wherever it falls. So a state's bits depend on its tokens alone.
#pragma once

#include "cache.h"
#include "norm.h"

namespace splitflash {
namespace {

// A strip is so many columns of a state. It stays in the first-level cache over a block of tokens.
constexpr Index STRIP_WIDTH = 2 * LANES;
constexpr Index BLOCK_TOKENS = 16;

struct StripRow {
  Vec left, right;
};

// Fetches the next task's state from memory, a little beside each row that this task visits.
struct Prefetcher {
  const char* next;
  Index stride;

  INLINE void advance() {
    for (Index line = 0; line < Index{sizeof(StripRow)}; line += CACHE_LINE)
      __builtin_prefetch(next + line, 0, 2);
    next += stride;
  }
};

// Returns S^T k for a strip. It adds in the order of `update_strip`.
INLINE StripRow recall(const StripRow* strip, Index key_dim, const float* k, Prefetcher& ahead) {
  StripRow sums = {};
  for (Index i = 0; i < key_dim; ++i) {
    ahead.advance();
    add_product(sums.left, strip[i].left, splat(k[i]));
    add_product(sums.right, strip[i].right, splat(k[i]));
  }
  return sums;
}

// Sets S = S * decay + k u^T. The same pass gives S^T q, and S^T k for the next token.
INLINE void update_strip(StripRow* strip, Index key_dim, Vec decay, StripRow u, const float* q,
                         const float* k, const float* next_k, StripRow& output,
                         StripRow& recalled, Prefetcher& ahead) {
  output = recalled = StripRow{};
#pragma GCC unroll 4
  for (Index i = 0; i < key_dim; ++i) {
    ahead.advance();
    const Vec key = splat(k[i]), query = splat(q[i]), next_key = splat(next_k[i]);
    const Vec left = madd(strip[i].left, decay, key * u.left);
    const Vec right = madd(strip[i].right, decay, key * u.right);
    strip[i].left = left;
    strip[i].right = right;
    add_product(output.left, left, query);
    add_product(output.right, right, query);
    add_product(recalled.left, left, next_key);
    add_product(recalled.right, right, next_key);
  }
}

// These are a sequence's projected tokens, in the batch or among the pending inputs.
template <class T>
struct DeltaNetInputs {
  const T *qkv, *ba;
  Index qkv_stride, ba_stride;
  Index num_tokens;
};

// The sizes that follow from a cache's shape, and the places of a task's arrays in its scratch.
struct DeltaNetLayout {
  explicit DeltaNetLayout(const StateCaches& caches)
      : key_dim(caches.key_dim),
        value_dim(caches.value_dim),
        key_width(round_up(key_dim, STRIP_WIDTH)),
        value_width(round_up(value_dim, STRIP_WIDTH)),
        group_size(caches.num_value_heads / caches.num_key_heads),
        head_channels(2 * key_dim + group_size * value_dim),
        channels(caches.num_key_heads * head_channels),
        history(caches.num_taps - 1),
        strip_rows(key_dim + 1),
        queries(group_size * strip_rows * value_width),
        keys(queries + BLOCK_TOKENS * key_width),
        values(keys + BLOCK_TOKENS * key_width),
        window(values + BLOCK_TOKENS * value_width),
        floats(round_up(window + (history + BLOCK_TOKENS) * head_channels, CACHE_LINE)) {}

  Index key_dim, value_dim;
  Index key_width, value_width;  // the same, padded
  Index group_size;              // the number of value heads of a key head
  Index head_channels, channels;
  Index history;     // the number of earlier tokens that the convolution reads
  Index strip_rows;  // One is spare, so that the strips start in different sets of the cache.
  Index queries, keys, values, window, floats;
};

template <class T>
class DeltaNetTask {
 public:
  DeltaNetTask(const DeltaNetLayer& net, const DeltaNetLayout& layout, Index seq, Index key_head,
               float* scratch)
      : net_(net),
        layout_(layout),
        seq_(seq),
        key_head_(key_head),
        states_(reinterpret_cast<StripRow*>(scratch)),
        queries_(scratch + layout.queries),
        keys_(scratch + layout.keys),
        values_(scratch + layout.values),
        window_(reinterpret_cast<T*>(scratch + layout.window)) {}

  // Takes the state through the tokens, and writes it to the pages if `applies`. Unless `out` is
  // null, it gets the tokens' outputs, and z follows each row of `inputs.qkv`.
  void run(const DeltaNetInputs<T>& inputs, bool applies, T* out) const {
    const AttentionMetadata& metadata = net_.metadata;
    const Index start = metadata.query_start_loc[seq_];
    const Index* snapshot_pages = metadata.slot_mapping + start;
    const Index page = pages_of(metadata, seq_)[0];
    if (metadata.positions[start] == 0) clear_state();
    else load_state(page);

    for (Span block = {0, 0}; block.end < inputs.num_tokens;) {
      // A block ends early at a token after which a snapshot is taken.
      block = {block.end, block.end + 1};
      const Index limit = min(block.begin + BLOCK_TOKENS, inputs.num_tokens);
      while (block.end < limit && !snapshot_pages[block.end - 1]) ++block.end;
      run_block(inputs, block, out);
      if (applies && snapshot_pages[block.end - 1]) save_state(snapshot_pages[block.end - 1]);
    }
    if (applies) save_state(page);
  }

 private:
  // A run of channels starts at these places among the layer's, and among the key head's.
  struct Channels {
    Index in_layer, in_head, count;
  };

  Channels q_channels() const { return {key_head_ * layout_.key_dim, 0, layout_.key_dim}; }

  Channels k_channels() const {
    const Index dim = layout_.key_dim;
    return {(net_.caches.num_key_heads + key_head_) * dim, dim, dim};
  }

  // A member is a value head, counted within the key head's group.
  Channels v_channels(Index member) const {
    const Index first = 2 * net_.caches.num_key_heads * layout_.key_dim, dim = layout_.value_dim;
    return {first + value_head(member) * dim, 2 * layout_.key_dim + member * dim, dim};
  }

  Index value_head(Index member) const { return key_head_ * layout_.group_size + member; }

  StripRow* strip_at(Index member, Index column) const {
    return states_ + (member * layout_.value_width + column) / STRIP_WIDTH * layout_.strip_rows;
  }

  float* state_in(Index page, Index head) const {
    const StateCaches& caches = net_.caches;
    const Index block = (page * caches.num_value_heads + head) * caches.num_layers + net_.layer;
    return caches.states + block * caches.key_dim * caches.value_dim;
  }

  // Returns the same member's state in the task that follows this one, or in the first task.
  const float* next_state_in(Index member) const {
    const Index seq = (seq_ + 1) % net_.metadata.num_seqs;
    const Index key_head = (key_head_ + (seq == 0)) % net_.caches.num_key_heads;
    return state_in(pages_of(net_.metadata, seq)[0], key_head * layout_.group_size + member);
  }

  T* conv_inputs_in(Index page) const {
    const StateCaches& caches = net_.caches;
    const Index block = (page * caches.num_key_heads + key_head_) * caches.num_layers + net_.layer;
    return static_cast<T*>(caches.conv_inputs) + block * layout_.history * layout_.head_channels;
  }

  Index history_bytes() const { return layout_.history * layout_.head_channels * sizeof(T); }

  // Calls body(row of a strip, the same values in the page, how many the page's row has left), in
  // the order of the page's memory.
  template <class Body>
  INLINE void for_each_strip_row(Index page, const Body& body) const {
    const Index key_dim = layout_.key_dim, value_dim = layout_.value_dim;
    const Index strip_rows = layout_.strip_rows;
    for (Index member = 0; member < layout_.group_size; ++member) {
      StripRow* const strips = strip_at(member, 0);
      float* const state = state_in(page, value_head(member));
      for (Index i = 0; i < key_dim; ++i) {
        StripRow* row = strips + i;
        for (Index column = 0; column < value_dim; column += STRIP_WIDTH, row += strip_rows)
          body(*row, state + i * value_dim + column, value_dim - column);
      }
    }
  }

  void clear_state() const {
    __builtin_memset(states_, 0, layout_.queries * sizeof(float));
    __builtin_memset(window_, 0, history_bytes());
  }

  void load_state(Index page) const {
    for_each_strip_row(page, [](StripRow& row, const float* from, Index count) {
      row.left = load(from, count);
      row.right = load(from + LANES, count - LANES);
    });
    __builtin_memcpy(window_, conv_inputs_in(page), history_bytes());
  }

  void save_state(Index page) const {
    for_each_strip_row(page, [](const StripRow& row, float* to, Index count) {
      store(to, row.left, count);
      store(to + LANES, row.right, count - LANES);
    });
    __builtin_memcpy(conv_inputs_in(page), window_, history_bytes());
  }

  void run_block(const DeltaNetInputs<T>& inputs, Span block, T* out) const {
    const Index count = block.end - block.begin;
    convolve(inputs, block, q_channels(), queries_, layout_.key_width);
    convolve(inputs, block, k_channels(), keys_, layout_.key_width);
    for (Index token = 0; token < count; ++token) {
      l2_normalize(queries_ + token * layout_.key_width, 1 / __builtin_sqrtf(layout_.key_dim));
      l2_normalize(keys_ + token * layout_.key_width, 1);
    }
    for (Index member = 0; member < layout_.group_size; ++member) {
      convolve(inputs, block, v_channels(member), values_, layout_.value_width);
      apply_delta_rule(inputs, block, member);
      if (out) store_outputs(inputs, block, member, out);
    }
    __builtin_memmove(window_, window_ + count * layout_.head_channels, history_bytes());
  }

  // Appends some channels of a block to the window, and writes silu of their convolution to rows
  // of `width`, which are padded with zeros.
  void convolve(const DeltaNetInputs<T>& inputs, Span block, Channels channels, float* out,
                Index width) const {
    const Index history = layout_.history;
    const Index window_stride = layout_.head_channels, weight_stride = layout_.channels;
    const float* weights = net_.rule.conv_weight + channels.in_layer;
    T* taps = window_ + channels.in_head;
    for (Index token = block.begin; token < block.end; ++token) {
      const T* input = inputs.qkv + token * inputs.qkv_stride + channels.in_layer;
      __builtin_memcpy(taps + history * window_stride, input, channels.count * sizeof(T));
      for (Index i = 0; i < width; i += LANES) {
        const Index count = channels.count - i;
        Vec sum = {};
        for (Index tap = 0; tap <= history; ++tap) {
          const Vec weight = load(weights + tap * weight_stride + i, count);
          sum = madd(load(taps + tap * window_stride + i, count), weight, sum);
        }
        store(out + i, silu(sum));
      }
      taps += window_stride;
      out += width;
    }
  }

  INLINE void l2_normalize(float* x, float length) const {
    const Index width = layout_.key_width;
    Vec squares = {};
    for (Index i = 0; i < width; i += LANES) squares = madd(load(x + i), load(x + i), squares);
    const float scale = length / __builtin_sqrtf(sum_of(squares) + net_.rule.l2_norm_eps);
    for (Index i = 0; i < width; i += LANES) store(x + i, load(x + i) * scale);
  }

  // Takes one value head's state through a block, and replaces each token's v with its S^T q.
  void apply_delta_rule(const DeltaNetInputs<T>& inputs, Span block, Index member) const {
    const Index count = block.end - block.begin, head = value_head(member);
    const Index key_dim = layout_.key_dim, key_width = layout_.key_width;
    const DeltaRule& rule = net_.rule;
    float betas[BLOCK_TOKENS], decays[BLOCK_TOKENS];
    for (Index token = 0; token < count; ++token) {
      const T* b = inputs.ba + (block.begin + token) * inputs.ba_stride + head;
      const T* a = b + net_.caches.num_value_heads;
      betas[token] = sigmoid(load(b, 1))[0];
      decays[token] = decay_of(load(a, 1)[0] + rule.dt_bias[head], rule.decay_rates[head]);
    }

    // The last block spreads the prefetch over its passes. Before that, it stands still.
    Prefetcher ahead = {reinterpret_cast<const char*>(next_state_in(member)), 0};
    if (block.end == inputs.num_tokens) ahead.stride = ceil_div(sizeof(StripRow), count + 1);
    for (Index column = 0; column < layout_.value_dim; column += STRIP_WIDTH) {
      StripRow* strip = strip_at(member, column);
      StripRow recalled = recall(strip, key_dim, keys_, ahead);
      for (Index token = 0; token < count; ++token) {
        const float *q = queries_ + token * key_width, *k = keys_ + token * key_width;
        const float* next_k = token + 1 < count ? k + key_width : k;
        float* v = values_ + token * layout_.value_width + column;
        const Vec decay = splat(decays[token]);
        const StripRow u = {(load(v) - recalled.left * decay) * betas[token],
                            (load(v + LANES) - recalled.right * decay) * betas[token]};
        StripRow output;
        update_strip(strip, key_dim, decay, u, q, k, next_k, output, recalled, ahead);
        store(v, output.left);
        store(v + LANES, output.right);
      }
    }
  }

  // Returns exp(-rate * softplus(x)). In doubles, C libraries differ too little to change a float.
  static float decay_of(double x, double rate) {
    const double softplus = max(0.0, x) + __builtin_log1p(__builtin_exp(-__builtin_fabs(x)));
    return __builtin_exp(-rate * softplus);
  }

  void store_outputs(const DeltaNetInputs<T>& inputs, Span block, Index member, T* out) const {
    const Index dim = layout_.value_dim, column = value_head(member) * dim;
    for (Index token = block.begin; token < block.end; ++token) {
      const float* output = values_ + (token - block.begin) * layout_.value_width;
      const NormedRow<T, float> normed(output, dim, net_.rule.norm);
      const T* z = inputs.qkv + token * inputs.qkv_stride + layout_.channels + column;
      T* to = out + token * net_.caches.num_value_heads * dim + column;
      for (Index i = 0; i < dim; i += LANES)
        store(to + i, normed.at(i, dim - i) * silu(load(z + i, dim - i)), dim - i);
    }
  }

  const DeltaNetLayer& net_;
  const DeltaNetLayout& layout_;
  const Index seq_, key_head_;
  StripRow* const states_;  // [member, strip, strip_rows]
  float* const queries_;    // [token of the block, key_width]
  float* const keys_;       // the same
  float* const values_;     // [token of the block, value_width], of one member at a time
  T* const window_;         // [history + token of the block, channel of the key head]
};

// Calls body(task, seq, key_head) for each key head of each sequence.
template <class T, class Body>
void for_each_delta_net_task(const DeltaNetLayer& net, const DeltaNetLayout& layout, Pool& pool,
                             const Body& body) {
  const Index num_seqs = net.metadata.num_seqs;
  const Index scratch_bytes = pool.threads() * layout.floats * sizeof(float);
  float* scratch = static_cast<float*>(pool.scratch(scratch_bytes));
  // Each thread's run of tasks has a share of every sequence, since their lengths may differ.
  parallel(pool, net.caches.num_key_heads * num_seqs, [&](Index task, int thread) {
    const Index key_head = task / num_seqs, seq = task % num_seqs;
    body(DeltaNetTask<T>(net, layout, seq, key_head, scratch + thread * layout.floats), seq,
         key_head);
  });
}

// Returns a sequence's pending inputs, as [token, channel + 2 * value head].
template <class T>
INLINE T* pending_inputs_of(const DeltaNetLayer& net, Index seq, Index width) {
  const StateCaches& caches = net.caches;
  const Index block = net.metadata.request_slots[seq] * caches.num_layers + net.layer;
  return static_cast<T*>(caches.pending_inputs) + block * caches.max_pending_tokens * width;
}

template <class T>
void save_pending_inputs(const DeltaNetInputs<T>& inputs, Index channels, T* to) {
  for (Index token = 0; token < inputs.num_tokens; ++token, to += channels + inputs.ba_stride) {
    __builtin_memcpy(to, inputs.qkv + token * inputs.qkv_stride, channels * sizeof(T));
    __builtin_memcpy(to + channels, inputs.ba + token * inputs.ba_stride,
                     inputs.ba_stride * sizeof(T));
  }
}

template <class T>
void gated_delta_rule(const GatedDeltaRule& op, Pool& pool) {
  const DeltaNetLayer& net = op.net;
  const DeltaNetLayout layout(net.caches);
  const Index out_width = net.caches.num_value_heads * layout.value_dim;
  const Index qkvz_width = layout.channels + out_width, ba_width = 2 * net.caches.num_value_heads;
  const auto run = [&](const DeltaNetTask<T>& task, Index seq, Index key_head) {
    const Index start = net.metadata.query_start_loc[seq];
    const DeltaNetInputs<T> inputs = {static_cast<const T*>(op.qkvz) + start * qkvz_width,
                                      static_cast<const T*>(op.ba) + start * ba_width, qkvz_width,
                                      ba_width, net.metadata.query_start_loc[seq + 1] - start};
    if (net.has_drafts[seq] && key_head == 0) {
      T* pending = pending_inputs_of<T>(net, seq, layout.channels + ba_width);
      save_pending_inputs(inputs, layout.channels, pending);
    }
    task.run(inputs, !net.has_drafts[seq], static_cast<T*>(op.out) + start * out_width);
  };
  for_each_delta_net_task<T>(net, layout, pool, run);
}

template <class T>
void apply_pending_inputs(const ApplyPendingInputs& op, Pool& pool) {
  const DeltaNetLayer& net = op.net;
  const DeltaNetLayout layout(net.caches);
  const Index width = layout.channels + 2 * net.caches.num_value_heads;
  const auto run = [&](const DeltaNetTask<T>& task, Index seq, Index) {
    if (!net.has_drafts[seq]) return;
    const T* pending = pending_inputs_of<T>(net, seq, width);
    task.run({pending, pending + layout.channels, width, width, op.num_tokens[seq]}, true, nullptr);
  };
  for_each_delta_net_task<T>(net, layout, pool, run);
}

}  // namespace
}  // namespace splitflash
