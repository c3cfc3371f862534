// Distances between points that repeat with a cell, on up to three axes. sizegen/_bias/periodic.py gives the
// formula and the operands.
#pragma once

#include "term.h"

namespace sizegen::attention::SIZEGEN_ISA {

class Lattice {
 public:
  // Null for a term without a cell.
  static Lattice* of(const TermContext& context, const TermInputs& inputs) {
    return inputs.operand("cell").values.data ? new (context.scratch) Lattice(context, inputs) : nullptr;
  }

  bool wants_gradients() const { return query_sums_ || key_sums_ || cell_sums_; }

  void begin_rows(const Tile& tile) {
    read_lanes(points_, tile, rows_[kPoint]);
    read_lanes(fractions_, tile, rows_[kFraction]);
    for (Index axis = 0; axis < axes_; ++axis)
      read_lanes(take_columns(cells_, axis * axes_, axes_), tile, rows_[kCell + axis * kAxes]);
    if (wants_gradients()) __builtin_memset(row_sums_, 0, sizeof row_sums_);
  }

  // Calls visit(cell, distances) for each vector of the tile; without kRoot, with their squares.
  template <bool kRoot, class Visit>
  void sweep(const Tile tile, Visit visit) const {
    const float* const keys = keys_ + tile.key * kCell;
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      const Rows rows = rows_at(lane);
      for (int key = 0; key < tile.keys; ++key) {
        const Image image = rows.image_of(keys + key * kCell);
        const Floats *const gaps = image.differences,
                     square = fma(gaps[2], gaps[2], fma(gaps[1], gaps[1], gaps[0] * gaps[0]));
        visit(key * kTileRows + lane, kRoot ? sqrt(square) : square);
      }
    }
  }

  // Takes the gradient of each distance, divided by it.
  void differentiate(const Tile tile, const float* pulls) {
    const float* const keys = keys_ + tile.key * kCell;
    Floats key_forces[kAxes][kTileKeys];
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      const Rows rows = rows_at(lane);
      Floats sums[kSums] = {};
      for (int key = 0; key < tile.keys; ++key) {
        const Image image = rows.image_of(keys + key * kCell);
        SIZEGEN_UNROLL
        for (int axis = 0; axis < kAxes; ++axis) {
          const Floats force = load(pulls + key * kTileRows + lane) * image.differences[axis];
          key_forces[axis][key] = lane == 0 ? force : key_forces[axis][key] + force;
          sums[axis] += force;
          SIZEGEN_UNROLL
          for (int vector = 0; vector < kAxes; ++vector) {
            Floats& sum = sums[(1 + vector) * kAxes + axis];
            sum = fma(image.shifts[vector], force, sum);
          }
        }
      }
      SIZEGEN_UNROLL
      for (int which = 0; which < kSums; ++which) accumulate(row_sums_[which] + lane, sums[which]);
    }
    for (Index axis = 0; key_sums_ && axis < axes_; ++axis)
      for (int key = 0; key < tile.keys; ++key)
        key_sums_[(tile.key + key) * axes_ + axis] -= sum_lanes(key_forces[axis][key]);
  }

  void end_rows(const Tile& tile) const {
    if (query_sums_) lanes_to_rows(row_sums_[0], axes_, tile, query_sums_ + tile.row * axes_);
    for (Index entry = 0; cell_sums_ && entry < axes_ * axes_; ++entry) {
      const float* const sums = row_sums_[(1 + entry / axes_) * kAxes + entry % axes_];
      for (int row = 0; row < tile.rows; ++row) cell_sums_[(tile.row + row) * axes_ * axes_ + entry] = sums[row];
    }
  }

 private:
  static constexpr int kAxes = 3;  // those that the points lack hold zeros
  // Where each operand starts among a token's numbers. A key has no cell.
  static constexpr int kPoint = 0, kFraction = kAxes, kCell = 2 * kAxes, kNumbers = kCell + kAxes * kAxes;
  static constexpr int kSums = kAxes + kAxes * kAxes;  // the gradients of a row's point, and of its cell

  struct Image {
    Floats shifts[kAxes], differences[kAxes];
  };

  struct Rows {
    Floats numbers[kNumbers];

    SIZEGEN_INLINE Image image_of(const float* key) const {
      constexpr float kRounder = 0x1.8p23f;
      Image image;
      SIZEGEN_UNROLL
      for (int axis = 0; axis < kAxes; ++axis) {
        image.shifts[axis] = (key[kFraction + axis] - numbers[kFraction + axis] + kRounder) - kRounder;
        image.differences[axis] = numbers[kPoint + axis] - key[kPoint + axis];
      }
      SIZEGEN_UNROLL
      for (int entry = 0; entry < kAxes * kAxes; ++entry) {
        Floats& difference = image.differences[entry % kAxes];
        difference = fma(image.shifts[entry / kAxes], numbers[kCell + entry], difference);
      }
      return image;
    }
  };

  static void* operator new(std::size_t size, Arena& arena) { return arena.bytes(static_cast<Index>(size)); }

  Lattice(const TermContext& context, const TermInputs& inputs)
      : axes_(inputs.operand("points").values.size[3]),
        points_(block_rows(inputs.operand("points").values, context.block)),
        fractions_(block_rows(inputs.operand("fractions").values, context.block)),
        cells_(block_rows(inputs.operand("cell").values, context.block)),
        keys_(context.scratch.zeros(context.block.keys * kCell)) {
    const Block& block = context.block;
    read(block_keys(inputs.operand("key_points").values, block, 0), keys_ + kPoint, kCell);
    read(block_keys(inputs.operand("key_fractions").values, block, 0), keys_ + kFraction, kCell);
    if (const Array& gradient = inputs.operand("points").gradient; gradient.data)
      query_sums_ = context.deferred.floats(block_rows(gradient, block), axes_);
    if (const Array& gradient = inputs.operand("key_points").gradient; gradient.data)
      key_sums_ = context.deferred.floats(block_keys(gradient, block, 0), axes_);
    if (const Array& gradient = inputs.operand("cell").gradient; gradient.data)
      cell_sums_ = context.deferred.floats(block_rows(gradient, block), axes_ * axes_);
  }

  SIZEGEN_INLINE Rows rows_at(int lane) const {
    Rows rows;
    SIZEGEN_UNROLL
    for (int which = 0; which < kNumbers; ++which) rows.numbers[which] = load(rows_[which] + lane);
    return rows;
  }

  const Index axes_;
  const Matrix points_, fractions_, cells_;
  float* const keys_;
  float *query_sums_ = nullptr, *key_sums_ = nullptr, *cell_sums_ = nullptr;
  alignas(kCacheLine) float rows_[kNumbers][kTileRows] = {};
  alignas(kCacheLine) float row_sums_[kSums][kTileRows];
};

}  // namespace sizegen::attention::SIZEGEN_ISA
