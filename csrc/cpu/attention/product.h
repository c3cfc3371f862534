// scale * left_i . right_j: the product of queries and keys, and that of low-rank factors.
#pragma once

#include "multiply.h"
#include "term.h"

namespace sizegen::attention::SIZEGEN_ISA {

constexpr int kRunVectors = 4;

struct Factor {
  const Array& values;
  const Array& gradient;
};

inline void scale_in_place(float* values, Index rows, Index width, Index stride, float scale) {
  if (scale == 1) return;
  for (Index row = 0; row < rows; ++row, values += stride)
    for (Index lane = 0; lane < width; lane += kLanes) store(values + lane, load(values + lane) * scale);
}

class ProductTerm : public Term {
 public:
  ProductTerm(const TermContext& context, Factor left, Factor right, Index right_head, float scale)
      : scale_(scale),
        features_(left.values.size[3]),
        padded_features_(round_up(features_, kLanes)),
        left_(block_rows(left.values, context.block)),
        right_(float_rows(block_keys(right.values, context.block, right_head), context.scratch,
                          context.block.rows > kTileRows)),
        left_lanes_(context.scratch.floats(features_ * kTileRows)) {
    if (left.gradient.data) {
      left_sums_ = context.deferred.floats(block_rows(left.gradient, context.block), features_);
      right_features_ = KeyFeatures(matrix_of(right_.data, context.block.keys, features_, right_.stride),
                                    context.scratch, context.block.rows);
      left_sum_lanes_ = context.scratch.floats(features_ * kTileRows);
    }
    if (right.gradient.data) {
      right_sums_ =
          context.deferred.floats(block_keys(right.gradient, context.block, right_head), padded_features_);
      left_rows_ = context.scratch.floats(kTileRows * spread(padded_features_));
    }
  }

  void begin_rows(const Tile& tile) override {
    read_lanes(left_, tile, left_lanes_);
    scale_in_place(left_lanes_, features_, tile.width, kTileRows, scale_);
    if (left_sums_) __builtin_memset(left_sum_lanes_, 0, features_ * kTileRows * sizeof(float));
    if (right_sums_) {
      read_padded(take_rows(left_, tile.row, tile.rows), left_rows_, spread(padded_features_));
      scale_in_place(left_rows_, tile.rows, padded_features_, spread(padded_features_), scale_);
    }
  }

  void add(const Tile& tile, float* logits) override { set(tile, logits, {logits}); }

  void set(const Tile& tile, float* logits, Multiple addend) const {
    multiply_features(tile, right_, left_lanes_, features_, logits, addend);
  }

  // Whether `for_each_run` takes this tile. Only AVX-512 has registers to spare, and an exponential
  // that takes any argument.
  bool has_runs(const Tile& tile) const {
    return kLanes == 16 && features_ <= kFeatureRun && tile.rows == kTileRows && tile.keys % kKeyRun == 0;
  }

  // Calls visit(key, values) for each key, with the kRunVectors vectors that `set` would store from `lane`
  // on.
  template <class Visit>
  SIZEGEN_INLINE void for_each_run(const Tile tile, int lane, Multiple addend, Visit visit) const {
    const FloatRows keys{right_[tile.key], right_.stride};
    const float* const lanes = left_lanes_ + lane;
    const Index features = features_;
    for (int key = 0; key < tile.keys; key += kKeyRun) {
      Floats sums[kKeyRun][kRunVectors] = {};
      add_products(sums, keys[key], keys.stride, 1, lanes, kTileRows, features);
      SIZEGEN_UNROLL
      for (int i = 0; i < kKeyRun; ++i) {
        const int cell = (key + i) * kTileRows + lane;
        if (addend.cells) {
          SIZEGEN_UNROLL
          for (int vector = 0; vector < kRunVectors; ++vector) {
            __builtin_prefetch(addend.cells + cell + kKeyRun * kTileRows + vector * kLanes);
            sums[i][vector] =
                fma(splat(addend.factor), load(addend.cells + cell + vector * kLanes), sums[i][vector]);
          }
        }
        visit(key + i, sums[i]);
      }
    }
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (left_sums_) multiply_keys(tile, right_features_, logit_gradients, features_, left_sum_lanes_);
    if (right_sums_)
      multiply_rows(tile, logit_gradients, {left_rows_, spread(padded_features_)}, padded_features_,
                    right_sums_);
  }

  void end_rows(const Tile& tile) override {
    if (!left_sums_) return;
    scale_in_place(left_sum_lanes_, features_, tile.width, kTileRows, scale_);
    lanes_to_rows(left_sum_lanes_, features_, tile, left_sums_ + tile.row * features_);
  }

 private:
  const float scale_;
  const Index features_, padded_features_;
  const Matrix left_;
  const FloatRows right_;
  KeyFeatures right_features_;
  float* const left_lanes_;  // scaled, as left_rows_ is
  float* left_rows_ = nullptr;
  float* left_sum_lanes_ = nullptr;
  float* left_sums_ = nullptr;
  float* right_sums_ = nullptr;
};

}  // namespace sizegen::attention::SIZEGEN_ISA
