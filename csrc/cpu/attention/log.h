// The natural logarithm: log x = n log 2 + 2 atanh((m - 1) / (m + 1)), where x = 2^n m and m is near 1.
#pragma once

#include <initializer_list>

#include "simd.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Within two ulp, for a positive, finite and normal x.
SIZEGEN_INLINE Floats log_of_normal(Floats x) {
  const Ints n = Ints(Words(x) - Words(splat(0.70710678f))) >> 23;
  const Floats m = Floats(Words(x) - (Words(n) << 23));
  const Floats t = (m - 1) / (m + 1), squared = t * t;
  Floats series = splat(2.0f / 9);
  for (const float coefficient : {2.0f / 7, 2.0f / 5, 2.0f / 3})
    series = fma(series, squared, splat(coefficient));
  return fma(convert<Floats>(n), splat(0.69314718f), fma(series * squared, t, t + t));
}

}  // namespace sizegen::attention::SIZEGEN_ISA
