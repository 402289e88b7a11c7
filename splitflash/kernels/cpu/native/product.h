// What every product by a packed weight shares: its rows of x, its tasks and its results.
//
// A gated matrix's panel has LANES columns of the gate and then the same ones of the up
// projection, so the activation needs nothing from another panel.
#pragma once

#include "elementwise.h"
#include "panel.h"

namespace splitflash {
namespace {

// A task reads about this much of the weight. That is small enough that threads finish together,
// and large enough that claiming a task costs nothing.
constexpr Index TASK_BYTES = 32 << 10;
// Each stream is prefetched this far ahead, which covers the latency of memory.
constexpr Index PREFETCH_BYTES = 512;

INLINE Index panel_count(const Matrix& matrix) {
  return ceil_div(matrix.outputs, matrix.activation ? LANES : PANEL_WIDTH);
}

template <class P>
INLINE P panel_of(const Matrix& matrix, Index index) {
  return {matrix, index, panel_count(matrix), round_up(matrix.inputs, DEPTH_STEP)};
}

// Returns one of the product's rows of x, with the norm applied.
template <class T>
INLINE NormedRow<T> input_row(const Linear& op, Index row) {
  if (op.out_rows) row = op.out_rows[row] / op.fan_out;
  return {static_cast<const T*>(op.x) + row * op.matrix.inputs, op.matrix.inputs, op.norm};
}

// Calls body(part, panel, thread) for each panel, with each of several parts of the rows.
// A thread mostly stays with one part, which then stays in its cache.
template <class P, class Body>
INLINE void parallel_panels(Pool& pool, const Matrix& matrix, Index parts, const Body& body) {
  const Index panels = panel_count(matrix);
  const Index panel_bytes = ceil_div(matrix.inputs, RUN_STEPS) * P::RUN_BYTES;
  const Index task_panels = max<Index>(1, TASK_BYTES / panel_bytes);
  const Index part_tasks = ceil_div(panels, task_panels);
  parallel(pool, parts * part_tasks, [&](Index task, int thread) {
    const Index first = task % part_tasks * task_panels;
    for (Index panel = first; panel < min(first + task_panels, panels); ++panel)
      body(task / part_tasks, panel, thread);
  });
}

// Adds the residual to one vector of results, and stores those that lie within the row.
template <class T>
INLINE void store_vector(const Linear& op, Index row, Index column, Vec y) {
  const Index at = row * op.matrix.outputs + column, count = op.matrix.outputs - column;
  if (op.residual) y += load(static_cast<const T*>(op.residual) + at, count);
  if (op.float_out) store(static_cast<float*>(op.out) + at, y, count);
  else store(static_cast<T*>(op.out) + at, y, count);
}

// Applies factors, bias and gate to one row's sums for one panel, and stores the result.
template <class T>
INLINE void store_sums(const Linear& op, Index row, Index panel, const float* sums) {
  if (op.out_rows) row = op.out_rows[row];
  Vec left = load(sums), right = load(sums + LANES);
  if (const float* factors = op.matrix.factors) {
    left *= load(factors + panel * PANEL_WIDTH);
    right *= load(factors + panel * PANEL_WIDTH + LANES);
  }
  if (const float* bias = op.matrix.bias) {
    left += load(bias + panel * PANEL_WIDTH);
    right += load(bias + panel * PANEL_WIDTH + LANES);
  }
  if (const Activation activation = op.matrix.activation)
    return store_vector<T>(op, row, panel * LANES, activate(activation, left, right));
  store_vector<T>(op, row, panel * PANEL_WIDTH, left);
  store_vector<T>(op, row, panel * PANEL_WIDTH + LANES, right);
}

}  // namespace
}  // namespace splitflash
