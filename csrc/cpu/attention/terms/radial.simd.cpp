// A table, interpolated at |x_i - y_j|. It serves `Radial`, whose operand is `table`, and the terms of
// sizegen/rpe/_splines.py, whose `knots` are padded already and may have a row for each pair of types.

#include "cpu/attention/points.h"
#include "cpu/attention/taps.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

// Of a piece, at the share t of the way: its value, its slope, and the weights of its knots times g.
struct Linear {
  static constexpr int kTaps = 2;

  // A rise may be -inf, which must not be multiplied by 0.
  static SIZEGEN_INLINE Floats rise(const Taps<2>& knots) {
    return knots.at[0] == -kInfinity ? Floats{} : knots.at[1] - knots.at[0];
  }
  static SIZEGEN_INLINE Floats value(const Taps<2>& knots, Floats t) {
    return t == 0 ? knots.at[0] : fma(t, rise(knots), knots.at[0]);
  }
  static SIZEGEN_INLINE Floats slope(const Taps<2>& knots, Floats) {
    return rise(knots) == -kInfinity ? Floats{} : rise(knots);
  }
  static SIZEGEN_INLINE Taps<2> weights(Floats g, Floats t) { return {g * (1 - t), g * t}; }
};

// Catmull-Rom's piece between the second knot and the third.
struct Cubic {
  static constexpr int kTaps = 4;

  static SIZEGEN_INLINE Taps<4> powers(const Taps<4>& knots) {
    const Floats rise = knots.at[2] - knots.at[1], first_slope = (knots.at[2] - knots.at[0]) * 0.5f;
    const Floats bend = rise - first_slope, cubic = (knots.at[3] - knots.at[1]) * 0.5f - rise - bend;
    return {knots.at[1], first_slope, bend - cubic, cubic};
  }
  static SIZEGEN_INLINE Floats value(const Taps<4>& knots, Floats t) {
    const Taps<4> c = powers(knots);
    return fma(fma(fma(c.at[3], t, c.at[2]), t, c.at[1]), t, c.at[0]);
  }
  static SIZEGEN_INLINE Floats slope(const Taps<4>& knots, Floats t) {
    const Taps<4> c = powers(knots);
    return fma(fma(3 * c.at[3], t, 2 * c.at[2]), t, c.at[1]);
  }
  static SIZEGEN_INLINE Taps<4> weights(Floats g, Floats t) {
    const Floats rest = 1 - t, both = g * t * rest * 0.5f, before = -both * rest, after = -both * t;
    const Floats high = g * t * t * (3 - 2 * t);
    return {before, g - high - after, high - before, after};
  }
};

struct Table {
  const float* knots;
  const Array& gradient;
  Index pieces;    // of all types
  float last;      // knot of each type
  float per_unit;  // the knots in a unit of length

  static Table of(const TermContext& context, const TermInputs& inputs, int taps) {
    const Operand &padded = inputs.operand("knots"), &plain = inputs.operand("table");
    if (padded.values.data) {
      const Matrix row = context.parameters(padded.values);
      const Index pieces = row.columns - taps + 1;
      return {pieces > kMostPermutedVectors * kLanes ? context.read_parameters(padded.values)
                                                     : copy(row, context),
              padded.gradient, pieces, static_cast<float>(inputs.number("last")),
              static_cast<float>(inputs.number("per_unit"))};
    }
    const Matrix row = context.parameters(plain.values);
    // Finite, so that distance 0 falls on the first knot however small the cutoff is.
    const double per_unit = (row.columns - 1) / inputs.number("cutoff");
    return {copy(row, context), plain.gradient, row.columns, static_cast<float>(row.columns - 1),
            per_unit < __FLT_MAX__ ? static_cast<float>(per_unit) : __FLT_MAX__};
  }

  // The last knot follows itself, so its piece is constant.
  static const float* copy(const Matrix& row, const TermContext& context) {
    float* const knots = allocate_table(context.scratch, row.columns + 1);
    read(row, knots, 0);
    knots[row.columns] = knots[row.columns - 1];
    return knots;
  }
};

template <class Piece>
class RadialTerm final : public Term {
 public:
  RadialTerm(const TermContext& context, const TermInputs& inputs)
      : points_(context, inputs),
        table_(Table::of(context, inputs, Piece::kTaps)),
        sums_(context, table_.gradient, table_.pieces),
        tiles_(context, points_.want_gradients() ? 3 : 2),
        pulls_(context.spare) {
    if (!inputs.operand("start").values.data) return;
    starts_ = block_rows(inputs.operand("start").values, context.block);
    key_starts_ = context.scratch.floats(context.block.keys);
    read(transposed(block_keys(inputs.operand("key_start").values, context.block, 0)), key_starts_, 0);
  }

  void begin_rows(const Tile& tile) override {
    points_.begin_rows(tile);
    if (key_starts_) read_lanes(starts_, tile, start_lanes_);
  }

  void add(const Tile& tile, float* logits) override {
    pieces_ = tiles_.at(tile), shares_ = pieces_ + kTileCells;
    if (points_.want_gradients()) distances_ = shares_ + kTileCells;
    if (!tiles_.are_filled()) locate(tile);
    for_each_piece(tile, [=](int cell, const auto& knots, Floats share) {
      accumulate(logits + cell, Piece::value(knots, share));
    });
  }

  void differentiate(const Tile& tile, const float* gradients) override {
    if (distances_) {
      for_each_piece(tile, [gradients, distances = distances_, pulls = pulls_, per_unit = table_.per_unit](
                               int cell, const auto& knots, Floats share) {
        const Floats gradient = load(gradients + cell) * Piece::slope(knots, share) * per_unit;
        store(pulls + cell, Points::pull(gradient, load(distances + cell)));
      });
      points_.differentiate(tile, pulls_);
    }
    if (!sums_.are_wanted()) return;
    sums_.add(tile, pieces_, [gradients, shares = shares_](int cell) {
      return Piece::weights(load(gradients + cell), load(shares + cell));
    });
  }

  void end_rows(const Tile& tile) override { points_.end_rows(tile); }
  void end_block() override { sums_.end_block(); }

 private:
  void locate(const Tile& tile) const {
    float *const pieces = pieces_, *const shares = shares_, *const distances = distances_;
    const int last_piece = static_cast<int>(table_.pieces - 1);
    points_.for_each_distance(
        tile, [=, last = splat(table_.last), per_unit = table_.per_unit](int cell, Floats distance) {
          const Floats position = min(last, distance * per_unit);
          const Ints piece = limit(truncate(position), last_piece);
          store(pieces + cell, Floats(piece));
          store(shares + cell, position - convert<Floats>(piece));
          if (distances) store(distances + cell, distance);
        });
    if (!key_starts_) return;
    for_each_vector(
        tile, [=, rows = start_lanes_, keys = key_starts_ + tile.key](int key, int lane, int cell) {
          const Words start = load_as<std::uint32_t>(keys + key) - Words(load(rows + lane));
          store(pieces + cell, Floats(limit(Ints(Words(load(pieces + cell)) + start), last_piece)));
        });
  }

  // Calls visit(cell, knots, share) for each vector of the tile.
  template <class Visit>
  void for_each_piece(const Tile& tile, Visit visit) const {
    const float *const knots = table_.knots, *const pieces = pieces_, *const shares = shares_;
    with_table_vectors<kMostPermutedVectors / 2>(table_.pieces, [&](auto vectors) {
      for_each_vector(tile, [=](int, int, int cell) {
        visit(cell, read_taps<Piece::kTaps, decltype(vectors)::value>(knots, pieces + cell),
              load(shares + cell));
      });
    });
  }

  Points points_;
  const Table table_;
  const TapSums<Piece::kTaps> sums_;
  const SharedTiles tiles_;
  // Of the current tile: the piece of each distance, and the share of the way through it.
  float *pieces_ = nullptr, *shares_ = nullptr, *distances_ = nullptr;
  float* const pulls_;
  // With types, a pair's pieces start at the key's number less the query's. These floats hold int32 bits.
  Matrix starts_{};
  float* key_starts_ = nullptr;
  alignas(kCacheLine) float start_lanes_[kTileRows];
};

void* make_radial(const void* context, const TermInputs& inputs) {
  const bool cubic = inputs.operand("knots").values.data && inputs.number("cubic");
  return (cubic ? make_term<RadialTerm<Cubic>> : make_term<RadialTerm<Linear>>)(context, inputs);
}

Sharing sharing(const TermInputs& inputs) {
  constexpr int kLocatingCost = 8;
  return {2, Points::square_cost(inputs) + Points::kRootCost + kLocatingCost};
}

}  // namespace

extern const TermKind radial_term{make_radial, sharing};

}  // namespace sizegen::attention::SIZEGEN_ISA
