// weight * |x_i - y_j|.

#include "cpu/attention/points.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

// The weight's gradient is the sum of dS * distance. In exact arithmetic each row's dS sums to zero; what
// rounding leaves of that sum, times a typical distance, would be most of the error. So the blocks report
// these four sums, and the distances are centred at the end. A gradient of the log-sum-exp makes that sum
// more than rounding, and it is then reported as 0.
enum DistanceSum { kGradientTimesDistance, kGradient, kMagnitudeTimesDistance, kMagnitude, kDistanceSums };

double centred(const double* sums) {
  const double typical = sums[kMagnitude] > 0 ? sums[kMagnitudeTimesDistance] / sums[kMagnitude] : 0;
  return sums[kGradientTimesDistance] - typical * sums[kGradient];
}

// The typical distance need not be exact, so of each run of keys only the first counts towards it.
void add_distance_sums(const Tile tile, const float* gradients, const float* distances, double* totals) {
  Floats sums[kDistanceSums] = {};
  for (int lane = 0; lane < tile.width; lane += kLanes) {
    Floats products[kKeyRun] = {}, plain[kKeyRun] = {};
    for_each_key_run(tile, [&](auto run, int key) {
      SIZEGEN_UNROLL
      for (int i = 0; i < run.value; ++i) {
        const int cell = (key + i) * kTileRows + lane;
        const Floats gradient = in_register(load(gradients + cell)), distance = load(distances + cell);
        products[i] = fma(gradient, distance, products[i]);
        plain[i] += gradient;
        if (i > 0) continue;
        sums[kMagnitudeTimesDistance] = fma(abs(gradient), distance, sums[kMagnitudeTimesDistance]);
        sums[kMagnitude] += abs(gradient);
      }
    });
    SIZEGEN_UNROLL
    for (int i = 0; i < kKeyRun; ++i)
      sums[kGradientTimesDistance] += products[i], sums[kGradient] += plain[i];
  }
  for (int which = 0; which < kDistanceSums; ++which) totals[which] += sum_lanes(sums[which]);
}

class DistanceTerm final : public Term {
 public:
  DistanceTerm(const TermContext& context, const TermInputs& inputs)
      : points_(context, inputs),
        weight_(*context.read_parameters(inputs.operand("weight").values)),
        weight_sums_(context.parameter_sums(inputs.operand("weight").gradient)),
        rows_sum_to_zero_(!context.problem.lse_upstream.data),
        distances_(context),
        pulls_(context.spare) {}

  void begin_rows(const Tile& tile) override { points_.begin_rows(tile); }

  void add(const Tile& tile, float* logits) override {
    for_each_vector(
        tile, [logits, distances = as_multiple(tile).cells, weight = splat(weight_)](int, int, int cell) {
          store(logits + cell, fma(weight, load(distances + cell), load(logits + cell)));
        });
  }

  Multiple as_multiple(const Tile& tile) override {
    float* const distances = distances_.at(tile);
    if (!distances_.are_filled())
      points_.for_each_distance(tile, [=](int cell, Floats distance) { store(distances + cell, distance); });
    return {distances, weight_};
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    const float* const distances = distances_.at(tile);
    if (weight_sums_) add_distance_sums(tile, logit_gradients, distances, weight_sums_);
    if (weight_sums_ && !rows_sum_to_zero_) weight_sums_[kGradient] = 0;
    if (!points_.want_gradients()) return;
    for_each_vector(tile, [=, weight = weight_, pulls = pulls_](int, int, int cell) {
      store(pulls + cell, Points::pull(load(logit_gradients + cell) * weight, load(distances + cell)));
    });
    points_.differentiate(tile, pulls_);
  }

  void end_rows(const Tile& tile) override { points_.end_rows(tile); }

 private:
  Points points_;
  const float weight_;
  double* const weight_sums_;
  const bool rows_sum_to_zero_;
  const SharedTiles distances_;
  float* const pulls_;
};

Sharing sharing(const TermInputs& inputs) { return {1, Points::square_cost(inputs) + Points::kRootCost}; }

}  // namespace

extern const TermKind distance_term{make_term<DistanceTerm>, sharing, kDistanceSums, centred};

}  // namespace sizegen::attention::SIZEGEN_ISA
