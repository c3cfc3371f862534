// The dropout mask, as a hash of the seed and a pair's position, so that any pass can recompute any part.
// Each row and each key gets well-mixed words; a pair then costs two multiplications.
#pragma once

#include "tile.h"

namespace sizegen::attention::SIZEGEN_ISA {

class Dropout {
 public:
  Dropout(const Problem& problem, const Block& block)
      : problem_(problem),
        block_(block),
        active_(problem.dropout > 0),
        threshold_(static_cast<std::uint32_t>(problem.dropout * 0x1p32)),
        scale_(static_cast<float>(1 / (1 - problem.dropout))),
        row_seed_(mix(mix(mix(problem.seed) + block.batch) + block.head)),
        key_seed_(mix(~problem.seed)) {}

  bool active() const { return active_; }

  void begin_rows(const Tile& tile) {
    if (!active_) return;
    for (int row = 0; row < tile.rows; ++row) {
      const std::uint64_t bits = mix(row_seed_ + row_position(problem_, block_, tile.row + row));
      row_words_[0][row] = static_cast<std::uint32_t>(bits);
      row_words_[1][row] = static_cast<std::uint32_t>(bits >> 32);
    }
  }

  // Calls visit(cell, factors) for each vector: 0 for a dropped pair, 1 / (1 - p) for the others.
  template <class Visit>
  void for_each_factor(const Tile tile, Visit visit) const {
    std::uint32_t key_words[kTileKeys];
    for (int key = 0; key < tile.keys; ++key)
      key_words[key] = static_cast<std::uint32_t>(mix(key_seed_ + key_position(block_, tile.key + key)));
    for_each_vector(tile, [&, threshold = threshold_, scale = splat(scale_)](int key, int lane, int cell) {
      Words bits = (load_as<Words>(row_words_[0] + lane) ^ key_words[key]) * 0x9e3779b1u;
      bits = ((bits ^ bits >> 16) + load_as<Words>(row_words_[1] + lane)) * 0x85ebca6bu;
      visit(cell, bits >= threshold ? scale : Floats{});
    });
  }

  void apply(const Tile& tile, float* cells) const {
    if (!active_) return;
    for_each_factor(tile, [=](int cell, Floats factor) { store(cells + cell, load(cells + cell) * factor); });
  }

 private:
  // The output function of SplitMix64.
  static std::uint64_t mix(std::uint64_t x) {
    x *= 0x9e3779b97f4a7c15u;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9u;
    x = (x ^ x >> 27) * 0x94d049bb133111ebu;
    return x ^ x >> 31;
  }

  const Problem& problem_;
  const Block& block_;
  const bool active_;
  const std::uint32_t threshold_;
  const float scale_;
  const std::uint64_t row_seed_, key_seed_;
  std::uint32_t row_words_[2][kTileRows] = {};
};

}  // namespace sizegen::attention::SIZEGEN_ISA
