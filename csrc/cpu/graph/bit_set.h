// A set of sources, one bit each, held in vector registers. Only for *.simd.cpp files.
//
// Source s is bit s / kBytes of byte s % kBytes. Eight bit planes then become a byte for each source by a
// transpose of 8 x 8 bits, with no shuffle.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(__SSE2__)
#include <immintrin.h>
#endif

namespace sizegen::graph::SIZEGEN_ISA {

using Word = std::uint64_t;
using Vector128 = Word __attribute__((vector_size(16)));

inline bool any(Word bits) { return bits != 0; }
inline bool any(Vector128 bits) { return (bits[0] | bits[1]) != 0; }

// store_past_cache needs an aligned address, and a fence before another thread reads it.
#if defined(__AVX2__)
using UpTo256 = Word __attribute__((vector_size(32)));
inline bool any(UpTo256 bits) { return !_mm256_testz_si256(__m256i(bits), __m256i(bits)); }
inline void store_past_cache(UpTo256* to, UpTo256 bits) {
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), __m256i(bits));
}
#else
using UpTo256 = Vector128;
#endif

#if defined(__AVX512F__)
using UpTo512 = Word __attribute__((vector_size(64)));
inline bool any(UpTo512 bits) { return _mm512_test_epi64_mask(__m512i(bits), __m512i(bits)) != 0; }
inline void store_past_cache(UpTo512* to, UpTo512 bits) {
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), __m512i(bits));
}
#else
using UpTo512 = UpTo256;
#endif

#if defined(__SSE2__)
inline void store_past_cache(Vector128* to, Vector128 bits) {
  _mm_stream_si128(reinterpret_cast<__m128i*>(to), __m128i(bits));
}
inline void store_fence() { _mm_sfence(); }
#else
inline void store_past_cache(Vector128* to, Vector128 bits) { *to = bits; }
inline void store_fence() {}
#endif

template <class Vector, int kSources>
struct BitSet {
  using Part = Vector;
  static constexpr int kBytes = kSources / 8, kParts = kBytes / sizeof(Part);

  static BitSet of(int source) {
    unsigned char bytes[kBytes] = {};
    bytes[source % kBytes] = 1 << source / kBytes;
    BitSet set;
    std::memcpy(set.parts, bytes, kBytes);
    return set;
  }

  template <class MakePart>
  static BitSet from(MakePart make) {
    BitSet set;
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) set.parts[i] = make(i);
    return set;
  }

  // Part by part: the compiler would copy the whole through memory, in narrower pieces.
  BitSet() = default;
  BitSet(const BitSet& other) { *this = other; }
  BitSet& operator=(const BitSet& other) {
#pragma GCC unroll 4
    for (int i = 0; i < kParts; ++i) parts[i] = other.parts[i];
    return *this;
  }

  BitSet operator~() const {
    return from([&](int i) { return ~parts[i]; });
  }
  BitSet operator&(const BitSet& other) const {
    return from([&](int i) { return parts[i] & other.parts[i]; });
  }
  BitSet operator|(const BitSet& other) const {
    return from([&](int i) { return parts[i] | other.parts[i]; });
  }
  BitSet& operator|=(const BitSet& other) { return *this = *this | other; }

  explicit operator bool() const {
    Part all = parts[0];
#pragma GCC unroll 4
    for (int i = 1; i < kParts; ++i) all |= parts[i];
    return any(all);
  }

  Part parts[kParts];
};

// Swaps bit j of rows[i] with bit i of rows[j], in every byte.
template <class Part>
inline void transpose_bits(Part (&rows)[8]) {
  constexpr Word kLowHalves[] = {0x5555555555555555, 0x3333333333333333, 0x0f0f0f0f0f0f0f0f};
#pragma GCC unroll 3
  for (int stage = 0; stage < 3; ++stage) {
    const int shift = 1 << stage;
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      if (i & shift) continue;
      const Part change = ((rows[i] >> shift) ^ rows[i + shift]) & kLowHalves[stage];
      rows[i + shift] ^= change;
      rows[i] ^= change << shift;
    }
  }
}

}  // namespace sizegen::graph::SIZEGEN_ISA
