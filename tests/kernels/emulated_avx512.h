// Included before level.cpp, this lets an AVX2 processor run the AVX-512 levels. The compiler
// splits the wide vectors itself, and these macros stand in for the intrinsics of isa.h.
#include <immintrin.h>

#define __AVX512F__ 1

namespace emulated {
namespace {

typedef unsigned Words __attribute__((vector_size(64)));
typedef unsigned short Shorts __attribute__((vector_size(32)));

__m512 fmadd(__m512 a, __m512 b, __m512 c) {
  for (int i = 0; i < 16; ++i) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
  return c;
}

__mmask16 test(__m512i a, __m512i b) {
  __mmask16 mask = 0;
  for (int i = 0; i < 16; ++i) mask |= (((Words)(a & b))[i] != 0) << i;
  return mask;
}

__m512 from_half(__m256i x) {
  __m512 out = {};
  for (int i = 0; i < 16; ++i) out[i] = _cvtsh_ss(((Shorts)x)[i]);
  return out;
}

__m256i to_half(__m512 x) {
  Shorts out = {};
  for (int i = 0; i < 16; ++i) out[i] = _cvtss_sh(x[i], _MM_FROUND_TO_NEAREST_INT);
  return (__m256i)out;
}

__m512 flushed(__m512 x) {
  const Words bits = (Words)x;
  return (__m512)((bits & 0x7f800000) == 0 ? bits & 0x80000000 : bits);
}

// VDPBF16PS adds the odd product first, and takes and gives subnormals as zero.
__m512 dpbf16(__m512 sum, Words a, Words b) {
  sum = fmadd(flushed((__m512)(a & 0xffff0000)), flushed((__m512)(b & 0xffff0000)), flushed(sum));
  return flushed(fmadd(flushed((__m512)(a << 16)), flushed((__m512)(b << 16)), flushed(sum)));
}

typedef unsigned char Bytes __attribute__((vector_size(64)));

Bytes shuffle(Bytes table, Bytes at) {
  for (int i = 0; i < 64; ++i) at[i] = at[i] & 128 ? 0 : table[i / 16 * 16 + at[i] % 16];
  return at;
}

Bytes unpack(Bytes a, Bytes b, int first) {
  Bytes out = {};
  for (int i = 0; i < 64; ++i) out[i] = (i % 2 ? b : a)[i / 16 * 16 + first + i % 16 / 2];
  return out;
}

}  // namespace
}  // namespace emulated

#undef _mm512_cvtps_ph
#define _mm512_fmadd_ps emulated::fmadd
#define _mm512_test_epi32_mask emulated::test
#define _mm512_cvtepu16_epi32(x) __builtin_convertvector((emulated::Shorts)(x), emulated::Words)
#define _mm512_permutexvar_ps(at, table) __builtin_shuffle(table, (emulated::Words)(at))
#define _mm512_cvtph_ps emulated::from_half
#define _mm512_cvtps_ph(x, rounding) emulated::to_half(x)
#define _mm512_shuffle_epi8(a, b) emulated::shuffle((emulated::Bytes)(a), (emulated::Bytes)(b))
#define _mm512_unpacklo_epi8(a, b) emulated::unpack((emulated::Bytes)(a), (emulated::Bytes)(b), 0)
#define _mm512_unpackhi_epi8(a, b) emulated::unpack((emulated::Bytes)(a), (emulated::Bytes)(b), 8)
#define _mm512_dpbf16_ps(sum, a, b) \
  emulated::dpbf16(sum, (emulated::Words)(a), (emulated::Words)(b))
