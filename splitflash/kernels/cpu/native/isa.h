// Vector types, and the few operations that differ among instruction sets.
#pragma once

#include <cstdint>

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define INLINE inline __attribute__((always_inline))

namespace splitflash {
namespace {

// A tile keeps two vectors of sums for each of TILE_ROWS rows in registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, TILE_ROWS = 12;
#elif defined(__AVX2__)
constexpr int LANES = 8, TILE_ROWS = 6;
#else
constexpr int LANES = 4, TILE_ROWS = 4;
#endif

// A C-style cast between vectors keeps the bits. Comparisons give Ints of 0 and -1.
typedef float Vec __attribute__((vector_size(4 * LANES)));
typedef std::int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef std::uint32_t Words __attribute__((vector_size(4 * LANES)));
typedef std::uint16_t Shorts __attribute__((vector_size(2 * LANES)));
typedef std::uint8_t LaneBytes __attribute__((vector_size(LANES)));

#if defined(__AVX512F__)

INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }
INLINE Words widen(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Vec from_float16(Shorts x) { return _mm512_cvtph_ps((__m256i)x); }
INLINE Shorts to_float16(Vec x) { return (Shorts)_mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#elif defined(__AVX2__)

INLINE Vec madd(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps((Vec)mask); }
INLINE Words widen(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
INLINE Vec from_float16(Shorts x) { return _mm256_cvtph_ps((__m128i)x); }
INLINE Shorts to_float16(Vec x) { return (Shorts)_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT); }

#else

INLINE Vec madd(Vec a, Vec b, Vec c) { return a * b + c; }
INLINE bool any(Ints mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
INLINE Words widen(Shorts x) { return __builtin_convertvector(x, Words); }

// The two formats' exponent biases differ by 112, and their fractions by 13 bits.
INLINE Vec from_float16(Shorts x) {
  const Words bits = widen(x), size = bits & 0x7fff;
  const Words normal = (size << 13) + (112 << 23);
  const Words subnormal = (Words)(__builtin_convertvector((Ints)size, Vec) * 0x1p-24f);
  const Words finite = size < 0x400 ? subnormal : normal;
  return (Vec)((size < 0x7c00 ? finite : normal | 0x7f800000) | (bits & 0x8000) << 16);
}

INLINE Shorts to_float16(Vec x) {
  const Words size = (Words)x & 0x7fffffff;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  // Beside 0.5, a float's last bit is worth 2^-24, as a subnormal float16's is.
  const Words subnormal = (Words)((Vec)size + 0.5f) & 0x7ff;
  const Words finite = size < (113 << 23) ? subnormal : normal;
  const Words special = 0x7c00 | ((Words)(size > 0x7f800000) & 0x200);
  const Words bits = (size < (143 << 23) ? finite : special) | ((Words)x >> 16 & 0x8000);
  return __builtin_convertvector(bits, Shorts);
}

#endif

// sum += a * b. Left to choose, GCC moves a tile's sums from register to register, and spills some.
INLINE void add_product(Vec& sum, Vec a, Vec b) {
#if defined(__AVX512VL__) || (defined(__AVX2__) && !defined(__AVX512F__))
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#else
  sum = madd(a, b, sum);
#endif
}

// AVX-512 can read an operand from memory, so GCC loads a vector again for each of its uses.
// Where loads limit a loop, this makes it load the vector once.
template <class V>
INLINE V in_register(V x) {
#ifdef __AVX512F__
  asm("" : "+v"(x));
#endif
  return x;
}

// dot_pairs adds to each lane of `sum` the products of the two bfloat16 in that lane of a and b.
#ifdef __AVX512BF16__
constexpr bool HAS_DOT_PAIRS = true;
INLINE Vec dot_pairs(Words a, Words b, Vec sum) {
  return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b);
}
#else
constexpr bool HAS_DOT_PAIRS = false;
template <class W>
Vec dot_pairs(W, W, Vec);  // never called
#endif

// `look_up` and `zip` work within each 16 bytes. `look_up` takes indices below 16, and `zip`
// alternates the bytes of the first halves of a and b, or of the second. `pick` is `look_up` for
// floats, by the lowest four bits of each word.
#if defined(__AVX512F__)
constexpr bool HAS_LOOK_UP = true;
INLINE Vec pick(Vec table, Words at) { return _mm512_permutexvar_ps((__m512i)at, table); }
INLINE Words look_up(Words table, Words at) {
  return (Words)_mm512_shuffle_epi8((__m512i)table, (__m512i)at);
}
INLINE Words zip(Words a, Words b, bool second) {
  return second ? (Words)_mm512_unpackhi_epi8((__m512i)a, (__m512i)b)
                : (Words)_mm512_unpacklo_epi8((__m512i)a, (__m512i)b);
}
#else
constexpr bool HAS_LOOK_UP = false;
INLINE Vec pick(Vec, Words) { __builtin_trap(); }
INLINE Words look_up(Words, Words) { __builtin_trap(); }
INLINE Words zip(Words, Words, bool) { __builtin_trap(); }
#endif

// Returns the given lanes of a and b, where b's are numbered after a's.
template <int... LANE>
INLINE Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, LANE...);
#else
  return __builtin_shuffle(a, b, Ints{LANE...});
#endif
}

}  // namespace
}  // namespace splitflash
