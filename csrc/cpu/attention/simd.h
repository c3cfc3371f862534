// The SIMD layer: the compiler's vector types at the target's native width, and the few operations that
// need an intrinsic. This is the only file that names an instruction.
#pragma once

#include <cstdint>

#if defined(__AVX512F__)
#define SIZEGEN_LANES 16
#define SIZEGEN_X86(name) _mm512_##name
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define SIZEGEN_LANES 8
#define SIZEGEN_X86(name) _mm256_##name
#elif defined(__SSE2__)
#define SIZEGEN_LANES 4
#define SIZEGEN_X86(name) _mm_##name
#elif defined(__aarch64__)
#define SIZEGEN_LANES 4
#else
#error "The CPU kernels need x86-64 or AArch64."
#endif

#ifdef SIZEGEN_X86
// GCC 12 warns of the deliberately undefined vectors in its own AVX-512 header.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <arm_neon.h>
#endif

#define SIZEGEN_INLINE inline __attribute__((always_inline))
#define SIZEGEN_UNROLL _Pragma("GCC unroll 16")

namespace sizegen::attention::SIZEGEN_ISA {

constexpr int kLanes = SIZEGEN_LANES;
#if SIZEGEN_LANES == 16 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

constexpr float kInfinity = __builtin_inff();
constexpr float kLowest = -__FLT_MAX__;

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = std::int32_t __attribute__((vector_size(4 * kLanes)));
using Words = std::uint32_t __attribute__((vector_size(4 * kLanes)));
using Four = float __attribute__((vector_size(16)));
using TwoDoubles = double __attribute__((vector_size(16)));
using Halves = std::uint16_t __attribute__((vector_size(2 * kLanes)));
using Bytes = std::uint8_t __attribute__((vector_size(kLanes)));

template <class Value>
SIZEGEN_INLINE Value load_as(const void* source) {
  Value value;
  __builtin_memcpy(&value, source, sizeof value);
  return value;
}

// A cast between two vector types keeps the bits; this keeps the values.
template <class To, class From>
SIZEGEN_INLINE To convert(From from) {
  return __builtin_convertvector(from, To);
}

// Unlike memcpy, these tell the compiler that only floats change.
typedef float UnalignedFloats __attribute__((vector_size(4 * kLanes), aligned(4)));
SIZEGEN_INLINE Floats load(const float* source) { return *reinterpret_cast<const UnalignedFloats*>(source); }
SIZEGEN_INLINE void store(float* to, Floats x) { *reinterpret_cast<UnalignedFloats*>(to) = x; }
SIZEGEN_INLINE void accumulate(float* to, Floats x) { store(to, load(to) + x); }

SIZEGEN_INLINE Floats splat(float x) { return x - Floats{}; }

// Stops the compiler from loading x again at each use.
SIZEGEN_INLINE Floats in_register(Floats x) {
#ifdef SIZEGEN_X86
  asm("" : "+v"(x));
#endif
  return x;
}

SIZEGEN_INLINE Ints lane_indices() {
  static constexpr std::int32_t kIndices[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_as<Ints>(kIndices);
}

SIZEGEN_INLINE Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffffu); }

// max and min pass on a NaN in their second argument. zip_low and zip_high interleave the first and the
// last two floats of each group of four.
#ifdef SIZEGEN_X86
SIZEGEN_INLINE Floats max(Floats a, Floats b) { return SIZEGEN_X86(max_ps)(a, b); }
SIZEGEN_INLINE Floats min(Floats a, Floats b) { return SIZEGEN_X86(min_ps)(a, b); }
SIZEGEN_INLINE Floats sqrt(Floats x) { return SIZEGEN_X86(sqrt_ps)(x); }
SIZEGEN_INLINE Floats zip_low(Floats a, Floats b) { return SIZEGEN_X86(unpacklo_ps)(a, b); }
SIZEGEN_INLINE Floats zip_high(Floats a, Floats b) { return SIZEGEN_X86(unpackhi_ps)(a, b); }
// Any value may come out for a NaN.
SIZEGEN_INLINE Ints truncate(Floats x) { return Ints(SIZEGEN_X86(cvttps_epi32)(x)); }
#else
SIZEGEN_INLINE Floats max(Floats a, Floats b) { return vmaxq_f32(a, b); }
SIZEGEN_INLINE Floats min(Floats a, Floats b) { return vminq_f32(a, b); }
SIZEGEN_INLINE Floats sqrt(Floats x) { return vsqrtq_f32(x); }
SIZEGEN_INLINE Floats zip_low(Floats a, Floats b) { return vzip1q_f32(a, b); }
SIZEGEN_INLINE Floats zip_high(Floats a, Floats b) { return vzip2q_f32(a, b); }
SIZEGEN_INLINE Ints truncate(Floats x) { return Ints(vcvtq_s32_f32(x)); }
#endif

// The inverse of zipping.
SIZEGEN_INLINE Floats unzip_first(Floats low, Floats high) {
#ifdef SIZEGEN_X86
  return SIZEGEN_X86(shuffle_ps)(low, high, 0x88);
#else
  return vuzp1q_f32(low, high);
#endif
}
SIZEGEN_INLINE Floats unzip_second(Floats low, Floats high) {
#ifdef SIZEGEN_X86
  return SIZEGEN_X86(shuffle_ps)(low, high, 0xdd);
#else
  return vuzp2q_f32(low, high);
#endif
}

// Two neighbouring floats, over and over.
SIZEGEN_INLINE Floats splat_two(const float* source) {
  using Twos = std::uint64_t __attribute__((vector_size(4 * kLanes)));
  return Floats(Twos{} + load_as<std::uint64_t>(source));
}

#if SIZEGEN_LANES > 4 || defined(__aarch64__)
constexpr bool kHasFma = true;
#else
constexpr bool kHasFma = false;
#endif

// a * b + c, rounded once where kHasFma.
SIZEGEN_INLINE Floats fma(Floats a, Floats b, Floats c) {
#if SIZEGEN_LANES > 4
  return SIZEGEN_X86(fmadd_ps)(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// For a finite x, within 0.6 ulp. With 16 lanes, an estimate and one Newton step take half the divider's
// time.
SIZEGEN_INLINE Floats quick_sqrt(Floats x) {
#if SIZEGEN_LANES == 16
  const Floats inverse = _mm512_rsqrt14_ps(max(splat(__FLT_MIN__), x)), root = x * inverse;
  return fma(fma(-root, root, x), inverse * 0.5f, root);
#else
  return sqrt(x);
#endif
}

// x * 2^n, for a whole n, where `rounded` is n + kPowerRounder. With 16 lanes n may be any size;
// with fewer, from -127 to 127.
constexpr float kPowerRounder =
    0x1.8p23f + 127;  // a sum with this is whole, and ends in the exponent field of 2^n
SIZEGEN_INLINE Floats times_power_of_two(Floats x, [[maybe_unused]] Floats n,
                                         [[maybe_unused]] Floats rounded) {
#if SIZEGEN_LANES == 16
  return _mm512_scalef_ps(x, n);
#else
  return x * Floats(Words(rounded) << 23);
#endif
}

SIZEGEN_INLINE Four sum_groups_of_four(Floats x) {
  Four groups[kLanes / 4];
  __builtin_memcpy(groups, &x, sizeof x);
  SIZEGEN_UNROLL
  for (int group = 1; group < kLanes / 4; ++group) groups[0] += groups[group];
  return groups[0];
}

SIZEGEN_INLINE float sum_lanes(Floats x) {
  const Four sums = sum_groups_of_four(x);
  return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

// sums[i] += sum_lanes(x[i]). Four vectors share their shuffles.
SIZEGEN_INLINE void add_lane_sums(const Floats (&x)[1], float* sums) { *sums += sum_lanes(x[0]); }
SIZEGEN_INLINE void add_lane_sums(const Floats (&x)[4], float* sums) {
  const Floats even = zip_low(x[0], x[2]) + zip_high(x[0], x[2]),
               odd = zip_low(x[1], x[3]) + zip_high(x[1], x[3]);
  const Four total = load_as<Four>(sums) + sum_groups_of_four(zip_low(even, odd) + zip_high(even, odd));
  __builtin_memcpy(sums, &total, sizeof total);
}

// Whether a comparison holds in any lane.
SIZEGEN_INLINE bool any(Ints holds) {
#if SIZEGEN_LANES == 16
  return _mm512_test_epi32_mask(__m512i(holds), __m512i(holds)) != 0;
#elif defined(SIZEGEN_X86)
  return SIZEGEN_X86(movemask_ps)(Floats(holds)) != 0;
#else
  return vmaxvq_u32(uint32x4_t(holds)) != 0;
#endif
}

// The vector whose groups of four are four(0), four(1), ...
template <class MakeFour>
SIZEGEN_INLINE Floats join_fours(MakeFour four) {
#if SIZEGEN_LANES == 16
  const __m512 half = _mm512_insertf32x4(_mm512_castps128_ps512(four(0)), four(1), 1);
  return _mm512_insertf32x4(_mm512_insertf32x4(half, four(2), 2), four(3), 3);
#elif SIZEGEN_LANES == 8
  return _mm256_insertf128_ps(_mm256_castps128_ps256(four(0)), four(1), 1);
#else
  return four(0);
#endif
}

// Groups of four floats, `stride` apart.
SIZEGEN_INLINE Floats load_fours(const float* source, std::int64_t stride) {
  return join_fours([=](int group) { return load_as<Four>(source + group * stride); });
}

SIZEGEN_INLINE TwoDoubles load_two_as_doubles(const float* source) {
#ifdef SIZEGEN_X86
  return _mm_cvtps_pd(Four(TwoDoubles{load_as<double>(source), 0}));
#else
  return vcvt_f64_f32(vld1_f32(source));
#endif
}

// to[i] += source[i], for a count of 1, 2 or 4.
template <int kCount>
SIZEGEN_INLINE void accumulate_as_doubles(double* to, const float* source) {
  typedef double Two __attribute__((vector_size(16), aligned(8)));
#if SIZEGEN_LANES > 4
  if constexpr (kCount == 4)
    return _mm256_storeu_pd(to, _mm256_loadu_pd(to) + _mm256_cvtps_pd(load_as<Four>(source)));
#endif
  if constexpr (kCount == 1) *to += *source;
  for (int i = 0; i + 1 < kCount; i += 2) *reinterpret_cast<Two*>(to + i) += load_two_as_doubles(source + i);
}

SIZEGEN_INLINE Words load_uint8(const void* source) {
#if SIZEGEN_LANES == 16
  return Words(_mm512_cvtepu8_epi32(load_as<__m128i>(source)));
#elif SIZEGEN_LANES == 8
  return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_as<long long>(source))));
#else
  return convert<Words>(load_as<Bytes>(source));
#endif
}

SIZEGEN_INLINE Words load_uint16(const void* source) {
#if SIZEGEN_LANES == 16
  return Words(_mm512_cvtepu16_epi32(load_as<__m256i>(source)));
#elif SIZEGEN_LANES == 8
  return Words(_mm256_cvtepu16_epi32(load_as<__m128i>(source)));
#else
  return convert<Words>(load_as<Halves>(source));
#endif
}

SIZEGEN_INLINE Floats load_float16(const void* source) {
#if SIZEGEN_LANES == 16
  return _mm512_cvtph_ps(load_as<__m256i>(source));
#elif SIZEGEN_LANES == 8
  return _mm256_cvtph_ps(load_as<__m128i>(source));
#else
  const Words bits = load_uint16(source), magnitude = bits & 0x7fffu;
  const Words rebiased = (magnitude << 13) + ((127u - 15u) << 23);
  const Words subnormal = Words(convert<Floats>(Ints(magnitude)) * 0x1p-24f);
  const Words finite = magnitude < 0x0400u ? subnormal : rebiased;
  return Floats((magnitude < 0x7c00u ? finite : rebiased | 0x7f800000u) | (bits & 0x8000u) << 16);
#endif
}

SIZEGEN_INLINE Floats gather(const float* table, Ints index) {
#if SIZEGEN_LANES == 16
  return _mm512_i32gather_ps(__m512i(index), table, 4);
#elif SIZEGEN_LANES == 8
  return _mm256_i32gather_ps(table, __m256i(index), 4);
#else
  return Floats{table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
#endif
}

struct Pairs {
  Floats first, second;
};

// table[index] and table[index + 1], for the int32 indices stored at `indices`. Plain loads of
// both at once are several times faster than two gathers.
SIZEGEN_INLINE Pairs gather_pairs(const float* table, const float* indices) {
  const auto pair = [&](int lane) { return load_as<double>(table + load_as<std::uint32_t>(indices + lane)); };
  const auto two_pairs = [&](int lane) { return Four(TwoDoubles{pair(lane), pair(lane + 1)}); };
  const Floats low = join_fours([&](int group) { return two_pairs(4 * group); });
  const Floats high = join_fours([&](int group) { return two_pairs(4 * group + 2); });
  return {unzip_first(low, high), unzip_second(low, high)};
}

// table[index % kLanes], where that is one instruction.
constexpr bool kHasPermute = kLanes > 4;
SIZEGEN_INLINE Floats permute(const float* table, Ints index) {
#if SIZEGEN_LANES == 16
  return _mm512_permutexvar_ps(__m512i(index), load(table));
#elif SIZEGEN_LANES == 8
  return _mm256_permutevar8x32_ps(load(table), __m256i(index));
#else
  return gather(table, index & (kLanes - 1));
#endif
}

// table[index % (2 * kLanes)], likewise.
constexpr bool kHasDoublePermute = kLanes == 16;
SIZEGEN_INLINE Floats permute_two(const float* table, Ints index) {
#if SIZEGEN_LANES == 16
  return _mm512_permutex2var_ps(load(table), __m512i(index), load(table + kLanes));
#else
  return gather(table, index & (2 * kLanes - 1));
#endif
}

}  // namespace sizegen::attention::SIZEGEN_ISA
