// A table, interpolated linearly at |x_i - y_j|.

#include "cpu/attention/points.h"
#include "cpu/attention/table.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

// The sums of gradient and of gradient * fraction over the pairs that follow a knot.
using Moments = TwoDoubles;

// For each knot, its value and the rise from there to the next knot.
class Pieces {
 public:
  Pieces(const Matrix& table, Arena& scratch)
      : size_(table.columns),
        values_(allocate_table(scratch, size_)),
        rises_(allocate_table(scratch, size_)),
        interleaved_(scratch.floats(2 * size_)) {
    read(table, values_, 0);
    for (Index knot = 0; knot < size_; ++knot) {
      if (knot + 1 < size_ && values_[knot] != -kInfinity) rises_[knot] = values_[knot + 1] - values_[knot];
      has_cliff_ |= rises_[knot] == -kInfinity;
      interleaved_[2 * knot] = values_[knot];
      interleaved_[2 * knot + 1] = rises_[knot];
    }
  }

  // Whether a rise is -inf, which must not be multiplied by 0.
  bool has_cliff() const { return has_cliff_; }

  // Calls visit(cell, value, rise) for each vector of a tile of knots.
  template <class Visit>
  void for_each(const Tile& tile, const float* knots, Visit visit) const {
    with_table_vectors<kMostPermutedVectors / 2>(size_, [=, table = *this](auto vectors) {
      for_each_vector(tile, [=](int, int, int cell) {
        constexpr int kVectors = decltype(vectors)::value;
        if constexpr (kVectors == 0) {
          const Pairs pairs = gather_pairs(table.interleaved_, knots + cell);
          visit(cell, pairs.first, pairs.second);
        } else {
          const Ints knot = Ints(load(knots + cell));
          visit(cell, look_up<kVectors>(table.values_, knot), look_up<kVectors>(table.rises_, knot));
        }
      });
    });
  }

 private:
  Index size_;
  float *values_, *rises_, *interleaved_;
  bool has_cliff_ = false;
};

// Finite, so that distance 0 falls on the first knot however small the cutoff is.
float knots_per_unit(int last_knot, double cutoff) {
  const double exact = last_knot / cutoff;
  return exact < __FLT_MAX__ ? static_cast<float>(exact) : __FLT_MAX__;
}

class RadialTerm final : public Term {
 public:
  RadialTerm(const TermContext& context, const TermInputs& inputs)
      : points_(context, inputs),
        pieces_(context.parameters(inputs.operand("table").values), context.scratch),
        last_knot_(static_cast<int>(inputs.operand("table").values.size[3] - 1)),
        knots_per_unit_(knots_per_unit(last_knot_, inputs.number("cutoff"))),
        knots_(context.scratch.floats(kTileCells)),
        fractions_(context.scratch.floats(kTileCells)),
        distances_(points_.want_gradients() ? context.scratch.floats(kTileCells) : nullptr),
        spare_(context.spare),
        table_sums_(context.parameter_sums(inputs.operand("table").gradient)) {
    if (table_sums_) histogram_ = Histogram<Moments>(context.scratch, last_knot_ + 1);
  }

  void begin_rows(const Tile& tile) override { points_.begin_rows(tile); }

  void add(const Tile& tile, float* logits) override {
    locate(tile);
    const float* const fractions = fractions_;
    if (pieces_.has_cliff()) {
      pieces_.for_each(tile, knots_, [=](int cell, Floats value, Floats rise) {
        const Floats fraction = load(fractions + cell);
        accumulate(logits + cell, fraction == 0 ? value : fma(fraction, rise, value));
      });
    } else {
      pieces_.for_each(tile, knots_, [=](int cell, Floats value, Floats rise) {
        accumulate(logits + cell, fma(load(fractions + cell), rise, value));
      });
    }
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (distances_) differentiate_points(tile, logit_gradients);
    if (table_sums_) differentiate_table(tile, logit_gradients);
  }

  void end_rows(const Tile& tile) override { points_.end_rows(tile); }

  void end_block() override {
    if (!table_sums_) return;
    for (int knot = 0; knot <= last_knot_; ++knot) {
      const Moments moments = histogram_.total(knot);
      table_sums_[knot] += moments[0] - moments[1];
      if (knot < last_knot_) table_sums_[knot + 1] += moments[1];
    }
  }

 private:
  void locate(const Tile& tile) const {
    float *const knots = knots_, *const fractions = fractions_, *const distances = distances_;
    points_.for_each_distance(
        tile, [=, last = last_knot_, per_unit = knots_per_unit_](int cell, Floats distance) {
          const Floats position = min(splat(static_cast<float>(last)), distance * per_unit);
          const Ints knot = limit(truncate(position), last);
          store(knots + cell, Floats(knot));
          store(fractions + cell, position - convert<Floats>(knot));
          if (distances) store(distances + cell, distance);
        });
  }

  void differentiate_points(const Tile& tile, const float* gradients) {
    pieces_.for_each(
        tile, knots_,
        [gradients, cells = distances_, per_unit = knots_per_unit_](int cell, Floats, Floats rise) {
          const Floats gradient = load(gradients + cell) * (rise == -kInfinity ? Floats{} : rise) * per_unit;
          store(cells + cell, Points::pull(gradient, load(cells + cell)));
        });
    points_.differentiate(tile, distances_);
  }

  // Destroys the knots and the fractions. Zipping puts the two addends of each pair side by side.
  void differentiate_table(const Tile& tile, const float* gradients) const {
    float *const low = fractions_, *const high = spare_;
    for_each_vector(tile, [=](int, int, int cell) {
      const Floats gradient = load(gradients + cell), product = gradient * load(low + cell);
      store(low + cell, zip_low(gradient, product));
      store(high + cell, zip_high(gradient, product));
    });
    histogram_.add(tile, knots_, [=](int first, int lane) {
      return load_two_as_doubles((lane % 4 < 2 ? low : high) + first + lane / 4 * 4 + lane % 2 * 2);
    });
  }

  Points points_;
  const Pieces pieces_;
  const int last_knot_;
  const float knots_per_unit_;
  // Of the current tile: the knot before each distance, and the fraction of the way to the next.
  float* const knots_;
  float* const fractions_;
  float* const distances_;
  float* const spare_;
  double* const table_sums_;
  Histogram<Moments> histogram_;
};

}  // namespace

extern const TermKind radial_term{make_term<RadialTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
