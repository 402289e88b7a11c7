// The arguments of each op, in the order in which Python passes them, and the table of functions
// that each instruction-set level fills in. A `void*` points to values of the op's dtype.
#pragma once

#include <cstdint>

namespace splitflash {

using Index = std::int64_t;

class Pool;

enum Dtype { FLOAT32, BFLOAT16, FLOAT16, DTYPES };

// A packed weight's inputs are padded with zeros to a multiple of this.
constexpr Index DEPTH_STEP = 16;

struct Norm {
  const void* weight;  // null for no norm
  float eps;
};

// A word of a compact matrix that its codes cannot give.
struct Patch {
  std::uint32_t place, word;
};

struct Matrix {
  void* panels;       // see panel.h
  const float* bias;  // [panel, column], or null
  Index inputs, outputs;
  Index gated;  // every field has eight bytes, so that Python can write an array of these
  // These three are null, unless it is compact (see compact.h).
  const std::uint8_t* high_bytes;  // by code, repeated to fill a vector
  const Patch* patches;            // by place. The last lies past the matrix.
  const Index* first_patches;      // [panel]
  const float* scales;             // [panel, column]. Null, unless it is coarse or quantized.
  Index bits;                      // 0, unless it is quantized (see quantized.h)
  const void* group_scales;        // or null
  Index group;
};

struct Cache {
  void* data;  // [page, kv_head, layer, k/v, token, dim]
  Index pages, kv_heads, layers, page_size, head_dim;
};

struct Batch {
  const Index *query_starts, *lengths, *first_visible, *slots, *table, *positions, *rows;
  Index sequences, tokens, table_slots, table_width;
};

struct Embed {
  Matrix matrix;
  const Index* tokens;
  Index rows;
  void* out;
};

struct Normalize {
  Norm norm;
  const void* x;
  Index rows, width;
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
  // If given, row r goes to row places[r] of out, and comes from row places[r] / sharing of x.
  const Index* places = nullptr;
  Index sharing = 1;
};

struct Route {
  const float *logits, *bias;  // [token, expert], and [expert] or null
  Index tokens, experts, chosen, groups, groups_chosen;
  bool normalized;
  float scale;
  Index* ids;  // [token, choice], as the shares are
  float* shares;
};

// Row p of out is row p / sharing of x, times the matrix ids[p]. If there is none, it is left alone.
struct Grouped {
  const Matrix* matrices;
  Index experts;
  const Index* ids;
  Index places, sharing;
  const void* x;
  void* out;
  Index* order;  // scratch, [place]
};

struct RopeStore {
  Cache cache;
  Batch batch;
  Index layer;
  Norm q_norm, k_norm;
  const float* angles;  // [position, rotated]
  Index max_positions, rotated;
  const void* qkv;
  Index qkv_stride, heads;
  void* q;
};

struct Attention {
  Cache cache;
  Batch batch;
  Index layer;
  const void* q;
  Index heads;
  bool causal;
  Index window;  // longer than any sequence, for none
  void* out;
};

// Copies x into `width` of the `out_width` columns that start at `out`.
struct Place {
  const void* x;
  Index rows, width, out_width;
  void* out;
};

// With `states`, out is [token, width]. Without, it is [sequence, width], and nothing is kept.
struct Keep {
  Cache cache;
  Batch batch;
  const void* states;
  Index width;
  void* out;
};

struct Complete {
  const float* scores;
  const void* x;
  const Index *slots, *ids;  // [sequence], and [slot, place]
  const void* weights;       // [slot, place, width]
  Index rows, sequences, slot_count, places, width, common, vocab_size;
  float unlisted;
  float* out;
};

struct Peak {
  const float* scores;
  Index rows, vocab_size;
  float* out;
};

struct Truncate {
  float* scores;
  Index rows, vocab_size;
  const Index* top_k;
  const float* top_p;
};

struct Draw {
  const float* scores;
  Index sequences, width, vocab_size;
  const Index *seeds, *counters;
  Index first_slot;
  const std::uint8_t* noisy;
  Index* out;
};

struct Probe {
  const void* memory;  // or null, to multiply and add
  Index amount;        // of bytes, or of floating-point operations
};

template <class Op>
using Kernel = void (*)(const Op&, Pool&);

struct Kernels {
  Kernel<Embed> embed;
  Kernel<Normalize> normalize;
  Kernel<Linear> linear;
  Kernel<RopeStore> rope_store;
  Kernel<Attention> attention;
  Kernel<Place> place;
  Kernel<Keep> keep;
  Kernel<Complete> complete;
  Kernel<Peak> peak;
  Kernel<Truncate> truncate;
  Kernel<Draw> draw;
  Kernel<Probe> probe;
  Kernel<Route> route;
  Kernel<Grouped> grouped;
};

struct Level {
  const char* name;
  int lanes;
  Kernels kernels[DTYPES];
};

// Each is level.cpp, compiled with other flags. Only `plain` exists on every processor.
extern const Level avx512_bf16, avx512, avx2, plain;

}  // namespace splitflash
