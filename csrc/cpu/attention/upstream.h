// The two kinds of gradient that the backward pass starts from. Each supplies G_i . O_i for a tile of rows
// and G_i . v_j for a tile of pairs, and takes the values' gradient from the weights.
#pragma once

#include "multiply.h"

namespace sizegen::attention::SIZEGEN_ISA {

// What the backward pass needs of each row of a tile.
struct alignas(64) RowFactors {
  float shift[kTileRows];
  float scale[kTileRows];       // P = scale * exp(S - shift). It takes in a_i too.
  float projection[kTileRows];  // G_i . O_i, less the gradient of the row's log-sum-exp
};

// A gradient for each row of the output.
class RowUpstream {
 public:
  RowUpstream(const Problem& problem, const Block& block, Workspace workspace)
      : features_(problem.value.size[3]),
        padded_features_(round_up(features_, kLanes)),
        upstream_(block_rows(problem.upstream, block)),
        values_(float_rows(block_keys(problem.value, block, block.key_head), workspace.scratch,
                           block.rows > kTileRows)),
        lanes_(workspace.scratch.floats(features_ * kTileRows)),
        gradients_(workspace.scratch.zeros(kTileCells)) {
    if (problem.lse_upstream.data) lse_upstream_ = block_rows(problem.lse_upstream, block);
    if (!problem.value_gradient.data) return;
    value_sums_ = workspace.deferred.floats(block_keys(problem.value_gradient, block, block.key_head),
                                            padded_features_);
    rows_ = workspace.scratch.floats(kTileRows * spread(padded_features_));
  }

  void begin_rows(const Tile& tile, const float* output_lanes, const float*, RowFactors& factors) {
    read_lanes(upstream_, tile, lanes_);
    // A hidden row gives no gradient, even if its own is NaN.
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      const Ints hidden = load(factors.scale + lane) == 0;
      if (!any(hidden)) continue;
      for (Index cell = lane; cell < features_ * kTileRows; cell += kTileRows)
        store(lanes_ + cell, hidden ? Floats{} : load(lanes_ + cell));
    }
    alignas(64) float of_lse[kTileRows] = {};
    if (lse_upstream_.data) read_lanes(lse_upstream_, tile, of_lse);
    // Summed in the order of multiply_features, so that dS is exactly 0 in a row that sees one key.
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      Floats total = {};
      for (Index first = 0; first < features_; first += kFeatureRun) {
        Floats sum = {};
        for (Index feature = first; feature < smaller(first + kFeatureRun, features_); ++feature)
          sum = fma(load(lanes_ + feature * kTileRows + lane),
                    load(output_lanes + feature * kTileRows + lane), sum);
        total += sum;
      }
      store(factors.projection + lane, total - load(of_lse + lane));
    }
    if (value_sums_)
      read_padded(transposed(matrix_of(lanes_, features_, tile.rows, kTileRows)), rows_,
                  spread(padded_features_));
  }

  // Here G_i . v_j waits in the tile of gradients, and the weights replace the logits.
  struct Cells {
    float *weights, *gradients;
    Floats along_value(int, int cell) const { return load(gradients + cell); }
    void take_weight(int, int cell, Floats weight) const { store(weights + cell, weight); }
  };

  Cells begin_tile(const Tile& tile, float* logits, bool through_logits) const {
    if (through_logits) multiply_features(tile, values_, lanes_, features_, gradients_);
    return {logits, gradients_};
  }

  void end_tile(const Tile& tile, const Cells& cells) {
    if (value_sums_)
      multiply_rows(tile, cells.weights, {rows_, spread(padded_features_)}, padded_features_, value_sums_);
  }

  void end_block() {}

 private:
  const Index features_, padded_features_;
  const Matrix upstream_;
  const FloatRows values_;
  float* const lanes_;
  float* const gradients_;  // zeroed, since it is read even if no gradient passes through the logits
  Matrix lse_upstream_ = {};
  float* rows_ = nullptr;
  float* value_sums_ = nullptr;
};

// One gradient g, of the pooled output.
class PooledUpstream {
 public:
  PooledUpstream(const Problem& problem, const Block& block, Workspace workspace)
      : features_(problem.value.size[3]),
        keys_(block.keys),
        upstream_(float_rows(group_row(problem.upstream, block), workspace.scratch).data),
        value_projections_(workspace.scratch.floats(round_up(keys_, kLanes))) {
    const Matrix values = block_keys(problem.value, block, block.key_head);
    float* const lanes = workspace.scratch.floats(features_ * kTileRows);
    for_each_row_tile(keys_, [&](const Tile& keys) {
      read_lanes(values, keys, lanes);
      project_on_upstream(keys.width, lanes, value_projections_ + keys.row);
    });
    if (!problem.value_gradient.data) return;
    value_sums_ =
        workspace.deferred.floats(block_keys(problem.value_gradient, block, block.key_head), features_);
    key_weights_ = workspace.scratch.zeros(keys_);
  }

  void begin_rows(const Tile& tile, const float* output_lanes, const float* row_weights,
                  RowFactors& factors) {
    project_on_upstream(tile.width, output_lanes, factors.projection);
    for (int lane = 0; lane < tile.width; lane += kLanes)
      store(factors.scale + lane, load(factors.scale + lane) * load(row_weights + lane));
  }

  // Here the gradients replace the logits, and only each key's sum of weights is kept, lane by lane.
  struct Cells {
    float* gradients;
    const float* projections;
    float* lane_sums;
    Floats along_value(int key, int) const { return splat(projections[key]); }
    void take_weight(int key, int, Floats weight) const { accumulate(lane_sums + key * kLanes, weight); }
  };

  Cells begin_tile(const Tile& tile, float* logits, bool) {
    __builtin_memset(lane_sums_, 0, tile.keys * sizeof(Floats));
    return {logits, value_projections_ + tile.key, lane_sums_};
  }

  void end_tile(const Tile& tile, const Cells&) {
    if (!value_sums_) return;
    for_each_key_run(tile, [&](auto run, int key) {
      Floats sums[run.value];
      SIZEGEN_UNROLL
      for (int i = 0; i < run.value; ++i) sums[i] = load(lane_sums_ + (key + i) * kLanes);
      add_lane_sums(sums, key_weights_ + tile.key + key);
    });
  }

  void end_block() {
    if (!value_sums_) return;
    for (Index key = 0; key < keys_; ++key) {
      float* __restrict sums = value_sums_ + key * features_;
      const float weight = key_weights_[key];
      for (Index feature = 0; feature < features_; ++feature) sums[feature] = weight * upstream_[feature];
    }
  }

 private:
  // In double precision, because an error in g . v_j is the same for all rows and does not average out.
  void project_on_upstream(int width, const float* lanes, float* projections) const {
    double sums[kTileRows] = {};
    for (Index feature = 0; feature < features_; ++feature, lanes += kTileRows) {
      const double upstream = upstream_[feature];
      for (int lane = 0; lane < width; ++lane) sums[lane] += upstream * lanes[lane];
    }
    for (int lane = 0; lane < width; ++lane) projections[lane] = static_cast<float>(sums[lane]);
  }

  const Index features_, keys_;
  const float* const upstream_;
  float* const value_projections_;  // g . v_j
  float* key_weights_ = nullptr;    // the sum over i of a_i P_ij M_ij
  float* value_sums_ = nullptr;
  alignas(64) float lane_sums_[kTileKeys * kLanes];
};

}  // namespace sizegen::attention::SIZEGEN_ISA
