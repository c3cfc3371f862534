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
      : points_(context, inputs),
        measures_(context),
        is_alone_(context.block.turns == 1),
        radius_(static_cast<float>(inputs.number("radius"))) {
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
    const auto for_each_measure = [&](auto visit) {
      extreme ? points_.for_each_distance(tile, visit) : points_.for_each_square(tile, visit);
    };
    if (is_alone_) return for_each_measure(hide);
    float* const measures = measures_.at(tile);
    if (!measures_.are_filled())
      for_each_measure([=](int cell, Floats measure) { store(measures + cell, measure); });
    for_each_vector(tile, [=](int, int, int cell) { hide(cell, load(measures + cell)); });
  }

  void differentiate(const Tile&, const float*) override {}

 private:
  Points points_;
  const SharedTiles measures_;  // squared distances or, in an extreme tile, distances
  const bool is_alone_;
  const float radius_;
  float largest_square_;
};

class SmoothTerm final : public Term {
 public:
  SmoothTerm(const TermContext& context, const TermInputs& inputs)
      : points_(context, inputs),
        per_square_(static_cast<float>(1 / (inputs.number("radius") * inputs.number("radius")))),
        tiles_(context, 2),
        pulls_(context.spare) {}

  void begin_rows(const Tile& tile) override { points_.begin_rows(tile); }

  void add(const Tile& tile, float* logits) override {
    if (!tiles_.are_filled()) fill(tile);
    for_each_vector(tile, [=, biases = tiles_.at(tile)](int, int, int cell) {
      const Floats bias = load(biases + cell);
      store(logits + cell, bias == -kInfinity ? bias : load(logits + cell) + bias);
    });
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (!points_.want_gradients()) return;
    for_each_vector(tile, [=, slopes = tiles_.at(tile) + kTileCells, pulls = pulls_](int, int, int cell) {
      const Floats slope = load(slopes + cell);
      store(pulls + cell, slope == 0 ? slope : load(logit_gradients + cell) * slope);
    });
    points_.differentiate(tile, pulls_);
  }

  void end_rows(const Tile& tile) override { points_.end_rows(tile); }

 private:
  void fill(const Tile& tile) const {
    float *const biases = tiles_.at(tile), *const shares = biases + kTileCells;
    points_.for_each_square(tile, [=, per_square = per_square_](int cell, Floats square) {
      store(shares + cell, square * per_square);
    });
    for_each_vector(tile, [=](int, int, int cell) {
      const Floats s = load(shares + cell);
      Floats series = splat(kSeries[kPowers - 1]);
      SIZEGEN_UNROLL
      for (int power = kPowers - 1; power > 0; --power) series = fma(series, s, splat(kSeries[power - 1]));
      const Floats bias = fma(series, s, 2 * log_of_normal(1 - s));
      store(biases + cell, s < 1 ? bias : splat(-kInfinity));
    });
    if (!points_.want_gradients()) return;
    for_each_vector(tile, [=, per_square = per_square_](int, int, int cell) {
      const Floats s = load(shares + cell);
      Floats slope = splat(kPowers * kSeries[kPowers - 1]);
      SIZEGEN_UNROLL
      for (int power = kPowers - 1; power > 0; --power)
        slope = fma(slope, s, splat(power * kSeries[power - 1]));
      store(shares + cell, s < 1 ? (slope - 2 / (1 - s)) * (2 * per_square) : Floats{});
    });
  }

  Points points_;
  const float per_square_;
  const SharedTiles
      tiles_;  // the bias; and s, which a gradient turns into the bias's slope over the distance
  float* const pulls_;
};

void* make_within(const void* context, const TermInputs& inputs) {
  return (inputs.number("smooth") ? make_term<SmoothTerm> : make_term<HardTerm>)(context, inputs);
}

Sharing sharing(const TermInputs& inputs) {
  constexpr int kFadeCost = 30;
  const int cost = Points::square_cost(inputs);
  return inputs.number("smooth") ? Sharing{2, cost + kFadeCost} : Sharing{1, cost};
}

}  // namespace

extern const TermKind within_term{make_within, sharing};

}  // namespace sizegen::attention::SIZEGEN_ISA
