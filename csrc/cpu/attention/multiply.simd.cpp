// One register-blocked kernel serves all three products: C = A B + x D, where the elements of A are
// broadcast, and so may have any strides, and the rows of B, C and D are whole vectors.
//
// A patch of C stays in registers. With r rows and v vectors, a step loads r + v times for r v
// multiply-adds, and the processor does two of each a cycle. Past that balance and the 8 sums that hide the
// latency, a larger patch pays only in a product of few steps, which then starts and ends fewer patches.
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
  Multiple addend;  // laid out as C, which it may be
};

// SSE2 has no fused multiply-add, and needs a register for the product.
constexpr int kWidestPatch = kHasFma ? 4 : 2;

constexpr Index kFewSteps = 32;

constexpr int patch_rows(int vectors) {
  if (vectors == 1) return 8;
  if (kRegisters == 32) return vectors == 2 ? 8 : 4;
  return vectors == 4 ? 2 : 4;
}

template <int kRows, int kVectors>
SIZEGEN_INLINE void multiply_patch(const Multiplication& product, const float* a, const float* b, Index c) {
  Floats sums[kRows][kVectors] = {};
  add_products(sums, a, product.a_row_stride, product.a_step_stride, b, product.b_stride, product.steps);

  // Adding D last, not first, makes a long sum a sum of short ones.
  if (product.addend.cells) {
    const Floats factor = splat(product.addend.factor);
    SIZEGEN_UNROLL
    for (int row = 0; row < kRows; ++row) {
      SIZEGEN_UNROLL
      for (int vector = 0; vector < kVectors; ++vector)
        sums[row][vector] =
            fma(factor, load(product.addend.cells + c + row * product.c_stride + vector * kLanes),
                sums[row][vector]);
    }
  }
  SIZEGEN_UNROLL
  for (int row = 0; row < kRows; ++row) {
    SIZEGEN_UNROLL
    for (int vector = 0; vector < kVectors; ++vector)
      store(product.c + c + row * product.c_stride + vector * kLanes, sums[row][vector]);
  }
}

// Covers the rows from `row` on with patches of kRows, and what remains with shorter ones.
template <int kRows, int kVectors>
__attribute__((noinline)) void multiply_strip(const Multiplication& shared, Index row, Index vector) {
  const Multiplication product = shared;
  for (; row + kRows <= product.rows; row += kRows) {
    multiply_patch<kRows, kVectors>(product, product.a + row * product.a_row_stride,
                                    product.b + vector * kLanes, row * product.c_stride + vector * kLanes);
  }
  if constexpr (kRows > 1) {
    if (row < product.rows) multiply_strip<kRows == 6 ? 4 : kRows / 2, kVectors>(shared, row, vector);
  }
}

template <int kVectors = kWidestPatch>
void multiply(const Multiplication& product, Index vector = 0) {
  for (Index left; (left = product.vectors - vector) >= kVectors; vector += kVectors) {
    if (kVectors > 2 && left == kVectors + 1) break;  // a strip of one vector is bound by its loads
    if constexpr (kRegisters == 32 && kVectors == 4) {
      if (product.steps <= kFewSteps) {
        multiply_strip<6, 4>(product, 0, vector);
        continue;
      }
    }
    multiply_strip<patch_rows(kVectors), kVectors>(product, 0, vector);
  }
  if constexpr (kVectors > 1) multiply<kVectors - 1>(product, vector);
}

// multiply_rows for one vector of features, which would load a cell for each multiply-add. So the cells of
// two rows are loaded at once, and meet those rows' features zipped together.
template <int kKeys>
SIZEGEN_INLINE void multiply_zipped(const float* cells, const Floats* zipped, int rows, float* key_sums) {
  Floats sums[kKeys][2] = {};
  // Two loads from one cache line can share a cycle, so each key takes two such steps together.
  for (int row = 0; row < rows; row += 4) {
    Floats lines[4];
    SIZEGEN_UNROLL
    for (int i = 0; i < 4; ++i) lines[i] = in_register(zipped[row + i]);
    SIZEGEN_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      SIZEGEN_UNROLL
      for (int i = 0; i < 4; i += 2) {
        const Floats factors = splat_two(cells + key * kTileRows + row + i);
        sums[key][0] = fma(factors, lines[i], sums[key][0]);
        sums[key][1] = fma(factors, lines[i + 1], sums[key][1]);
      }
    }
  }
  SIZEGEN_UNROLL
  for (int key = 0; key < kKeys; ++key)
    accumulate(key_sums + key * kLanes,
               unzip_first(sums[key][0], sums[key][1]) + unzip_second(sums[key][0], sums[key][1]));
}

void multiply_narrow_rows(const Tile tile, const float* cells, FloatRows rows, float* key_sums) {
  Floats zipped[kTileRows];
  const auto padded = [&](int row) { return row < tile.rows ? load(rows[row]) : Floats{}; };
  for (int row = 0; row < round_up(tile.rows, 4); row += 2) {
    const Floats first = padded(row), second = padded(row + 1);
    zipped[row] = zip_low(first, second), zipped[row + 1] = zip_high(first, second);
  }
  constexpr int kKeys = kRegisters / 4;
  int key = 0;
  for (; key + kKeys <= tile.keys; key += kKeys)
    multiply_zipped<kKeys>(cells + key * kTileRows, zipped, tile.rows, key_sums + key * kLanes);
  for (; key < tile.keys; ++key)
    multiply_zipped<1>(cells + key * kTileRows, zipped, tile.rows, key_sums + key * kLanes);
}

}  // namespace

KeyFeatures::KeyFeatures(const Matrix& keys, Arena& arena, Index rows) {
  const bool reused = rows > kTileRows;
  if (!reused || keys.columns <= (rows > 4 * kTileRows ? kLineFloats : kFeatureRun)) {
    const FloatRows plain = float_rows(keys, arena, reused);
    data = plain.data, tile_stride = kTileKeys * plain.stride, key_stride = plain.stride, feature_stride = 1;
    return;
  }
  float* const copy = arena.floats(round_up(keys.rows, kTileKeys) * keys.columns);
  for (Index key = 0; key < keys.rows; key += kTileKeys)
    read(transposed(take_rows(keys, key, smaller(kTileKeys, keys.rows - key))), copy + key * keys.columns,
         kTileKeys);
  data = copy, tile_stride = kTileKeys * keys.columns, key_stride = 1, feature_stride = kTileKeys;
}

void multiply_features(const Tile& tile, FloatRows keys, const float* lanes, Index features, float* cells,
                       Multiple addend) {
  for (Index first = 0; first < features; first += kFeatureRun, addend = {cells}) {
    multiply({keys[tile.key] + first, keys.stride, 1, lanes + first * kTileRows, kTileRows, cells, kTileRows,
              tile.keys, tile.width / kLanes, smaller(kFeatureRun, features - first), addend});
  }
}

void multiply_keys(const Tile& tile, const KeyFeatures& keys, const float* cells, Index features,
                   float* lanes) {
  const float* const first = keys.data + tile.key / kTileKeys * keys.tile_stride;
  // The backward pass magnifies an output's error. Without fused products each step rounds twice, so the
  // sums are kept shorter.
  constexpr int kRun = kHasFma ? kTileKeys : 16;
  for (int key = 0; key < tile.keys; key += kRun) {
    multiply({first + key * keys.key_stride,
              keys.feature_stride,
              keys.key_stride,
              cells + key * kTileRows,
              kTileRows,
              lanes,
              kTileRows,
              features,
              tile.width / kLanes,
              smaller(kRun, tile.keys - key),
              {lanes}});
  }
}

void multiply_rows(const Tile& tile, const float* cells, FloatRows rows, Index padded_features,
                   float* key_sums) {
  float* const sums = key_sums + tile.key * padded_features;
  if (padded_features == kLanes) return multiply_narrow_rows(tile, cells, rows, sums);
  multiply({cells,
            kTileRows,
            1,
            rows.data,
            rows.stride,
            sums,
            padded_features,
            tile.keys,
            padded_features / kLanes,
            tile.rows,
            {sums}});
}

}  // namespace sizegen::attention::SIZEGEN_ISA
