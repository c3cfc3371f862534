// Hides the pairs whose offset j - i lies outside a range. Causality is one such band, and a window another.
#pragma once

#include "term.h"

namespace sizegen::attention::SIZEGEN_ISA {

class Band {
 public:
  static constexpr Index kUnbounded = Index{1} << 52;

  Band(const TermContext& context, Index least, Index greatest)
      : problem_(context.problem), block_(context.block), least_(least), greatest_(greatest) {}

  void begin_rows(const Tile& tile) {
    Index positions[kTileRows];
    first_row_ = last_row_ = row_position(problem_, block_, tile.row);
    for (int row = 0; row < tile.width; ++row) {
      positions[row] = row_position(problem_, block_, tile.row + smaller(row, tile.rows - 1));
      first_row_ = smaller(first_row_, positions[row]);
      last_row_ = positions[row] > last_row_ ? positions[row] : last_row_;
    }
    for (int row = 0; row < tile.width; ++row) rows_[row] = static_cast<Id>(positions[row] - first_row_);
  }

  bool shows_all(const Tile& tile) const {
    return !block_.key_ids && key_position(block_, tile.key + tile.keys - 1) - greatest_ <= first_row_ &&
           key_position(block_, tile.key) - least_ >= last_row_;
  }

  void hide_others(const Tile tile, float* logits) const {
    if (shows_all(tile)) return;
    const Index span = last_row_ - first_row_;
    // The rows that see a key, counted from the tile's earliest.
    const auto earliest = [&](int key) {
      return key_position(block_, tile.key + key) - greatest_ - first_row_;
    };
    const auto latest = [&](int key) { return key_position(block_, tile.key + key) - least_ - first_row_; };
    for (int key = 0; key < tile.keys; ++key, logits += kTileRows) {
      const auto from = static_cast<Id>(clamp(earliest(key), 0, span + 1));
      const auto to = static_cast<Id>(clamp(latest(key), -1, span));
      if (from == 0 && to == span) continue;
      for (int lane = 0; lane < tile.width; lane += kLanes) {
        const Ints row = load_as<Ints>(rows_ + lane);
        store(logits + lane, (row >= from) & (row <= to) ? load(logits + lane) : splat(-kInfinity));
      }
    }
  }

 private:
  const Problem& problem_;
  const Block& block_;
  const Index least_, greatest_;
  Index first_row_ = 0, last_row_ = 0;
  Id rows_[kTileRows];
};

}  // namespace sizegen::attention::SIZEGEN_ISA
