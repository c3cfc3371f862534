// -inf beyond a radius R. Inside it the bias is 0 or, if it is smooth, 2 log cos(pi r / 2R).
//
// Neither needs a square root. With s = (r / R)^2, the cosine's product formula gives
// 2 log(1 - s) + sum_m c_m s^m, where c_m = -(2 / m) (3^-2m + 5^-2m + 7^-2m + ...).

#include "cpu/attention/log.h"
#include "cpu/attention/points.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

constexpr int kPowers = 7;
constexpr float kSeries[kPowers] = {-0.467401100f,   -0.0146780316f,  -9.64717760e-4f, -7.75895126e-5f,
                                    -6.81654522e-6f, -6.28616160e-7f, -5.97830055e-8f};

class HardTerm final : public Term {
 public:
  HardTerm(const TermContext& context, const TermInputs& inputs)
      : points_(context, inputs), radius_(static_cast<float>(inputs.number("radius"))) {
    // The largest square whose rounded root is at most the radius.
    const double halfway = (double{radius_} + __builtin_nextafterf(radius_, kInfinity)) / 2;
    largest_square_ = static_cast<float>(halfway * halfway);
    if (largest_square_ > halfway * halfway) largest_square_ = __builtin_nextafterf(largest_square_, 0);
  }

  void begin_rows(const Tile& tile) override { points_.begin_rows(tile); }

  void add(const Tile& tile, float* logits) override {
    const bool extreme = points_.is_extreme();
    const auto hide = [logits, limit = extreme ? radius_ : largest_square_](int cell, Floats measure) {
      store(logits + cell, measure <= limit ? load(logits + cell) : splat(-kInfinity));
    };
    extreme ? points_.for_each_distance(tile, hide) : points_.for_each_square(tile, hide);
  }

  void differentiate(const Tile&, const float*) override {}

 private:
  Points points_;
  const float radius_;
  float largest_square_;
};

class SmoothTerm final : public Term {
 public:
  SmoothTerm(const TermContext& context, const TermInputs& inputs)
      : points_(context, inputs),
        per_square_(static_cast<float>(1 / (inputs.number("radius") * inputs.number("radius")))),
        shares_(context.scratch.floats(kTileCells)) {}

  void begin_rows(const Tile& tile) override { points_.begin_rows(tile); }

  void add(const Tile& tile, float* logits) override {
    float* const shares = shares_;
    points_.for_each_square(tile, [=, per_square = per_square_](int cell, Floats square) {
      store(shares + cell, square * per_square);
    });
    for_each_vector(tile, [=](int, int, int cell) {
      const Floats s = load(shares + cell);
      Floats series = splat(kSeries[kPowers - 1]);
      SIZEGEN_UNROLL
      for (int power = kPowers - 1; power > 0; --power) series = fma(series, s, splat(kSeries[power - 1]));
      const Floats bias = fma(series, s, 2 * log_of_normal(1 - s));
      store(logits + cell, s < 1 ? load(logits + cell) + bias : splat(-kInfinity));
    });
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (!points_.want_gradients()) return;
    for_each_vector(tile, [=, cells = shares_, per_square = per_square_](int, int, int cell) {
      const Floats s = load(cells + cell);
      Floats slope = splat(kPowers * kSeries[kPowers - 1]);
      SIZEGEN_UNROLL
      for (int power = kPowers - 1; power > 0; --power)
        slope = fma(slope, s, splat(power * kSeries[power - 1]));
      const Floats pull = load(logit_gradients + cell) * (slope - 2 / (1 - s)) * (2 * per_square);
      store(cells + cell, s < 1 ? pull : Floats{});
    });
    points_.differentiate(tile, shares_);
  }

  void end_rows(const Tile& tile) override { points_.end_rows(tile); }

 private:
  Points points_;
  const float per_square_;
  float* const shares_;  // s, of the current tile
};

void* make_within(const void* context, const TermInputs& inputs) {
  return (inputs.number("smooth") ? make_term<SmoothTerm> : make_term<HardTerm>)(context, inputs);
}

}  // namespace

extern const TermKind within_term{make_within};

}  // namespace sizegen::attention::SIZEGEN_ISA
