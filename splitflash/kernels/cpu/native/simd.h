// Arithmetic on vectors of any width, and their way to and from memory in each dtype.
//
// The compiler may not fuse or reorder anything here (-ffp-contract=off), so an expression rounds
// alike wherever it is inlined.
#pragma once

#include <type_traits>
#include <utility>

#include "isa.h"
#include "ops.h"

namespace splitflash {
namespace {

enum class BFloat16 : std::uint16_t {};
enum class Float16 : std::uint16_t {};

template <class T>
constexpr bool IS_BFLOAT16 = std::is_same_v<T, BFloat16>;

constexpr float INFINITE = __builtin_inff();
constexpr float LOG2_E = 1.44269504f;
constexpr Index CACHE_LINE = 64;

// This works on scalars and on vectors. If either is NaN, the result is b.
template <class V>
INLINE V min(V a, V b) {
  return a < b ? a : b;
}

template <class V>
INLINE V max(V a, V b) {
  return a > b ? a : b;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Span {
  Index begin, end;

  bool empty() const { return begin >= end; }
  Span operator&(Span other) const { return {max(begin, other.begin), min(end, other.end)}; }
  Span operator-(Index origin) const { return {begin - origin, end - origin}; }
};

using EachLane = std::make_integer_sequence<int, LANES>;

template <int... LANE>
constexpr Ints numbered(std::integer_sequence<int, LANE...>) {
  return Ints{LANE...};
}

constexpr Ints LANE_NUMBERS = numbered(EachLane{});

INLINE Vec splat(float x) { return x - Vec{}; }  // adding would cost an instruction, for -0

template <class V>
INLINE V read(const void* from) {
  V value;
  __builtin_memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
INLINE void write(void* to, V value) {
  __builtin_memcpy(to, &value, sizeof value);
}

// These two go by way of 16 bits, since GCC would otherwise move each lane on its own.
INLINE LaneBytes low_byte_of_each(Words x) {
  return __builtin_convertvector(__builtin_convertvector(x, Shorts), LaneBytes);
}
INLINE Words widen(LaneBytes x) { return widen(__builtin_convertvector(x, Shorts)); }

// Returns the nearest bfloat16, ties to even, in the high half of each word.
INLINE Words round_to_bfloat16(Vec x) {
  const Words bits = (Words)x;
  return (x == x ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) & 0xffff0000;
}

INLINE Vec load(const float* from) { return read<Vec>(from); }
INLINE Vec load(const BFloat16* from) { return (Vec)(widen(read<Shorts>(from)) << 16); }
INLINE Vec load(const Float16* from) { return from_float16(read<Shorts>(from)); }

// These widen every other one of 2 * LANES bfloat16, which is cheaper than consecutive ones.
INLINE Vec evens(Words pairs) { return (Vec)(pairs << 16); }
INLINE Vec odds(Words pairs) { return (Vec)(pairs & 0xffff0000); }
INLINE Vec evens(const BFloat16* from) { return evens(read<Words>(from)); }
INLINE Vec odds(const BFloat16* from) { return odds(read<Words>(from)); }

INLINE void store(float* to, Vec x) { write(to, x); }
INLINE void store(Float16* to, Vec x) { write(to, to_float16(x)); }
INLINE void store(BFloat16* to, Vec x) {
  write(to, __builtin_convertvector(round_to_bfloat16(x) >> 16, Shorts));
}

// These two touch at most `count` values, which may be none. Other lanes load as zero.
template <class T>
INLINE Vec load(const T* from, Index count) {
  if (__builtin_expect(count >= LANES, true)) return load(from);
  T padded[LANES] = {};
  if (count > 0) __builtin_memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

template <class T>
INLINE void store(T* to, Vec x, Index count) {
  if (__builtin_expect(count >= LANES, true)) return store(to, x);
  T padded[LANES];
  store(padded, x);
  if (count > 0) __builtin_memcpy(to, padded, count * sizeof(T));
}

// Loads at most `count` scores. The other lanes are -inf.
INLINE Vec load_scores(const float* from, Index count) {
  if (__builtin_expect(count >= LANES, true)) return load(from);
  return LANE_NUMBERS < static_cast<int>(count) ? load(from, count) : splat(-INFINITE);
}

// Returns what storing as T and loading again would give.
template <class T>
INLINE Vec rounded(Vec x) {
  if constexpr (IS_BFLOAT16<T>) return (Vec)round_to_bfloat16(x);
  else if constexpr (std::is_same_v<T, Float16>) return from_float16(to_float16(x));
  else return x;
}

template <int SPAN = LANES / 2, class Combine, int... LANE>
INLINE float reduce(Vec x, Combine combine, std::integer_sequence<int, LANE...> lanes) {
  if constexpr (SPAN == 0) return x[0];
  else return reduce<SPAN / 2>(combine(x, shuffle<(LANE ^ SPAN)...>(x, x)), combine, lanes);
}

INLINE float sum_of(Vec x) {
  return reduce(
      x, [](Vec a, Vec b) { return a + b; }, EachLane{});
}
INLINE float min_of(Vec x) {
  return reduce(
      x, [](Vec a, Vec b) { return min(a, b); }, EachLane{});
}
INLINE float max_of(Vec x) {
  return reduce(
      x, [](Vec a, Vec b) { return max(a, b); }, EachLane{});
}

// Transposes a square by swapping its off-diagonal blocks, at every size of block.
template <int SPAN = LANES / 2, int... LANE>
INLINE void transpose(Vec (&rows)[LANES], std::integer_sequence<int, LANE...> lanes) {
#pragma GCC unroll 16
  for (int i = 0; i < LANES; ++i) {
    if (i & SPAN) continue;
    const Vec a = rows[i], b = rows[i + SPAN];
    rows[i] = shuffle<(LANE & SPAN ? LANES + LANE - SPAN : LANE)...>(a, b);
    rows[i + SPAN] = shuffle<(LANE & SPAN ? LANES + LANE : LANE + SPAN)...>(a, b);
  }
  if constexpr (SPAN > 1) transpose<SPAN / 2>(rows, lanes);
}

// Returns 2^x for x <= 0, to about a float's precision: exactly 1 at 0, and 0 from -127 down.
INLINE Vec exp2(Vec x) {
  constexpr float ROUNDER = 0x1.8p23f + 127;  // leaves the biased exponent in the lowest bits
  x = max(splat(-127), x);
  const Vec shifted = x + ROUNDER, f = x - (shifted - ROUNDER);
  // A minimax fit to 2^f between -1/2 and 1/2.
  Vec y = madd(splat(0.00132647271f), f, splat(0.00967151286f));
  y = madd(y, f, splat(0.0555073375f));
  y = madd(y, f, splat(0.240222421f));
  y = madd(y, f, splat(0.693146978f));
  return madd(y, f, splat(1)) * (Vec)((Words)shifted << 23);
}

INLINE Vec sigmoid(Vec x) {
  const Vec small = exp2(min(x, -x) * LOG2_E);  // e^-|x|, which cannot overflow
  return (x < 0 ? small : splat(1)) / (1 + small);
}

INLINE Vec silu(Vec x) {
  const Vec small = exp2(min(x, -x) * LOG2_E);  // e^-|x|, which cannot overflow
  return (x < 0 ? x * small : x) / (1 + small);
}

}  // namespace
}  // namespace splitflash
