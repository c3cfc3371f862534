// The forward pass on one block: an online softmax, which rescales a row's sums whenever its shift rises.

#include "dropout.h"
#include "kernels.h"
#include "logits.h"
#include "multiply.h"
#include "softmax.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

// One tile of rows in a partial.
template <class Float>
struct PartialRows {
  PartialRows(const Problem& problem, Float* partial, const Tile& tile)
      : features(problem.value.size[3]),
        shift(partial + tile.row * (kPartialStatistics + features)),
        sum(shift + kTileRows),
        output(sum + kTileRows) {}

  Index features;
  Float *shift, *sum, *output;
};

// Turns the tile's logits into weights, and takes them into the rows' statistics. Returns whether a shift
// rose.
bool update_softmax(const Tile tile, float* cells, const PartialRows<float> rows, bool is_first) {
  const bool rose = raise_shifts(tile, cells, rows.shift, is_first, [=](int lane, Floats factor) {
    // The sum and the outputs that follow it shrink alike.
    for (Index cell = lane; cell < (1 + rows.features) * kTileRows; cell += kTileRows)
      store(rows.sum + cell, load(rows.sum + cell) * factor);
  });
  for (int lane = 0; lane < tile.width; lane += kLanes)
    accumulate(rows.sum + lane, weigh(tile, lane, cells, load(rows.shift + lane), [](int) {}));
  return rose;
}

// A block's first rows find its keys and values outside the cache, so they ask for them a little ahead.
class Lookahead {
 public:
  Lookahead(const Problem& problem, const Block& block, const Tile& tile) {
    if (tile.row > 0 || block.key_ids || tile.key + 2 * kTileKeys > block.keys) return;
    const Matrix keys = take_rows(block_keys(problem.key, block, block.key_head), tile.key + kTileKeys);
    const Matrix values = take_rows(block_keys(problem.value, block, block.key_head), tile.key);
    if (keys.row_stride != keys.columns || values.row_stride != keys.columns) return;
    keys_ = keys.data, values_ = values.data;
    step_ = keys.columns * keys.element_bytes * kLanes / kTileRows;
  }

  SIZEGEN_INLINE void operator()(int cell) const {
    if (step_ == 0) return;
    prefetch_line(keys_ + cell / kLanes * step_);
    prefetch_line(values_ + cell / kLanes * step_);
  }

 private:
  const char *keys_ = nullptr, *values_ = nullptr;
  Index step_ = 0;  // in bytes, for each vector of the tile
};

// Divides the outputs by the sums, and replaces those by their reciprocals. A hidden row gets zeros.
void normalise(const Tile& tile, const PartialRows<float> rows) {
  for (int lane = 0; lane < tile.width; lane += kLanes) {
    const Floats sum = load(rows.sum + lane);
    const Ints hidden = sum == 0;
    store(rows.sum + lane, hidden ? Floats{} : 1 / sum);
    for (Index feature = 0; feature < rows.features; ++feature) {
      float* output = rows.output + feature * kTileRows + lane;
      store(output, hidden ? Floats{} : load(output) / sum);
    }
  }
}

void pool(const Tile& tile, const PartialRows<float> rows, const float* row_weights, double* pooled) {
  for (Index feature = 0; feature < rows.features; ++feature) {
    Floats sum = {};
    for (int lane = 0; lane < tile.width; lane += kLanes)
      sum = fma(load(row_weights + lane), load(rows.output + feature * kTileRows + lane), sum);
    pooled[feature] += sum_lanes(sum);
  }
}

}  // namespace

void attend(const Problem& problem, const Block& block, Workspace workspace, float* partial, bool is_new) {
  const auto opened = [&](const Tile& row_tile) {
    const PartialRows rows(problem, partial, row_tile);
    if (!is_new) return rows;
    for (int lane = 0; lane < kTileRows; lane += kLanes) store(rows.shift + lane, splat(kLowest));
    __builtin_memset(rows.sum, 0, (1 + rows.features) * kTileRows * sizeof(float));
    return rows;
  };
  if (block.keys == 0) return for_each_row_tile(block.rows, opened);

  Logits logits(problem, block, workspace);
  Dropout dropout(problem, block);
  const KeyFeatures values(block_keys(problem.value, block, block.key_head), workspace.scratch, block.rows);
  float* const cells = workspace.scratch.floats(kTileCells);

  for_each_row_tile(block.rows, [&](const Tile& row_tile) {
    const PartialRows rows = opened(row_tile);
    logits.begin_rows(row_tile);
    dropout.begin_rows(row_tile);
    bool settled = !is_new, is_first = is_new;
    for_each_key_tile(block, row_tile, [&](const Tile& tile) {
      alignas(64) float sums[kTileRows];
      if (settled && weigh_by_guess(logits, tile, cells, rows.shift, sums, Lookahead(problem, block, tile))) {
        for (int lane = 0; lane < kTileRows; lane += kLanes) accumulate(rows.sum + lane, load(sums + lane));
      } else {
        logits.compute(tile, cells);
        settled = !update_softmax(tile, cells, rows, is_first);
      }
      is_first = false;
      dropout.apply(tile, cells);
      multiply_keys(tile, values, cells, rows.features, rows.output);
    });
  });
}

void merge(const Problem& problem, const Block& block, float* partial, const float* more_keys) {
  for_each_row_tile(block.rows, [&](const Tile& tile) {
    const PartialRows rows(problem, partial, tile);
    const PartialRows more(problem, more_keys, tile);
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      const Floats ours = load(rows.shift + lane), theirs = load(more.shift + lane);
      const Floats shift = max(ours, theirs);
      const Floats our_share = exp(ours - shift), their_share = exp(theirs - shift);
      store(rows.shift + lane, shift);
      // The sum and the outputs that follow it merge alike.
      for (Index cell = lane; cell < (1 + rows.features) * kTileRows; cell += kTileRows)
        store(rows.sum + cell, fma(load(rows.sum + cell), our_share, load(more.sum + cell) * their_share));
    }
  });
}

void finish(const Problem& problem, const Block& block, Workspace workspace, float* partial) {
  const Index features = problem.value.size[3];
  float* const outputs = problem.output.data ? workspace.scratch.floats(kTileRows * features) : nullptr;
  double* const pooled =
      problem.pooled.data ? workspace.deferred.doubles(group_row(problem.pooled, block)) : nullptr;

  for_each_row_tile(block.rows, [&](const Tile& tile) {
    const PartialRows rows(problem, partial, tile);
    normalise(tile, rows);
    if (pooled) {
      alignas(64) float row_weights[kTileRows];
      read_row_weights(problem, block, tile, row_weights);
      pool(tile, rows, row_weights, pooled);
    }
    if (outputs) {
      lanes_to_rows(rows.output, features, tile, outputs);
      write(outputs, features, take_rows(block_rows(problem.output, block), tile.row, tile.rows));
      write(rows.shift, 0, transposed(take_rows(row_statistics(problem, block, 0), tile.row, tile.rows)));
      write(rows.sum, 0, transposed(take_rows(row_statistics(problem, block, 1), tile.row, tile.rows)));
    }
  });
}

}  // namespace sizegen::attention::SIZEGEN_ISA
