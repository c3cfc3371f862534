// The pooled forward pass without the product of probabilities and values, for when no row's output is
// wanted: sum_i a_i sum_j P_ij v_j = sum_j (sum_i a_i P_ij) v_j. P_ij is known only once the row has seen
// all its keys, so the weights of a tile of rows wait in a panel.
//
// The panel outgrows the L2 cache. So each of its tiles is summed just before the next rows overwrite it, and
// is fetched while the tile before it is exponentiated.

#include "dropout.h"
#include "kernels.h"
#include "logits.h"
#include "softmax.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

class Panel {
 public:
  Panel(const Block& block, Arena& scratch)
      : weights_(scratch.floats(block.keys * kTileRows)),
        tile_shifts_(scratch.floats(round_up(block.keys, kTileKeys) / kTileKeys * kTileRows)),
        key_weights_(scratch.zeros(block.keys)) {}

  void begin_rows() {
    for (int row = 0; row < kTileRows; ++row) shifts_[row] = kLowest, sums_[row] = 0;
    settled_ = false;
  }

  // Room for the tile.
  float* vacate(const Tile& tile) {
    if (waiting_.key < waiting_keys_) sum_next_tile();
    return cells(tile);
  }

  // Fills that room with the tile's weights.
  void weigh_tile(Logits& logits, const Tile tile) {
    float* const weights = cells(tile);
    alignas(64) float sums[kTileRows];
    const auto fetch_next = [=](int cell) { prefetch_line(weights + kTileCells + cell); };
    if (!settled_ || !weigh_by_guess(logits, tile, weights, shifts_, sums, fetch_next)) {
      logits.compute(tile, weights);
      settled_ = !raise_shifts(tile, weights, shifts_, tile.key == 0, [&](int lane, Floats factor) {
        for (int i = 0; i < kLanes; ++i) sums_[lane + i] *= factor[i];
      });
      for (int lane = 0; lane < tile.width; lane += kLanes) {
        store(sums + lane, weigh(tile, lane, weights, load(shifts_ + lane), [=](int key) {
                SIZEGEN_UNROLL
                for (int offset = 0; offset < kKeyRun * kLanes; offset += kLineFloats)
                  fetch_next(lane * kTileKeys + key * kLanes + offset);
              }));
      }
    }
    for (int lane = 0; lane < tile.width; lane += kLanes) store(shifts(tile) + lane, load(shifts_ + lane));
    for (int row = 0; row < tile.width; ++row) sums_[row] += sums[row];
  }

  // Later rows must see no fewer keys.
  void end_rows(const Tile& rows, Index keys, const float* row_weights) {
    waiting_ = rows;
    waiting_keys_ = keys;
    for (int row = 0; row < rows.width; ++row) {
      final_shifts_[row] = shifts_[row];
      scales_[row] = sums_[row] == 0 ? 0 : static_cast<float>(row_weights[row] / sums_[row]);
    }
  }

  // For each key, the sum over i of a_i P_ij.
  const float* finish() {
    while (waiting_.key < waiting_keys_) sum_next_tile();
    return key_weights_;
  }

 private:
  float* cells(const Tile& tile) const { return weights_ + tile.key * kTileRows; }
  float* shifts(const Tile& tile) const { return tile_shifts_ + tile.key / kTileKeys * kTileRows; }

  void sum_next_tile() {
    waiting_.keys = static_cast<int>(smaller(kTileKeys, waiting_keys_ - waiting_.key));
    const Tile tile = waiting_;
    waiting_.key += kTileKeys;
    alignas(64) float factors[kTileRows];
    for (int lane = 0; lane < tile.width; lane += kLanes)
      store(factors + lane,
            load(scales_ + lane) * exp(load(shifts(tile) + lane) - load(final_shifts_ + lane)));
    const float* const weights = cells(tile);
    add_key_sums(tile, key_weights_ + tile.key,
                 [&](int, int lane, int cell) { return load(factors + lane) * load(weights + cell); });
  }

  float* const weights_;
  float* const tile_shifts_;  // to which each tile's weights are relative
  float* const key_weights_;
  // Of the rows that are being computed.
  alignas(64) float shifts_[kTileRows];
  double sums_[kTileRows];
  bool settled_ = false;  // whether the last tile left their shifts alone
  // Of the rows before them.
  alignas(64) float final_shifts_[kTileRows];
  alignas(64) float scales_[kTileRows];  // a_i over the row's sum
  Tile waiting_ = {};
  Index waiting_keys_ = 0;
};

// Short sums in float32, and their sum in double.
void add_weighted_values(FloatRows values, const float* key_weights, Index keys, Index features,
                         double* __restrict pooled) {
  constexpr Index kRun = 8;
  Index key = 0;
  for (; key + kRun <= keys; key += kRun) {
    for (Index feature = 0; feature < features; ++feature) {
      float sum = 0;
      SIZEGEN_UNROLL
      for (Index i = key; i < key + kRun; ++i) sum += key_weights[i] * values[i][feature];
      pooled[feature] += sum;
    }
  }
  for (; key < keys; ++key)
    for (Index feature = 0; feature < features; ++feature)
      pooled[feature] += double{key_weights[key]} * values[key][feature];
}

}  // namespace

void pool_by_key_weights(const Problem& problem, const Block& block, Workspace workspace) {
  Logits logits(problem, block, workspace);
  Dropout dropout(problem, block);
  Panel panel(block, workspace.scratch);

  for_each_row_tile(block.rows, [&](const Tile& rows) {
    logits.begin_rows(rows);
    dropout.begin_rows(rows);
    panel.begin_rows();
    for_each_key_tile(block, rows, [&](const Tile& tile) {
      float* const cells = panel.vacate(tile);
      panel.weigh_tile(logits, tile);
      dropout.apply(tile, cells);
    });
    panel.end_rows(rows, visited_end(block, rows), logits.row_weights());
  });

  const Matrix values = block_keys(problem.value, block, block.key_head);
  add_weighted_values(float_rows(values, workspace.scratch, false), panel.finish(), block.keys,
                      values.columns, workspace.deferred.doubles(group_row(problem.pooled, block)));
}

}  // namespace sizegen::attention::SIZEGEN_ISA
