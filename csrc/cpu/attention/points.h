// Distances between query and key points, and the gradients of their coordinates. Coordinates are
// subtracted directly: expanding the square would lose the distances of a cloud far from the origin.
#pragma once

#include "lattice.h"
#include "term.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Takes the operands `points` and `key_points`. Where those were float64, `points_rest` and `key_points_rest`
// hold what rounding them to float32 lost. With a `cell`, a Lattice does the work.
class Points {
 public:
  Points(const TermContext& context, const TermInputs& inputs)
      : dimensions_(inputs.operand("points").values.size[3]),
        queries_(block_rows(inputs.operand("points").values, context.block)),
        keys_(key_rows(inputs.operand("key_points").values, context)),
        query_lanes_(context.scratch.floats(dimensions_ * kTileRows)),
        lattice_(Lattice::of(context, inputs)) {
    if (lattice_) return;
    const Block& block = context.block;
    if (keys_.stride == dimensions_) {
      key_extent_ = extent(keys_.data, block.keys * dimensions_, 0);
    } else {
      for (Index key = 0; key < block.keys; ++key) key_extent_ = extent(keys_[key], dimensions_, key_extent_);
    }
    if (const Array& rests = inputs.operand("points_rest").values; rests.data) {
      query_rests_ = block_rows(rests, block);
      key_rests_ = key_rows(inputs.operand("key_points_rest").values, context);
      rest_lanes_ = context.scratch.floats(dimensions_ * kTileRows);
    }
    if (const Array& gradient = inputs.operand("points").gradient; gradient.data) {
      query_sums_ = context.deferred.floats(block_rows(gradient, block), dimensions_);
      query_sum_lanes_ = context.scratch.floats(dimensions_ * kTileRows);
    }
    if (const Array& gradient = inputs.operand("key_points").gradient; gradient.data)
      key_sums_ = context.deferred.floats(block_keys(gradient, block, 0), dimensions_);
  }

  // The vector instructions of a squared distance, and those that its root adds.
  static int square_cost(const TermInputs& inputs) {
    const Index dimensions = smaller(inputs.operand("points").values.size[3], 1 << 20);
    if (inputs.operand("cell").values.data) return static_cast<int>(dimensions) * 10;
    return static_cast<int>(dimensions) * (inputs.operand("points_rest").values.data ? 4 : 2);
  }
  static constexpr int kRootCost = 8;

  bool want_gradients() const { return lattice_ ? lattice_->wants_gradients() : query_sums_ || key_sums_; }

  void begin_rows(const Tile& tile) {
    if (lattice_) return lattice_->begin_rows(tile);
    read_lanes(queries_, tile, query_lanes_);
    if (rest_lanes_) read_lanes(query_rests_, tile, rest_lanes_);
    if (query_sums_) __builtin_memset(query_sum_lanes_, 0, dimensions_ * kTileRows * sizeof(float));
    float largest = key_extent_;
    for (Index axis = 0; axis < dimensions_; ++axis)
      largest = extent(query_lanes_ + axis * kTileRows, tile.rows, largest);
    extreme_ = largest > 0x1p56f || largest < 0x1p-30f;
  }

  // Calls visit(cell, distances) for each vector of the tile.
  template <class Visit>
  void for_each_distance(const Tile& tile, Visit visit) const {
    if (lattice_) return lattice_->sweep<true>(tile, visit);
    if (extreme_) return sweep_extreme(tile, visit);
    rest_lanes_ ? sweep_by_dimensions<true, true>(tile, visit)
                : sweep_by_dimensions<false, true>(tile, visit);
  }

  // The same with squared distances, which may leave float32's range if the tile `is_extreme`.
  template <class Visit>
  void for_each_square(const Tile& tile, Visit visit) const {
    if (lattice_) return lattice_->sweep<false>(tile, visit);
    rest_lanes_ ? sweep_by_dimensions<true, false>(tile, visit)
                : sweep_by_dimensions<false, false>(tile, visit);
  }

  bool is_extreme() const { return extreme_; }

  // The gradient of a distance, divided by it; 0 at distance 0.
  static Floats pull(Floats gradient, Floats distance) {
    return distance == 0 ? Floats{} : gradient / distance;
  }

  void differentiate(const Tile& tile, const float* pulls) {
    if (lattice_) return lattice_->differentiate(tile, pulls);
    rest_lanes_ ? add_forces<true>(tile, pulls) : add_forces<false>(tile, pulls);
  }

  void end_rows(const Tile& tile) {
    if (lattice_) return lattice_->end_rows(tile);
    if (query_sums_) lanes_to_rows(query_sum_lanes_, dimensions_, tile, query_sums_ + tile.row * dimensions_);
  }

 private:
  static FloatRows key_rows(const Array& points, const TermContext& context) {
    return float_rows(block_keys(points, context.block, 0), context.scratch);
  }

  // The largest magnitude among these values and `so_far`, apart from NaN.
  static float extent(const float* values, Index count, float so_far) {
    Floats largest = {};
    const Index whole = count / kLanes * kLanes;
    for (Index index = 0; index < whole; index += kLanes) {
      const Floats magnitudes = abs(load(values + index));
      largest = magnitudes > largest ? magnitudes : largest;
    }
    for (int lane = 0; whole && lane < kLanes; ++lane)
      so_far = largest[lane] > so_far ? largest[lane] : so_far;
    for (Index index = whole; index < count; ++index) {
      const float magnitude = __builtin_fabsf(values[index]);
      so_far = magnitude > so_far ? magnitude : so_far;
    }
    return so_far;
  }

  // One coordinate of a tile's queries and keys.
  template <bool kRests>
  struct Axis {
    const float *query, *query_rest;
    FloatRows keys, key_rests;

    SIZEGEN_INLINE Floats difference(int key, int lane) const {
      const Floats rounded = load(query + lane) - *keys[key];
      return kRests ? rounded + (load(query_rest + lane) - *key_rests[key]) : rounded;
    }
  };

  template <bool kRests>
  SIZEGEN_INLINE Axis<kRests> axis_of(const Tile& tile, Index axis) const {
    Axis<kRests> result{query_lanes_ + axis * kTileRows, nullptr, {keys_[tile.key] + axis, keys_.stride}, {}};
    if (kRests) {
      result.query_rest = rest_lanes_ + axis * kTileRows;
      result.key_rests = {key_rests_[tile.key] + axis, key_rests_.stride};
    }
    return result;
  }

  template <bool kRests, bool kRoot, class Visit>
  void sweep_by_dimensions(const Tile& tile, Visit visit) const {
    switch (dimensions_) {
      case 1: return sweep<1, kRests, kRoot>(tile, visit);
      case 2: return sweep<2, kRests, kRoot>(tile, visit);
      case 3: return sweep<3, kRests, kRoot>(tile, visit);
      default: return sweep_any<kRests, kRoot>(tile, visit);
    }
  }

  // Keeps the query points in registers.
  template <int kDimensions, bool kRests, bool kRoot, class Visit>
  void sweep(const Tile tile, Visit visit) const {
    const Axis<kRests> first_axis = axis_of<kRests>(tile, 0);
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      Floats query[kDimensions], rest[kDimensions];
      for (int axis = 0; axis < kDimensions; ++axis) {
        query[axis] = load(query_lanes_ + axis * kTileRows + lane);
        if (kRests) rest[axis] = load(rest_lanes_ + axis * kTileRows + lane);
      }
      for_each_key_run(tile, [&](auto run, int first) __attribute__((always_inline)) {
        Floats results[run.value];
        SIZEGEN_UNROLL
        for (int i = 0; i < run.value; ++i) {
          const auto difference = [&](int axis) __attribute__((always_inline)) {
            const Floats rounded = query[axis] - first_axis.keys[first + i][axis];
            return kRests ? rounded + (rest[axis] - first_axis.key_rests[first + i][axis]) : rounded;
          };
          results[i] = kRoot && kDimensions == 1 ? abs(difference(0)) : difference(0) * difference(0);
          for (int axis = 1; axis < kDimensions; ++axis)
            results[i] = fma(difference(axis), difference(axis), results[i]);
        }
        // The divider works beside the multipliers, so it takes a share of the roots.
        SIZEGEN_UNROLL
        for (int i = 0; kRoot && kDimensions > 1 && i < run.value; ++i)
          results[i] = i % 2 ? quick_sqrt(results[i]) : sqrt(results[i]);
        SIZEGEN_UNROLL
        for (int i = 0; i < run.value; ++i) visit((first + i) * kTileRows + lane, results[i]);
      });
    }
  }

  template <bool kRests, bool kRoot, class Visit>
  void sweep_any(const Tile tile, Visit visit) const {
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      for_each_key_run(tile, [&](auto run, int key) {
        Floats squared[run.value] = {};
        for (Index axis = 0; axis < dimensions_; ++axis) {
          const Axis<kRests> along = axis_of<kRests>(tile, axis);
          for (int i = 0; i < run.value; ++i) {
            const Floats difference = along.difference(key + i, lane);
            squared[i] = fma(difference, difference, squared[i]);
          }
        }
        for (int i = 0; i < run.value; ++i)
          visit((key + i) * kTileRows + lane, kRoot ? quick_sqrt(squared[i]) : squared[i]);
      });
    }
  }

  // Where a square would leave float32's range, the differences are first scaled by a power of two.
  template <class Visit>
  void sweep_extreme(const Tile tile, Visit visit) const {
    const auto squared = [&](int key, int lane, Floats factor) {
      Floats sum = {};
      for (Index axis = 0; axis < dimensions_; ++axis) {
        const Floats scaled = factor * (rest_lanes_ ? axis_of<true>(tile, axis).difference(key, lane)
                                                    : axis_of<false>(tile, axis).difference(key, lane));
        sum = fma(scaled, scaled, sum);
      }
      return sum;
    };
    for (int key = 0; key < tile.keys; ++key) {
      for (int lane = 0; lane < tile.width; lane += kLanes) {
        const Floats plain = squared(key, lane, splat(1));
        const Floats factor = plain > 0x1p120f   ? splat(0x1p-70f)
                              : plain < 0x1p-80f ? splat(0x1p80f)
                                                 : splat(1);
        visit(key * kTileRows + lane, sqrt(squared(key, lane, factor)) / factor);
      }
    }
  }

  template <bool kRests>
  void add_forces(const Tile tile, const float* pulls) {
    for (Index axis = 0; axis < dimensions_; ++axis) {
      const Axis<kRests> along = axis_of<kRests>(tile, axis);
      Floats query_sums[kTileRows / kLanes] = {};
      float key_sums[kTileKeys] = {};
      add_key_sums(tile, key_sums, [&](int key, int lane, int cell) __attribute__((always_inline)) {
        const Floats force = load(pulls + cell) * along.difference(key, lane);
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

  const Index dimensions_;
  const Matrix queries_;
  const FloatRows keys_;
  float* const query_lanes_;
  Lattice* const lattice_;
  Matrix query_rests_{};
  FloatRows key_rests_{};
  float* rest_lanes_ = nullptr;
  float key_extent_ = 0;
  bool extreme_ = false;  // for the current tile of rows
  float* query_sum_lanes_ = nullptr;
  float* query_sums_ = nullptr;
  float* key_sums_ = nullptr;
};

}  // namespace sizegen::attention::SIZEGEN_ISA
