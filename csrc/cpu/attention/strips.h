// The arithmetic of a formula: one loop for each operation, over a strip of a tile's keys and all of its
// lanes. No input, however wrong, can trap: integers wrap, and a divisor of 0 gives 0.
#pragma once

#include <cmath>
#include <limits>
#include <type_traits>

#include "exp.h"
#include "instruction.h"
#include "log.h"
#include "tile.h"

namespace sizegen::attention::SIZEGEN_ISA {

// The registers of one instruction. A step of 0 repeats a line for every key.
struct Strip {
  int keys;
  void* result;
  const void* inputs[3];
  int steps[3];

  template <class T>
  const T* input(int which, int key) const {
    return static_cast<const T*>(inputs[which]) + key * steps[which];
  }
};

template <class Visit>
SIZEGEN_INLINE void with_type(Type type, Visit visit) {
  switch (type) {
    case Type::int32: return visit(std::int32_t{});
    case Type::int64: return visit(std::int64_t{});
    case Type::float32: return visit(float{});
    case Type::float64: return visit(double{});
  }
}

// Plain loops of a fixed length, which the compiler vectorises for each type.
template <class Out, class A, class B, class C, class Function>
SIZEGEN_INLINE void map_line(Out* __restrict out, const A* __restrict a, const B* __restrict b,
                             const C* __restrict c, Function function) {
  for (int lane = 0; lane < kTileRows; ++lane) out[lane] = function(a[lane], b[lane], c[lane]);
}

template <class Out, class A, class B = A, class C = B, class Function>
SIZEGEN_INLINE void map(const Strip strip, Function function) {
  const auto of_three = [=](A a, B b, C c) __attribute__((always_inline)) -> Out {
    if constexpr (std::is_invocable_v<Function, A>) {
      return function(a);
    } else if constexpr (std::is_invocable_v<Function, A, B>) {
      return function(a, b);
    } else {
      return function(a, b, c);
    }
  };
#pragma GCC unroll 1
  for (int key = 0; key < strip.keys; ++key)
    map_line(static_cast<Out*>(strip.result) + key * kTileRows, strip.input<A>(0, key),
             strip.input<B>(1, key), strip.input<C>(2, key), of_three);
}

template <class Function>
SIZEGEN_INLINE void map_vectors(const Strip strip, Function function) {
  for (int key = 0; key < strip.keys; ++key) {
#pragma GCC unroll 4
    for (int lane = 0; lane < kTileRows; lane += kLanes)
      store(static_cast<float*>(strip.result) + key * kTileRows + lane,
            function(load(strip.input<float>(0, key) + lane)));
  }
}

SIZEGEN_INLINE Floats nearest_integer(Floats x) {
  const Floats rounder = Floats(Words(splat(0x1p23f)) | (Words(x) & 0x80000000u));
  return abs(x) < 0x1p23f ? (x + rounder) - rounder : x;
}

// With fewer than 16 lanes, `exp` covers only the softmax's range, and two halves cover the rest.
SIZEGEN_INLINE Floats exp_of_any(Floats x) {
  if (kLanes == 16) return exp(min(splat(100), x));
  const Ints large = x > 64;
  return exp(large ? min(splat(100), x) - 32 : x) * (large ? splat(7.8962960e13f) : splat(1));
}

SIZEGEN_INLINE Floats log_of_any(Floats x) {
  const Floats odd = x == 0 ? splat(-kInfinity) : x < 0 ? splat(__builtin_nanf("")) : x;
  return (x > 0) & (x < kInfinity) ? log_of_normal(x) : odd;
}

// sin(x + pi * half_turns). The argument is reduced in double precision, which holds up to 10^9.
SIZEGEN_INLINE float sine(float x, double half_turns) {
  constexpr double kPi = 3.141592653589793, kRounder = 0x1.8p52;
  const double turned = x * (1 / kPi) + half_turns, nearest = (turned + kRounder) - kRounder;
  const double parity = nearest - 2 * ((nearest * 0.5 + kRounder) - kRounder);
  const float rest = static_cast<float>((turned - nearest) * kPi * (1 - 2 * parity * parity));
  const float square = rest * rest;
  float series = 1.0f / 6227020800;
  for (const float term : {-1.0f / 39916800, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6})
    series = series * square + term;
  return rest + rest * square * series;
}

template <class T>
SIZEGEN_INLINE T floor_divide(T a, T b) {
  if (b == 0 || b == -1) return b ? T(-std::make_unsigned_t<T>(a)) : 0;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

// Vector units divide no integers, but a double holds the quotient of two narrow ones well enough.
template <>
SIZEGEN_INLINE std::int32_t floor_divide(std::int32_t a, std::int32_t b) {
  const double quotient = double(a) / double(b | (b == 0));
  constexpr double kRounder = 0x1.8p52;
  const double nearest = quotient + kRounder;
  return static_cast<std::int32_t>(load_as<std::uint64_t>(&nearest) - (nearest - kRounder > quotient));
}

template <class T>
void compute_floats(Operation operation, const Strip& strip) {
  if constexpr (std::is_same_v<T, float>) {
    switch (operation) {
      case Operation::sqrt: return map_vectors(strip, [](Floats x) { return sqrt(x); });
      case Operation::exp: return map_vectors(strip, [](Floats x) { return exp_of_any(x); });
      case Operation::log: return map_vectors(strip, [](Floats x) { return log_of_any(x); });
      case Operation::round: return map_vectors(strip, [](Floats x) { return nearest_integer(x); });
      case Operation::floor:
        return map_vectors(strip, [](Floats x) {
          const Floats nearest = nearest_integer(x);
          return nearest > x ? nearest - 1 : nearest;
        });
      case Operation::sin: return map<T, T>(strip, [](T x) { return sine(x, 0); });
      case Operation::cos: return map<T, T>(strip, [](T x) { return sine(x, 0.5); });
      case Operation::erf: return map<T, T>(strip, [](T x) { return __builtin_erff(x); });
      default: break;
    }
  } else {
    switch (operation) {
      case Operation::sqrt: return map<T, T>(strip, [](T x) { return __builtin_sqrt(x); });
      case Operation::exp: return map<T, T>(strip, [](T x) { return __builtin_exp(x); });
      case Operation::log: return map<T, T>(strip, [](T x) { return __builtin_log(x); });
      case Operation::round: return map<T, T>(strip, [](T x) { return __builtin_nearbyint(x); });
      case Operation::floor: return map<T, T>(strip, [](T x) { return __builtin_floor(x); });
      case Operation::sin: return map<T, T>(strip, [](T x) { return __builtin_sin(x); });
      case Operation::cos: return map<T, T>(strip, [](T x) { return __builtin_cos(x); });
      case Operation::erf: return map<T, T>(strip, [](T x) { return __builtin_erf(x); });
      default: break;
    }
  }
  switch (operation) {
    case Operation::div: return map<T, T>(strip, [](T a, T b) { return a / b; });
    case Operation::fma: return map<T, T>(strip, [](T a, T b, T c) { return a * b + c; });
    case Operation::abs:
      return map<T, T>(strip, [](T x) { return sizeof(T) == 4 ? __builtin_fabsf(x) : T(__builtin_fabs(x)); });
    default: return;
  }
}

template <class T>
void compute_integers(Operation operation, const Strip& strip) {
  using Bits = std::make_unsigned_t<T>;
  constexpr Bits kWidth = 8 * sizeof(T);
  switch (operation) {
    case Operation::abs: return map<T, T>(strip, [](T x) { return x < 0 ? -Bits(x) : Bits(x); });
    case Operation::floor_divide: return map<T, T>(strip, [](T a, T b) { return floor_divide(a, b); });
    case Operation::bit_and: return map<T, T>(strip, [](T a, T b) { return a & b; });
    case Operation::bit_or: return map<T, T>(strip, [](T a, T b) { return a | b; });
    case Operation::bit_xor: return map<T, T>(strip, [](T a, T b) { return a ^ b; });
    case Operation::shift_left:
      return map<T, T>(strip, [](T a, T b) { return Bits(b) < kWidth ? Bits(a) << b : 0; });
    case Operation::shift_right:
      return map<T, T>(strip, [](T a, T b) { return a >> (Bits(b) < kWidth ? b : kWidth - 1); });
    default: return;
  }
}

// The type in which sums and products wrap.
template <class T>
using Ring =
    typename std::conditional_t<std::is_integral_v<T>, std::make_unsigned<T>, std::common_type<T>>::type;

template <class Out, class In>
void cast(const Strip& strip) {
  if constexpr (std::is_same_v<Out, std::int32_t> && std::is_same_v<In, float>) {
    map_vectors(strip, [](Floats x) { return Floats(truncate(x)); });
  } else if constexpr (std::is_integral_v<Out> && std::is_floating_point_v<In>) {
    constexpr Out kLeast = std::numeric_limits<Out>::min();
    map<Out, In>(strip, [](In x) { return x > In(kLeast) && x < -In(kLeast) ? Out(x) : kLeast; });
  } else {
    map<Out, In>(strip, [](In x) { return static_cast<Out>(x); });
  }
}

// T is the type of the inputs, apart from a condition.
template <class T>
void compute(const Instruction& instruction, const Strip& strip) {
  using R = Ring<T>;
  using Flag = std::int32_t;
  switch (instruction.operation) {
    case Operation::cast:
      return with_type(instruction.type, [&](auto out) { cast<decltype(out), T>(strip); });
    case Operation::where: return map<T, Flag, T>(strip, [](Flag flag, T a, T b) { return flag ? a : b; });
    case Operation::add: return map<T, T>(strip, [](T a, T b) { return R(a) + R(b); });
    case Operation::sub: return map<T, T>(strip, [](T a, T b) { return R(a) - R(b); });
    case Operation::mul: return map<T, T>(strip, [](T a, T b) { return R(a) * R(b); });
    case Operation::neg: return map<T, T>(strip, [](T x) { return -R(x); });
    case Operation::minimum: return map<T, T>(strip, [](T a, T b) { return b != b ? b : b < a ? b : a; });
    case Operation::maximum: return map<T, T>(strip, [](T a, T b) { return b != b ? b : b > a ? b : a; });
    case Operation::lt: return map<Flag, T>(strip, [](T a, T b) { return a < b; });
    case Operation::le: return map<Flag, T>(strip, [](T a, T b) { return a <= b; });
    case Operation::eq: return map<Flag, T>(strip, [](T a, T b) { return a == b; });
    case Operation::ne: return map<Flag, T>(strip, [](T a, T b) { return a != b; });
    default:
      if constexpr (std::is_integral_v<T>) {
        compute_integers<T>(instruction.operation, strip);
      } else {
        compute_floats<T>(instruction.operation, strip);
      }
  }
}

}  // namespace sizegen::attention::SIZEGEN_ISA
