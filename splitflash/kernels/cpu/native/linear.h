// `linear` multiplies by a packed weight, and `embed` looks rows up in one.
#pragma once

#include "float_product.h"
#include "integer_product.h"
#include "small_floats.h"

namespace splitflash {
namespace {

template <class T>
constexpr bool MAY_BE_COMPACT = IS_BFLOAT16<T> && HAS_LOOK_UP;

// Calls body with a null pointer to a quantized matrix's kind of panel.
template <class Body>
INLINE void with_quantized_panel(const Matrix& matrix, const Body& body) {
  if (matrix.format == INT8) body(static_cast<IntegerPanel<8>*>(nullptr));
  else if (matrix.format == INT4) body(static_cast<IntegerPanel<4>*>(nullptr));
  else if (matrix.format == MXFP4) body(static_cast<SmallFloatPanel<4, E8M0_SCALES>*>(nullptr));
  else if (matrix.format == NVFP4) body(static_cast<SmallFloatPanel<4, E4M3_SCALES>*>(nullptr));
  else if (matrix.group) body(static_cast<SmallFloatPanel<8, FLOAT_SCALES>*>(nullptr));
  else body(static_cast<SmallFloatPanel<8, NO_SCALES>*>(nullptr));
}

template <class T>
void linear(const Linear& op, Pool& pool) {
  if (op.rows == 0) return;
  if (op.matrix.arithmetic != FLOATS) return integer_product<T>(op, pool);
  if (op.matrix.format)
    return with_quantized_panel(op.matrix, [&](auto* kind) {
      FloatProduct<T, std::remove_pointer_t<decltype(kind)>>(op, pool).run();
    });
  if constexpr (MAY_BE_COMPACT<T>)
    if (op.matrix.patches) return FloatProduct<T, CompactPanel>(op, pool).run();
  FloatProduct<T, Panel<T>>(op, pool).run();
}

template <class T>
void embed(const Embed& op, Pool& pool) {
  const Index width = op.matrix.inputs;
  parallel_rows(pool, op.rows, [&](Index row) {
    const Index index = op.token_ids[row] / PANEL_WIDTH, column = op.token_ids[row] % PANEL_WIDTH;
    T* out = static_cast<T*>(op.out) + row * width;
    if (op.matrix.format)
      return with_quantized_panel(op.matrix, [&](auto* kind) {
        panel_of<std::remove_pointer_t<decltype(kind)>>(op.matrix, index)
            .copy_column(column, op.matrix.factors[op.token_ids[row]], out, width);
      });
    if constexpr (MAY_BE_COMPACT<T>)
      if (op.matrix.patches)
        return panel_of<CompactPanel>(op.matrix, index).copy_column(column, out, width);
    const auto panel = panel_of<Panel<T>>(op.matrix, index);
    for (Index i = 0; i < width; ++i) out[i] = *panel.at(i, column);
  });
}

}  // namespace
}  // namespace splitflash
