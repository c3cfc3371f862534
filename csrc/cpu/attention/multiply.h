// The three matrix products of a tile. `keys` and `key_sums` have a row for each of the block's keys.
#pragma once

#include "tile.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Features are summed in runs of this many, whose lanes fit the L1 cache.
constexpr Index kFeatureRun = 64;

// The operand of multiply_keys, which reads down the keys. Long rows would put all those reads in a few cache
// sets, so each tile of keys is transposed if enough `rows` read it.
struct KeyFeatures {
  KeyFeatures() = default;
  KeyFeatures(const Matrix& keys, Arena& arena, Index rows);

  const float* data;
  Index tile_stride, key_stride, feature_stride;
};

// For the same reason, the `rows` of multiply_rows are best this far apart: an odd number of cache lines.
constexpr Index spread(Index padded_features) {
  return padded_features % (2 * kLineFloats) == 0 ? padded_features + kLineFloats : padded_features;
}

// A patch of a product: sums[row][vector] += the sum over steps of a[row][step] * b[step][vector]
template <int kRows, int kVectors>
SIZEGEN_INLINE void add_products(Floats (&sums)[kRows][kVectors], const float* a, Index a_row_stride,
                                 Index a_step_stride, const float* b, Index b_stride, Index steps) {
#pragma GCC unroll 2
  for (Index step = 0; step < steps; ++step) {
    Floats line[kVectors];
    SIZEGEN_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) line[vector] = in_register(load(b + vector * kLanes));
    SIZEGEN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(a[row * a_row_stride]);
      SIZEGEN_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] = fma(factor, line[vector], sums[row][vector]);
    }
    a += a_step_stride;
    b += b_stride;
  }
}

// cells[key][row] = addend[key][row] + the sum over features of keys[key][feature] * lanes[feature][row]
void multiply_features(const Tile& tile, FloatRows keys, const float* lanes, Index features, float* cells,
                       Multiple addend = {});

// lanes[feature][row] += the sum over keys of keys[key][feature] * cells[key][row]
void multiply_keys(const Tile& tile, const KeyFeatures& keys, const float* cells, Index features,
                   float* lanes);

// key_sums[key][feature] += the sum over rows of cells[key][row] * rows[row][feature], where the rows of
// both have `padded_features`, a whole number of vectors.
void multiply_rows(const Tile& tile, const float* cells, FloatRows rows, Index padded_features,
                   float* key_sums);

}  // namespace sizegen::attention::SIZEGEN_ISA
