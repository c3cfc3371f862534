// One register-blocked kernel serves all three products: C (+)= A B, where the elements of A are
// broadcast, and so may have any strides, and the rows of B and C are whole vectors.
//
// A patch of C stays in registers. With r rows and v vectors, a step loads r + v times for r v
// multiply-adds, and the processor does two of each a cycle. Past that balance and the 8 sums that hide the
// latency, a larger patch only lengthens the burst of stores at its end, which stalls the next patch.
// Every element is summed in the same order whatever its patch, so the backward pass recomputes exactly
// the logits of the forward pass.

#include "multiply.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

struct Multiplication {
  const float* a;
  Index a_row_stride, a_step_stride;
  const float* b;
  Index b_stride;
  float* c;
  Index c_stride;
  Index rows, vectors, steps;
  Result result;
};

// SSE2 has no fused multiply-add, and needs a register for the product.
constexpr int kWidestPatch = kHasFma ? 4 : 2;

constexpr int patch_rows(int vectors) {
  if (vectors == 1) return 8;
  if (kRegisters == 32) return vectors == 2 ? 8 : 4;
  return vectors == 4 ? 2 : 4;
}

template <int kRows, int kVectors>
SIZEGEN_INLINE void multiply_patch(const Multiplication& product, const float* a, const float* b, float* c) {
  Floats sums[kRows][kVectors] = {};
#pragma GCC unroll 2
  for (Index step = 0; step < product.steps; ++step) {
    Floats line[kVectors];
    SIZEGEN_UNROLL
    for (int vector = 0; vector < kVectors; ++vector) line[vector] = in_register(load(b + vector * kLanes));
    SIZEGEN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      const Floats factor = splat(a[row * product.a_row_stride]);
      SIZEGEN_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] = fma(factor, line[vector], sums[row][vector]);
    }
    a += product.a_step_stride;
    b += product.b_stride;
  }

  // Adding C last, not first, makes a long sum a sum of short ones.
  if (product.result == Result::kAdd) {
    SIZEGEN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SIZEGEN_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] += load(c + row * product.c_stride + vector * kLanes);
    }
  }
  SIZEGEN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    SIZEGEN_UNROLL
    for (int vector = 0; vector < kVectors; ++vector)
      store(c + row * product.c_stride + vector * kLanes, sums[row][vector]);
  }
}

// Covers the rows from `row` on with patches of kRows, and what remains with shorter ones.
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_strip(const Multiplication& shared, Index row, Index vector) {
  const Multiplication product = shared;
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_patch<kRows, kVectors>(product, product.a + row * product.a_row_stride,
                                    product.b + vector * kLanes,
                                    product.c + row * product.c_stride + vector * kLanes);
  }
  if constexpr (kRows > 1) {
    if (row < product.rows) multiply_strip<kRows / 2, kVectors>(shared, row, vector);
  }
}

template <int kVectors = kWidestPatch>
void multiply(const Multiplication& product, Index vector = 0) {
  for (Index left; (left = product.vectors - vector) >= kVectors; vector += kVectors) {
    if (kVectors > 2 && left == kVectors + 1) break;  // a strip of one vector is bound by its loads
    multiply_strip<patch_rows(kVectors), kVectors>(product, 0, vector);
  }
  if constexpr (kVectors > 1) multiply<kVectors - 1>(product, vector);
}

}  // namespace

KeyFeatures::KeyFeatures(const Matrix& keys, Arena& arena, bool reused) {
  if (!reused || keys.columns <= kLineFloats) {
    const FloatRows rows = float_rows(keys, arena, reused);
    data = rows.data, tile_stride = kTileKeys * rows.stride, key_stride = rows.stride, feature_stride = 1;
    return;
  }
  float* const copy = arena.floats(round_up(keys.rows, kTileKeys) * keys.columns);
  for (Index key = 0; key < keys.rows; key += kTileKeys)
    read(transposed(take_rows(keys, key, smaller(kTileKeys, keys.rows - key))), copy + key * keys.columns,
         kTileKeys);
  data = copy, tile_stride = kTileKeys * keys.columns, key_stride = 1, feature_stride = kTileKeys;
}

void multiply_features(const Tile& tile, FloatRows keys, const float* lanes, Index features, float* cells,
                       Result result) {
  for (Index first = 0; first < features; first += kFeatureRun, result = Result::kAdd) {
    multiply({keys[tile.key] + first, keys.stride, 1, lanes + first * kTileRows, kTileRows, cells, kTileRows,
              tile.keys, tile.width / kLanes, smaller(kFeatureRun, features - first), result});
  }
}

void multiply_keys(const Tile& tile, const KeyFeatures& keys, const float* cells, Index features,
                   float* lanes) {
  const float* const first = keys.data + tile.key / kTileKeys * keys.tile_stride;
  // The backward pass magnifies an output's error. Without fused products each step rounds twice, so the
  // sums are kept shorter.
  constexpr int kRun = kHasFma ? kTileKeys : 16;
  for (int key = 0; key < tile.keys; key += kRun) {
    multiply({first + key * keys.key_stride, keys.feature_stride, keys.key_stride, cells + key * kTileRows,
              kTileRows, lanes, kTileRows, features, tile.width / kLanes, smaller(kRun, tile.keys - key),
              Result::kAdd});
  }
}

void multiply_rows(const Tile& tile, const float* cells, FloatRows rows, Index padded_features,
                   float* key_sums) {
  multiply({cells, kTileRows, 1, rows.data, rows.stride, key_sums + tile.key * padded_features,
            padded_features, tile.keys, padded_features / kLanes, tile.rows, Result::kAdd});
}

}  // namespace sizegen::attention::SIZEGEN_ISA
