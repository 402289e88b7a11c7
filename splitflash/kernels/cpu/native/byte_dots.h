// Sums of products of bytes, in each instruction set.
//
// Each `add_dots` adds to a lane of `sum` the four products of that lane's bytes in w and in x.
// The bytes of x are signed, and never -128. All the ways are exact.
#pragma once

#include "isa.h"

namespace splitflash {
namespace {

#if defined(__AVX2__) && (defined(__AVX512BW__) || !defined(__AVX512F__))

// The unsigned bytes of w must be at most 128, or a sum of two products could saturate.
INLINE void add_dots_of_small(Ints& sum, Words w, Words x) {
#ifdef __AVX512BW__
  const __m512i pairs = _mm512_maddubs_epi16((__m512i)w, (__m512i)x);
  sum += (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#else
  const __m256i pairs = _mm256_maddubs_epi16((__m256i)w, (__m256i)x);
  sum += (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#endif
  asm("" : "+v"(sum));  // GCC would otherwise put off all the additions, and spill their terms.
}

// The instruction wants one side unsigned, so the signs of w move to x.
INLINE void add_dots_of_signed(Ints& sum, Words w, Words x) {
#ifdef __AVX512BW__
  const __mmask64 is_negative = _mm512_movepi8_mask((__m512i)w);
  const __m512i flipped = _mm512_mask_sub_epi8((__m512i)x, is_negative, __m512i{}, (__m512i)x);
  add_dots_of_small(sum, (Words)_mm512_abs_epi8((__m512i)w), (Words)flipped);
#else
  const __m256i flipped = _mm256_sign_epi8((__m256i)x, (__m256i)w);
  add_dots_of_small(sum, (Words)_mm256_abs_epi8((__m256i)w), (Words)flipped);
#endif
}

#else

typedef std::int16_t BytePairs __attribute__((vector_size(4 * LANES)));

INLINE BytePairs low_bytes(Words x) { return (BytePairs)(x << 8) >> 8; }
INLINE BytePairs high_bytes(Words x) { return (BytePairs)x >> 8; }

INLINE void add_dots_of_signed(Ints& sum, Words w, Words x) {
  const Words pairs = (Words)(low_bytes(w) * low_bytes(x) + high_bytes(w) * high_bytes(x));
  sum += ((Ints)(pairs << 16) >> 16) + ((Ints)pairs >> 16);
}

INLINE void add_dots_of_small(Ints& sum, Words w, Words x) { add_dots_of_signed(sum, w, x); }

#endif

// Only some processors of a level have an instruction for all of this. In assembly it needs no
// compiler flag, and so no level of its own. VNNI takes w as unsigned, and Arm's SDOT as signed.
#if defined(__AVX512VL__)

constexpr bool HAS_DOT_INSTRUCTION = true, DOT_IS_UNSIGNED = true;
INLINE void add_dots_by_instruction(Ints& sum, Words w, Words x) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
}

// The assembler that comes with an older compiler may not know AVX-VNNI.
#elif defined(__AVX2__) && !defined(__AVX512F__) && (__GNUC__ >= 11 || __clang_major__ >= 12)

constexpr bool HAS_DOT_INSTRUCTION = true, DOT_IS_UNSIGNED = true;
INLINE void add_dots_by_instruction(Ints& sum, Words w, Words x) {
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
}

#elif defined(__aarch64__) && defined(__linux__)

constexpr bool HAS_DOT_INSTRUCTION = true, DOT_IS_UNSIGNED = false;
INLINE void add_dots_by_instruction(Ints& sum, Words w, Words x) {
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(w), "w"(x));
}

#else

constexpr bool HAS_DOT_INSTRUCTION = false, DOT_IS_UNSIGNED = false;
INLINE void add_dots_by_instruction(Ints&, Words, Words) { __builtin_trap(); }

#endif

}  // namespace
}  // namespace splitflash
