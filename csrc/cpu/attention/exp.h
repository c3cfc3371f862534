// The exponential of the softmax: e^x = 2^n 2^f, with n the integer nearest to x log2(e).
#pragma once

#include "simd.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Unclamped, which needs 16 lanes, saves an instruction and takes any x. But beyond 10^6 either way, the
// result may then be infinite or NaN where it should be 0, and NaN or -inf where it should be inf.
enum class Range { kClamped, kUnclamped };

// factor * e^x for x < 88, or with 16 lanes up to 10^6, within a few ulp. It gives exactly `factor` at 0,
// exactly 0 below -88, and NaN for NaN. The factor is free, since it goes into the polynomial.
class Exponential {
 public:
  SIZEGEN_INLINE explicit Exponential(Floats factor = splat(1)) {
    // The minimax polynomial for 2^f on [-1/2, 1/2] among those with constant term 1, highest power first.
    constexpr float kCoefficients[kTerms] = {0.00132647296f, 0.00967151299f, 0.0555073358f,
                                             0.240222424f,   0.693147004f,   1.0f};
    SIZEGEN_UNROLL
    for (int term = 0; term < kTerms; ++term) coefficients_[term] = factor * kCoefficients[term];
  }

  // In place. Each step waits for the one before, so several vectors go through the steps together.
  template <Range kRange = Range::kClamped, int kCount>
  SIZEGEN_INLINE void operator()(Floats (&x)[kCount]) const {
    const Floats log2_e = splat(1.44269504f), rounder = splat(kPowerRounder);
    Floats rounded[kCount], n[kCount], fraction[kCount];
    SIZEGEN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      if (kRange == Range::kClamped) x[i] = max(splat(kLanes == 16 ? -128.0f : -88.0f), x[i]);
      rounded[i] = fma(x[i], log2_e, rounder);
    }
    SIZEGEN_UNROLL
    for (int i = 0; i < kCount; ++i) {
      n[i] = rounded[i] - rounder;
      // Without a fused product, ln 2 is split so that n times its leading part is exact.
      fraction[i] =
          kHasFma ? fma(x[i], log2_e, -n[i]) : (x[i] - n[i] * 0.693359375f + n[i] * 2.12194440e-4f) * log2_e;
      x[i] = coefficients_[0];
    }
    SIZEGEN_UNROLL
    for (int term = 1; term < kTerms; ++term) {
      SIZEGEN_UNROLL
      for (int i = 0; i < kCount; ++i) x[i] = fma(x[i], fraction[i], coefficients_[term]);
    }
    SIZEGEN_UNROLL
    for (int i = 0; i < kCount; ++i) x[i] = times_power_of_two(x[i], n[i], rounded[i]);
  }

 private:
  static constexpr int kTerms = 6;
  Floats coefficients_[kTerms];
};

SIZEGEN_INLINE Floats exp(Floats x) {
  Floats one[] = {x};
  Exponential{}(one);
  return one[0];
}

}  // namespace sizegen::attention::SIZEGEN_ISA
