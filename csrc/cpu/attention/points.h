// Distances between query and key points, and the gradients of their coordinates. Coordinates are
// subtracted directly: expanding the square would lose the distances of a cloud far from the origin.
#pragma once

#include "term.h"

namespace sizegen::attention::SIZEGEN_ISA {

// The points are tensors 1 and 2 of the term.
class Points {
 public:
  Points(const TermContext& context, const TermInputs& inputs)
      : dimensions_(inputs.tensors[1].size[3]),
        queries_(query_part(inputs.tensors[1], context.block)),
        keys_(float_rows(key_part(inputs.tensors[2], context.block), context.scratch)),
        query_lanes_(context.scratch.floats(dimensions_ * kTileRows)) {
    if (inputs.gradients[1].data) {
      query_sums_ = context.deferred.floats(query_part(inputs.gradients[1], context.block), dimensions_);
      query_sum_lanes_ = context.scratch.floats(dimensions_ * kTileRows);
    }
    if (inputs.gradients[2].data)
      key_sums_ = context.deferred.floats(key_part(inputs.gradients[2], context.block), dimensions_);
  }

  bool want_gradients() const { return query_sums_ || key_sums_; }

  void begin_rows(const Tile& tile) {
    read_lanes(queries_, tile, query_lanes_);
    if (query_sums_) __builtin_memset(query_sum_lanes_, 0, dimensions_ * kTileRows * sizeof(float));
  }

  // Calls visit(cell, distances) for each vector of the tile.
  template <class Visit>
  void for_each_distance(const Tile& tile, Visit visit) const {
    switch (dimensions_) {
      case 1: return sweep<1>(tile, visit);
      case 2: return sweep<2>(tile, visit);
      case 3: return sweep<3>(tile, visit);
      default: return sweep_any(tile, visit);
    }
  }

  // The gradient of a distance, divided by it; 0 at distance 0.
  static Floats pull(Floats gradient, Floats distance) {
    return distance == 0 ? Floats{} : gradient / distance;
  }

  void differentiate(const Tile tile, const float* pulls) {
    for (Index axis = 0; axis < dimensions_; ++axis) {
      const float* query = query_lanes_ + axis * kTileRows;
      const FloatRows coordinates{keys_[tile.key] + axis, keys_.stride};
      Floats query_sums[kTileRows / kLanes] = {};
      float key_sums[kTileKeys] = {};
      add_key_sums(tile, key_sums, [&](int key, int lane, int cell) __attribute__((always_inline)) {
        const Floats force = load(pulls + cell) * (load(query + lane) - *coordinates[key]);
        query_sums[lane / kLanes] += force;
        return force;
      });
      if (key_sums_)
        for (int key = 0; key < tile.keys; ++key)
          key_sums_[(tile.key + key) * dimensions_ + axis] -= key_sums[key];
      if (!query_sums_) continue;
      SIZEGEN_UNROLL
      for (int lane = 0; lane < kTileRows; lane += kLanes)
        accumulate(query_sum_lanes_ + axis * kTileRows + lane, query_sums[lane / kLanes]);
    }
  }

  void end_rows(const Tile& tile) {
    if (query_sums_) lanes_to_rows(query_sum_lanes_, dimensions_, tile, query_sums_ + tile.row * dimensions_);
  }

 private:
  static Matrix query_part(const Array& points, const Block& block) {
    return take_rows(matrix_of(points, block.batch), block.row, block.rows);
  }
  static Matrix key_part(const Array& points, const Block& block) {
    return take_rows(matrix_of(points, block.batch), block.key, block.keys);
  }

  // Keeps the query points in registers.
  template <int kDimensions, class Visit>
  void sweep(const Tile tile, Visit visit) const {
    const FloatRows keys{keys_[tile.key], keys_.stride};
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      Floats query[kDimensions];
      for (int axis = 0; axis < kDimensions; ++axis)
        query[axis] = load(query_lanes_ + axis * kTileRows + lane);
      for (int key = 0; key < tile.keys; ++key) {
        const Floats first = query[0] - keys[key][0];
        Floats squared = first * first;
        for (int axis = 1; axis < kDimensions; ++axis) {
          const Floats difference = query[axis] - keys[key][axis];
          squared = fma(difference, difference, squared);
        }
        visit(key * kTileRows + lane, kDimensions == 1 ? abs(first) : sqrt(squared));
      }
    }
  }

  template <class Visit>
  void sweep_any(const Tile tile, Visit visit) const {
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      for_each_key_run(tile, [&](auto run, int key) {
        Floats squared[run.value] = {};
        for (Index axis = 0; axis < dimensions_; ++axis) {
          const Floats query = load(query_lanes_ + axis * kTileRows + lane);
          for (int i = 0; i < run.value; ++i) {
            const Floats difference = query - keys_[tile.key + key + i][axis];
            squared[i] = fma(difference, difference, squared[i]);
          }
        }
        for (int i = 0; i < run.value; ++i) visit((key + i) * kTileRows + lane, sqrt(squared[i]));
      });
    }
  }

  const Index dimensions_;
  const Matrix queries_;
  const FloatRows keys_;
  float* const query_lanes_;
  float* query_sum_lanes_ = nullptr;
  float* query_sums_ = nullptr;
  float* key_sums_ = nullptr;
};

}  // namespace sizegen::attention::SIZEGEN_ISA
