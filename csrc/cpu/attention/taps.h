// Reading kTaps neighbouring knots of a table in every lane, and the reverse: adding to their gradients.
// Neighbours share one load and one addition, which is several times faster than a gather for each.
#pragma once

#include "table.h"
#include "term.h"

namespace sizegen::attention::SIZEGEN_ISA {

template <int kTaps>
struct Taps {
  Floats at[kTaps];
};

// Puts the taps of each lane side by side, at `place_of(lane)`. With four taps it is its own inverse.
SIZEGEN_INLINE Taps<1> zipped(const Taps<1>& x) { return x; }
SIZEGEN_INLINE Taps<2> zipped(const Taps<2>& x) { return {zip_low(x.at[0], x.at[1]), zip_high(x.at[0], x.at[1])}; }
SIZEGEN_INLINE Taps<4> zipped(const Taps<4>& x) {
  const Taps<2> even = zipped(Taps<2>{x.at[0], x.at[2]}), odd = zipped(Taps<2>{x.at[1], x.at[3]});
  const Taps<2> low = zipped(Taps<2>{even.at[0], odd.at[0]}), high = zipped(Taps<2>{even.at[1], odd.at[1]});
  return {low.at[0], low.at[1], high.at[0], high.at[1]};
}

template <int kTaps>
constexpr int place_of(int lane) {
  return lane % 4 * kTaps / 4 * kLanes + lane / 4 * 4 + lane % 4 * kTaps % 4;
}

// knots[index], knots[index + 1], ... for the int32 indices stored at `indices`. kVectors is as in `look_up`.
template <int kTaps, int kVectors>
SIZEGEN_INLINE Taps<kTaps> read_taps(const float* knots, const float* indices) {
  Taps<kTaps> taps;
  if constexpr (kVectors > 0) {
    SIZEGEN_UNROLL
    for (int tap = 0; tap < kTaps; ++tap) taps.at[tap] = look_up<kVectors>(knots + tap, Ints(load(indices)));
  } else if constexpr (kTaps == 2) {
    const Pairs pairs = gather_pairs(knots, indices);
    taps = {pairs.first, pairs.second};
  } else {
    SIZEGEN_UNROLL
    for (int lane = 0; lane < 4; ++lane) {
      taps.at[lane] = join_fours([=](int group) {
        return load_as<Four>(knots + load_as<std::uint32_t>(indices + 4 * group + lane));
      });
    }
    taps = zipped(taps);
  }
  return taps;
}

// The gradient of a table on one block. A piece is a place where kTaps knots start.
template <int kTaps>
class TapSums {
 public:
  // Knots past the end of the gradient are left out.
  TapSums(const TermContext& context, const Array& gradient, Index pieces)
      : context_(context), gradient_(gradient.data ? context.parameters(gradient) : Matrix{}), pieces_(pieces) {
    if (!gradient.data) return;
    const Index pairs = context.block.rows * context.block.keys;
    const bool holds_every_tap = pieces + kTaps - 1 <= gradient_.columns;
    // Clearing and committing a long table would cost more than listing what each pair adds to it.
    if (holds_every_tap && pieces > 2 * pairs) return;
    totals_ = sums_ = context.deferred.doubles(gradient_);
    // An addition waits for any before it that it overlaps. So, as far as the L1 cache holds them, each piece
    // has sums of its own, and several copies that the rows take in turn.
    const Index room = smaller(kCachedSums, pairs / 2);
    if (holds_every_tap && pieces * kTaps > room) return;
    shift_ = __builtin_ctz(kTaps);
    while (1 << shift_ < kMostCopies * kTaps && pieces << shift_ <= room / 2) ++shift_;
    if (shift_ > 0) sums_ = reinterpret_cast<double*>(context.scratch.zeros(2 * pieces << shift_));
  }

  bool are_wanted() const { return gradient_.data; }

  // addends(cell) gives the Taps of a vector. Overwrites the spare tile.
  template <class Addends>
  void add(const Tile tile, const float* pieces, Addends addends) const {
    float *const places = context_.spare, *const values = places + kStripCells;
    for (int key = 0; key < tile.keys; key += kStripKeys) {
      Tile strip = tile;
      strip.keys = static_cast<int>(smaller(kStripKeys, tile.keys - key));
      for_each_vector(strip, [=, shift = shift_, first = key * kTileRows](int, int lane, int cell) {
        const Ints copy = (lane_indices() + lane) * kTaps & ((1 << shift) - 1);
        store(places + cell, Floats(Ints(load(pieces + first + cell)) << shift | copy));
        const Taps<kTaps> own = zipped(addends(first + cell));
        SIZEGEN_UNROLL
        for (int tap = 0; tap < kTaps; ++tap) store(values + cell * kTaps + tap * kLanes, own.at[tap]);
      });
      sums_ ? scatter(strip, places, values) : list(strip, places, values);
    }
  }

  void end_block() const {
    for (Index place = 0; shift_ > 0 && place < pieces_ << shift_; ++place)
      if (const Index knot = (place >> shift_) + place % kTaps; knot < gradient_.columns)
        totals_[knot] += sums_[place];
  }

 private:
  static constexpr int kStripKeys = 8, kStripCells = kStripKeys * kTileRows;
  static constexpr Index kCachedSums = 4096;
  static constexpr int kMostCopies = 8;

  void scatter(const Tile strip, const float* places, const float* values) const {
    for_each_vector(strip, [=, sums = sums_](int, int, int cell) {
      SIZEGEN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        accumulate_as_doubles<kTaps>(sums + load_as<std::uint32_t>(places + cell + lane),
                                     values + cell * kTaps + place_of<kTaps>(lane));
    });
  }

  void list(const Tile strip, const float* places, const float* values) const {
    Matrix entries = gradient_;
    entries.columns = strip.keys * strip.rows * kTaps;
    Id* ids = context_.deferred.ids(entries.columns);
    entries.column_ids = ids;
    double* sums = context_.deferred.doubles(entries);
    for (int key = 0; key < strip.keys; ++key) {
      for (int cell = key * kTileRows; cell < key * kTileRows + strip.rows; ++cell) {
        const float* const own = values + (cell - cell % kLanes) * kTaps + place_of<kTaps>(cell % kLanes);
        for (int tap = 0; tap < kTaps; ++tap) *ids++ = load_as<Id>(places + cell) + tap, *sums++ = own[tap];
      }
    }
  }

  const TermContext& context_;
  const Matrix gradient_;
  const Index pieces_;
  double *totals_ = nullptr, *sums_ = nullptr;  // a piece's sums start at `piece << shift_`
  int shift_ = 0;
};

}  // namespace sizegen::attention::SIZEGEN_ISA
