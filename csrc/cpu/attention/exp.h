// The exponential of the softmax: e^x = 2^n 2^f, where n is an integer near x log2(e) and f is the rest.
#pragma once

#include "simd.h"

namespace sizegen::attention::SIZEGEN_ISA {

// factor * e^x for x < 88; with AVX-512, for any x. It gives exactly `factor` at 0, exactly 0 below -88, and
// NaN for NaN. The error is a few ulp, plus at most what one more rounding of x would cause. The factor is
// free, since it goes into the polynomial.
class Exponential {
 public:
  SIZEGEN_INLINE explicit Exponential(Floats factor = splat(1)) {
    SIZEGEN_UNROLL
    for (int term = 0; term < kTerms; ++term) coefficients_[term] = factor * kCoefficients[term];
  }

  // In place. Each step waits for the one before, so several vectors go through the steps together.
  template <int kCount>
  SIZEGEN_INLINE void operator()(Floats (&x)[kCount]) const {
    Parts parts[kCount];
    SIZEGEN_UNROLL
    for (int i = 0; i < kCount; ++i) parts[i] = split(x[i]), x[i] = coefficients_[0];
    SIZEGEN_UNROLL
    for (int term = 1; term < kTerms; ++term) {
      SIZEGEN_UNROLL
      for (int i = 0; i < kCount; ++i) x[i] = fma(x[i], parts[i].fraction, coefficients_[term]);
    }
    SIZEGEN_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = scaled(x[i], parts[i].whole);
  }

 private:
  struct Parts {
    Floats whole, fraction;  // n, as `scaled` takes it, and f
  };

  static constexpr int kTerms = 6;
  static constexpr float kLog2E = 1.44269504f;

  // The coefficients are those of the minimax polynomial for 2^f with constant term 1, highest power first.
#ifdef SIZEGEN_SCALES_BY_POWERS
  // f is in [0, 1].
  static constexpr float kCoefficients[kTerms] = {0.00186713017f, 0.00901703071f, 0.0557999127f,
                                                  0.240164444f,   0.693151295f,   1.0f};

  static SIZEGEN_INLINE Parts split(Floats x) { return {x * kLog2E, above_floor(x * kLog2E)}; }
  static SIZEGEN_INLINE Floats scaled(Floats x, Floats whole) { return times_power_of_two(x, whole); }
#else
  // f is in [-1/2, 1/2].
  static constexpr float kCoefficients[kTerms] = {0.00132647296f, 0.00967151299f, 0.0555073358f,
                                                  0.240222424f,   0.693147004f,   1.0f};

  static SIZEGEN_INLINE Parts split(Floats x) {
    // Adding this rounds to an integer, and leaves n + 127, the exponent field of 2^n, in the lowest bits.
    const Floats rounder = splat(0x1.8p23f + 127);
    x = max(splat(-88.0f), x);
    const Floats rounded = fma(x, splat(kLog2E), rounder), minus_n = rounder - rounded;
    // Without a fused product, ln 2 is split so that n times its leading part is exact.
    return {rounded, kHasFma ? fma(x, splat(kLog2E), minus_n)
                             : (x + minus_n * 0.693359375f - minus_n * 2.12194440e-4f) * kLog2E};
  }
  static SIZEGEN_INLINE Floats scaled(Floats x, Floats whole) { return x * Floats(Words(whole) << 23); }
#endif

  Floats coefficients_[kTerms];
};

SIZEGEN_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  Exponential{}(one);
  return one[0];
}

}  // namespace sizegen::attention::SIZEGEN_ISA
