// The arguments of each op, in the order in which Python passes them, and the table of functions
// that each instruction-set level fills in. A `void*` points to values of the op's dtype.
// kernels/interface/ states the ops' contracts, under the same names.
#pragma once

#include <cstdint>

namespace splitflash {

using Index = std::int64_t;

class Pool;

enum Dtype { FLOAT32, BFLOAT16, FLOAT16, DTYPES };

// A packed weight's inputs are padded with zeros to a multiple of this.
constexpr Index DEPTH_STEP = 16;
// Those of an integer weight are padded to whole blocks. No block lies in two groups.
constexpr Index BLOCK_STEPS = 32;

struct Norm {
  const void* weight;  // null for no norm
  float eps;
  bool is_centred, scales_input;
};

enum Activation : Index { NOT_GATED, SILU, GELU_TANH, CLAMPED_SILU };

enum WeightFormat : Index { NOT_QUANTIZED, FP8, NVFP4, MXFP4, INT8, INT4 };

// Says how a matrix is multiplied. The two ways to multiply integers give the same bits.
enum Arithmetic : Index { FLOATS, INTEGERS, INTEGERS_BY_DOT_INSTRUCTION };

// A patch holds a word of a compact matrix that the matrix's codes cannot express.
struct Patch {
  std::uint32_t place, word;
};

// Every field has eight bytes, so that Python can write an array of these as an int64 tensor.
struct Matrix {
  void* panels;       // see panel.h
  const float* bias;  // [panel, column], or null
  Index inputs, outputs;
  Activation activation;
  // The next three are null unless the matrix is compact (see compact.h).
  const std::uint8_t* high_bytes;  // by code, repeated to fill a vector
  const Patch* patches;            // sorted by place. The last lies past the matrix.
  const Index* first_patches;      // [panel]
  // The rest are zero unless it is quantized (see small_floats.h and integer.h).
  WeightFormat format;
  const float* factors;             // [panel, column]
  const void* group_scales;         // or null
  Index group;                      // the number of inputs that share a group scale
  const std::uint8_t* zero_points;  // or null
  Index has_float16_scales, is_rotated;
  Arithmetic arithmetic;
};

struct KVCache {
  void* data;  // [page, kv_head, layer, k/v, token, dim]
  Index num_pages, num_kv_heads, num_layers, page_size, head_dim;
};

// This cache holds one vector for each token, cut into equal parts.
struct PerTokenCache {
  void* data;  // [page, part, token, dim]
  Index num_pages, num_parts, page_size, part_dim;
};

struct StateCaches {
  void* conv_inputs;  // [page, key head, layer, tap - 1, channel of the key head]
  Index num_key_heads, num_taps;
  void* pending_inputs;  // [request slot, layer, token, channel + 2 * value head]
  Index num_request_slots, max_pending_tokens;
  float* states;  // [page, value head, layer, key_dim, value_dim]
  Index num_pages, num_value_heads, num_layers, key_dim, value_dim;
};

struct AttentionMetadata {
  const Index* query_start_loc;  // [sequence + 1]
  const Index* seq_lens;         // [sequence]
  const Index* first_visible;    // [sequence]
  const Index* request_slots;    // [sequence]
  const Index* block_table;      // [num_request_slots, max_pages_per_seq]
  const Index* positions;        // [token]
  const Index* slot_mapping;     // [token]
  Index num_seqs, num_tokens, num_request_slots, max_pages_per_seq;
};

struct Embed {
  Matrix matrix;
  const Index* token_ids;
  Index rows;
  void* out;
};

struct Normalize {
  Norm norm;
  const void* x;
  Index rows, width;
  void* out;
};

struct AddResidual {
  Norm norm;
  const void *x, *residual;                        // [row, width]
  const float *residual_weights, *branch_weights;  // [width], or both null
  Index rows, width;
  void* out;
};

struct Scale {
  const void* x;
  Index count;
  float factor, soft_cap;  // a cap of 0 is none
  void* out;
};

struct Linear {
  Matrix matrix;
  Norm norm;
  const void* x;
  const void* residual;  // or null
  Index rows;
  void* out;
  bool float_out;
  // With `out_rows`, row r of the product is written to row out_rows[r] of out, and is computed
  // from row out_rows[r] / fan_out of x.
  const Index* out_rows = nullptr;
  Index fan_out = 1;
};

struct SigmoidGate {
  const void* x;         // [row, width]
  const void* gate;      // [row, gate_width], where gate_width is width or 1
  const void* residual;  // [row, width], or null
  Index rows, width, gate_width;
  void* out;
};

struct Route {
  const float* logits;         // [token, expert]
  const float* bias;           // [expert], or null
  const float* expert_scales;  // [expert], or null
  Index num_tokens, num_experts, top_k, num_groups, num_groups_chosen;
  bool normalized;
  float scale;
  Index* expert_ids;  // [token, choice]
  float* weights;     // [token, choice]
};

// A row is one choice of one token.
struct Experts {
  const Matrix *gate_up, *down;  // [local expert]
  Index first_expert, num_experts;
  Norm output_norm;
  const void* x;            // [token, input]
  const Index* expert_ids;  // [row]
  const float* weights;     // [row]
  Index num_tokens, top_k;
  Index* expert_rows;  // scratch, [row]
  void* activations;   // scratch, [row, intermediate]
  void* outputs;       // scratch, [row, output]
  void* out;           // [token, output]
};

// Each token's row holds Q, K and V.
struct QKV {
  const void* data;
  Index num_tokens, width, q_width, k_width;
};

struct QKMeanSquares {
  QKV qkv;
  float* out;  // [token, 2]
};

struct NormQK {
  QKV qkv;
  const float* mean_squares;  // [token, 2]
  Norm q_norm, k_norm;
  void* out;
};

struct RopeStore {
  KVCache cache;
  AttentionMetadata metadata;
  Index layer;
  Norm q_norm, k_norm, v_norm;
  const float* cos_sin;  // [position, rotary_dim]
  Index max_positions, rotary_dim;
  const void* qkv;
  Index qkv_stride, num_heads;
  void* q;
};

struct Attention {
  KVCache cache;
  AttentionMetadata metadata;
  Index layer;
  const void* q;
  Index num_heads;
  bool causal;
  Index window;  // Attention without a window passes one that is longer than any sequence.
  float scale;   // 0 stands for the default
  const float* sinks;  // [head], or null
  void* out;
};

struct DeltaRule {
  const float* conv_weight;  // [tap, channel]
  const float* decay_rates;  // [value head]
  const float* dt_bias;      // [value head]
  Norm norm;
  float l2_norm_eps;
};

// Both ops of a gated delta net start with these fields.
struct DeltaNetLayer {
  StateCaches caches;
  AttentionMetadata metadata;
  const std::uint8_t* has_drafts;  // [sequence]
  DeltaRule rule;
  Index layer;
};

struct GatedDeltaRule {
  DeltaNetLayer net;
  const void* qkvz;  // [token, channel + value head * value_dim]
  const void* ba;    // [token, 2 * value head]
  void* out;         // [token, value head * value_dim]
};

struct ApplyPendingInputs {
  DeltaNetLayer net;
  const Index* num_tokens;  // [sequence]
};

// Copies x, [rows, width], into a matrix whose rows are `out_width` apart, starting at `out`.
struct CopyColumns {
  const void* x;
  Index rows, width, out_width;
  void* out;
};

struct StoreHiddenStates {
  PerTokenCache cache;
  AttentionMetadata metadata;
  const void* states;  // [token, width]
  Index width;
  void* out;  // [token, width]
};

struct LoadHiddenStates {
  PerTokenCache cache;
  AttentionMetadata metadata;
  Index width;
  void* out;  // [sequence, width]
};

struct ShortlistLogits {
  const float* common_logits;  // [row, num_common]
  const void* x;               // [row, width]
  const Index* request_slots;  // [sequence]
  const Index* token_ids;      // [request slot, entry]
  const void* weights;         // [request slot, entry, width]
  Index rows, num_seqs, num_request_slots, num_entries, width, num_common, vocab_size;
  float unlisted;
  float* out;  // [row, vocab]
};

struct PeakProbability {
  const float* scores;
  Index rows, vocab_size;
  float* out;
};

struct ConvolveBlocks {
  const void* x;         // [token, width]
  const void* residual;  // [token, width], or null
  const float* base;     // [offset, width]
  const float* dynamic;  // [token, offset, group], with the tokens `dynamic_stride` apart
  Index num_tokens, block_size, width, kernel_size, num_groups, dynamic_stride;
  void* out;
};

struct TopLogits {
  const float* logits;
  Index rows, vocab_size, count;
  float* out_logits;  // [row, count]
  Index* out_ids;     // [row, count]
};

struct TopKTopP {
  float* scores;
  Index rows, vocab_size;
  const Index* top_k;
  const float* top_p;
};

struct Sample {
  const float* scores;  // [sequence, draft position, vocab]
  Index num_seqs, num_positions, vocab_size;
  const Index *seeds, *counters;
  Index first_draft_position;
  const std::uint8_t* noisy;
  Index* out;
};

struct ConstraintState {
  Index num_request_slots, max_masks;
  const std::uint8_t* is_constrained;  // [request slot]
  const std::int32_t* token_states;    // [request slot, vocab]
  const float* penalties;              // [request slot, 3]
  const std::uint8_t* has_bias;
  const float* biases;  // [request slot, vocab]
  const Index *min_lengths, *num_masks;
  const std::uint32_t* masks;  // [request slot, draft position, word]
};

struct ApplyConstraints {
  ConstraintState state;
  float* logits;  // [sequence, draft position, vocab]
  Index num_seqs, num_positions, vocab_size;
  const Index *request_slots, *first_positions;
  const Index* draft_ids;  // [sequence, num_drafts]
  Index num_drafts;
};

struct GatherLogprobs {
  const float* logits;  // [sequence, draft position, vocab]
  Index num_seqs, num_positions, vocab_size;
  const Index *token_ids, *num_tokens, *num_top;
  Index max_top;
  float* values;  // [sequence, draft position], as `ranks` is
  Index* ranks;
  Index* top_ids;  // [sequence, draft position, max_top], as `top_values` is
  float* top_values;
};

struct Probe {
  const void* memory;  // or null, to multiply and add
  Index amount;        // of bytes, or of arithmetic operations
  Arithmetic arithmetic;
};

template <class Op>
using Kernel = void (*)(const Op&, Pool&);

struct Kernels {
  Kernel<Embed> embed;
  Kernel<Normalize> normalize;
  Kernel<AddResidual> add_residual;
  Kernel<Scale> scale;
  Kernel<Linear> linear;
  Kernel<SigmoidGate> sigmoid_gate;
  Kernel<QKMeanSquares> qk_mean_squares;
  Kernel<NormQK> norm_qk;
  Kernel<RopeStore> rope_store;
  Kernel<Attention> attention;
  Kernel<GatedDeltaRule> gated_delta_rule;
  Kernel<ApplyPendingInputs> apply_pending_inputs;
  Kernel<Route> route;
  Kernel<Experts> experts;
  Kernel<CopyColumns> copy_columns;
  Kernel<StoreHiddenStates> store_hidden_states;
  Kernel<LoadHiddenStates> load_hidden_states;
  Kernel<ShortlistLogits> shortlist_logits;
  Kernel<PeakProbability> peak_probability;
  Kernel<ConvolveBlocks> convolve_blocks;
  Kernel<TopLogits> top_logits;
  Kernel<TopKTopP> apply_top_k_top_p;
  Kernel<Sample> sample;
  Kernel<ApplyConstraints> apply_constraints;
  Kernel<GatherLogprobs> gather_logprobs;
  Kernel<Probe> probe;
};

struct Level {
  const char* name;
  int lanes;
  Kernels kernels[DTYPES];
};

// Each is level.cpp, compiled with other flags. Only `plain` exists on every processor.
extern const Level avx512_bf16, avx512, avx2, plain;

}  // namespace splitflash
