// Bare loops that read memory or multiply, whose times give the floors of the other ops.
#pragma once

#include "linear.h"

namespace splitflash {
namespace {

constexpr Index PROBE_TASK = 1 << 20;

// Reads memory in the pattern in which a product reads its weights.
INLINE Vec read_all(const char* from, Index bytes) {
  Words seen = {};
  for (Index i = 0; i < bytes / STREAMS; i += CACHE_LINE)
    for (Index stream = 0; stream < STREAMS; ++stream) {
      const char* line = from + stream * (bytes / STREAMS) + i;
      __builtin_prefetch(line + PREFETCH_BYTES);
      seen |= read<Words>(line);
    }
  return (Vec)seen;
}

// Multiplies and adds with the fastest instruction that products of T use.
template <class T>
INLINE Vec multiply_and_add(Index operations) {
  constexpr int CHAINS = 2 * TILE_ROWS;
  constexpr bool PAIRS = IS_BFLOAT16<Operand<T>>;
  Vec sums[CHAINS], factor = splat(1.0f / operations);
  for (int i = 0; i < CHAINS; ++i) sums[i] = splat(i);
  for (Index done = 0; done < operations; done += 2 * CHAINS * LANES * (1 + PAIRS)) {
#pragma GCC unroll 32
    for (Vec& sum : sums) {
      if constexpr (PAIRS) sum = dot_pairs((Words)factor, (Words)factor, sum);
      else sum = madd(factor, factor, sum);
    }
  }
  for (const Vec& sum : sums) factor += sum;
  return factor;
}

// Multiplies and adds bytes with the instructions that integer products use.
template <bool BY_INSTRUCTION>
INLINE Vec add_dots(Index operations) {
  constexpr int CHAINS = 12;
  Ints sums[CHAINS] = {};
  Words bytes[CHAINS] = {};
  for (Index done = 0; done < operations; done += 8 * CHAINS * LANES) {
    if constexpr (!BY_INSTRUCTION) asm volatile("" : "+m"(bytes));  // or products would be reused
#pragma GCC unroll 12
    for (int i = 0; i < CHAINS; ++i) {
      if constexpr (BY_INSTRUCTION) add_dots_by_instruction(sums[i], bytes[i], bytes[i]);
      else add_dots_of_small(sums[i], bytes[i], bytes[i]);
    }
  }
  Ints total = {};
#pragma GCC unroll 12
  for (const Ints& sum : sums) total += sum;
  return (Vec)total;
}

template <class T>
INLINE Vec probe_task(const Probe& op, Index task) {
  const char* memory = static_cast<const char*>(op.memory);
  if (memory) return read_all(memory + task * PROBE_TASK, PROBE_TASK);
  if (op.arithmetic == FLOATS) return multiply_and_add<T>(PROBE_TASK);
  if (op.arithmetic == INTEGERS) return add_dots<false>(PROBE_TASK);
  return add_dots<HAS_DOT_INSTRUCTION>(PROBE_TASK);
}

template <class T>
void probe(const Probe& op, Pool& pool) {
  parallel(pool, op.amount / PROBE_TASK, [&](Index task, int) {
    [[maybe_unused]] volatile float kept = sum_of(probe_task<T>(op, task));
  });
}

}  // namespace
}  // namespace splitflash
