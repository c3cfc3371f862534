// A tile holds one float for each pair of up to kTileRows rows and kTileKeys keys, as [key][row]. Each
// SIMD lane is a row, and keys are broadcast, so the softmax needs no work across lanes.
//
// "Lanes" is the same layout for the features of a tile's rows: [feature][row].
#pragma once

#include "matrix.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Positions count from the block's first row and key.
struct Tile {
  Index row;
  int rows;
  int width;  // rows, rounded up to whole vectors; the lanes past `rows` are padding
  Index key;
  int keys;
};

// A factor times a tile's cells; or nothing, where those are null.
struct Multiple {
  const float* cells = nullptr;
  float factor = 1;
};

// Visits the tiles of `count` rows. Their keys are not set.
template <class Visit>
SIZEGEN_INLINE void for_each_row_tile(Index count, Visit visit) {
  for (Index row = 0; row < count; row += kTileRows) {
    const int rows = static_cast<int>(smaller(kTileRows, count - row));
    visit(Tile{row, rows, static_cast<int>(round_up(rows, kLanes)), 0, 0});
  }
}

inline bool is_listed(const Block& block) { return block.row_ids || block.key_ids; }

// The position of one of the block's rows or keys, in the whole problem.
inline Index row_position(const Problem& problem, const Block& block, Index row) {
  return problem.first_row + (block.row_ids ? block.row_ids[row] : block.row + row);
}
inline Index key_position(const Block& block, Index key) {
  return block.key_ids ? block.key_ids[key] : block.key + key;
}

// How far the tile's first row is past its first key.
inline Index diagonal(const Problem& problem, const Block& block, const Tile& tile) {
  return row_position(problem, block, tile.row) - key_position(block, tile.key);
}

// The end of the block's keys that a tile of rows visits, and their start, rounded down to a whole tile.
inline Index visited_end(const Block& block, const Tile& rows) {
  return clamp(block.tiles[rows.row / kTileRows].key_stop - block.place, 0, block.keys);
}
inline Index visited_start(const Block& block, const Tile& rows) {
  const Index first = block.tiles[rows.row / kTileRows].key - block.place;
  return first >= block.keys ? block.keys : first <= 0 ? 0 : first / kTileKeys * kTileKeys;
}

template <class Visit>
SIZEGEN_INLINE void for_each_key_tile(const Block& block, Tile tile, Visit visit) {
  const Index end = visited_end(block, tile);
  for (tile.key = visited_start(block, tile); tile.key < end; tile.key += kTileKeys) {
    tile.keys = static_cast<int>(smaller(kTileKeys, end - tile.key));
    visit(tile);
  }
}

// Calls sweep(tile.width), compiled once more for a full tile, whose loops over lanes can be unrolled.
template <class Sweep>
SIZEGEN_INLINE void with_width(const Tile& tile, Sweep sweep) {
  tile.width == kTileRows ? sweep(kTileRows) : sweep(tile.width);
}

// Calls visit(key, lane, cell) for each vector of the tile, where cell = key * kTileRows + lane.
template <class Visit>
SIZEGEN_INLINE void for_each_vector(const Tile tile, Visit visit) {
  with_width(tile, [&](int width) __attribute__((always_inline)) {
    for (int key = 0; key < tile.keys; ++key) {
#pragma GCC unroll 4
      for (int lane = 0; lane < width; lane += kLanes) visit(key, lane, key * kTileRows + lane);
    }
  });
}

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

constexpr int kKeyRun = 4;

// Calls visit(Constant<count>, key) for runs of keys that cover the tile, to give the processor several
// independent chains of arithmetic at once.
template <class Visit>
SIZEGEN_INLINE void for_each_key_run(const Tile& tile, Visit visit) {
  int key = 0;
  for (; key + kKeyRun <= tile.keys; key += kKeyRun) visit(Constant<kKeyRun>{}, key);
  for (; key < tile.keys; ++key) visit(Constant<1>{}, key);
}

// `matrix` has a row for each of the block's rows.
inline void read_lanes(const Matrix& matrix, const Tile& tile, float* lanes) {
  read_padded(transposed(take_rows(matrix, tile.row, tile.rows)), lanes, kTileRows);
}

// Copies `features` lanes to one contiguous row for each of the tile's rows.
inline void lanes_to_rows(const float* lanes, Index features, const Tile& tile, float* rows) {
  read(transposed(matrix_of(lanes, features, tile.rows, kTileRows)), rows, features);
}

// Of a matrix that has a row for each query, or for each key.
inline Matrix own_rows(const Matrix& matrix, const Block& block) {
  return pick_rows(matrix, block.row, block.rows, block.row_ids);
}
inline Matrix own_keys(const Matrix& matrix, const Block& block) {
  return pick_rows(matrix, block.key, block.keys, block.key_ids);
}

// The block's entries of an array that is (B|1, L), as a column.
inline Matrix row_values(const Array& array, const Block& block) {
  return own_rows(transposed(take_rows(matrix_of(array), block.batch)), block);
}

// The block's shifts (`which` is 0) or reciprocal sums (1), as a column.
inline Matrix row_statistics(const Problem& problem, const Block& block, int which) {
  const Matrix head = take_rows(matrix_of(problem.statistics, which, block.batch), block.head);
  return own_rows(transposed(head), block);
}

// The block's part of an array that is (B|1, H|1, L, ...) or (B|1, H|1, S, ...).
inline Matrix block_rows(const Array& array, const Block& block) {
  return own_rows(matrix_of(array, block.batch, block.head), block);
}
inline Matrix block_keys(const Array& array, const Block& block, Index head) {
  return own_keys(matrix_of(array, block.batch, head), block);
}

// The block's row of an array that is (B or G, H, Ev).
inline Matrix group_row(const Array& array, const Block& block) {
  return take_rows(matrix_of(array, block.group), block.head);
}

// Each row's weight in the pooled sum; 0 in the padding.
inline void read_row_weights(const Problem& problem, const Block& block, const Tile& tile, float* lanes) {
  if (problem.row_weight.data) return read_lanes(row_values(problem.row_weight, block), tile, lanes);
  for (int lane = 0; lane < tile.width; lane += kLanes)
    store(lanes + lane, lane_indices() + lane < tile.rows ? splat(1) : Floats{});
}

// sums[key] += the sum of addend(key, lane, cell) over that key's vectors, padding included.
template <class Addend>
SIZEGEN_INLINE void add_key_sums(const Tile tile, float* sums, Addend addend) {
  with_width(tile, [&](int width) __attribute__((always_inline)) {
    for_each_key_run(tile, [&](auto run, int key) __attribute__((always_inline)) {
      Floats parts[run.value];
      SIZEGEN_UNROLL
      for (int i = 0; i < run.value; ++i) parts[i] = addend(key + i, 0, (key + i) * kTileRows);
      SIZEGEN_UNROLL
      for (int lane = kLanes; lane < width; lane += kLanes) {
        SIZEGEN_UNROLL
        for (int i = 0; i < run.value; ++i) parts[i] += addend(key + i, lane, (key + i) * kTileRows + lane);
      }
      add_lane_sums(parts, sums + key);
    });
  });
}

inline void add_key_sums(const Tile& tile, const float* cells, float* sums) {
  add_key_sums(tile, sums, [=](int, int, int cell) { return load(cells + cell); });
}

// results[row] = fold(... fold(fold(start, its cell of key 0), its cell of key 1) ...), padding included.
template <class Fold>
SIZEGEN_INLINE void fold_keys(const Tile tile, Floats start, float* results, Fold fold) {
  with_width(tile, [&](int width) __attribute__((always_inline)) {
    Floats parts[kTileRows / kLanes];
    SIZEGEN_UNROLL
    for (int part = 0; part < kTileRows / kLanes; ++part) parts[part] = start;
    for (int key = 0; key < tile.keys; ++key) {
      SIZEGEN_UNROLL
      for (int lane = 0; lane < kTileRows; lane += kLanes)
        if (lane < width) parts[lane / kLanes] = fold(parts[lane / kLanes], key * kTileRows + lane);
    }
    SIZEGEN_UNROLL
    for (int lane = 0; lane < kTileRows; lane += kLanes) store(results + lane, parts[lane / kLanes]);
  });
}

// sums[row] += the sum of that row's cells.
inline void add_row_sums(const Tile tile, const float* cells, float* sums) {
  alignas(64) float parts[kTileRows];
  fold_keys(tile, Floats{}, parts, [=](Floats sum, int cell) { return sum + load(cells + cell); });
  for (int lane = 0; lane < tile.width; lane += kLanes) accumulate(sums + lane, load(parts + lane));
}

// The sum of addend(cell) over the tile, padding included.
template <class Addend>
SIZEGEN_INLINE double sum_tile(const Tile tile, Addend addend) {
  alignas(64) float parts[kTileRows];
  fold_keys(tile, Floats{}, parts, [=](Floats sum, int cell) { return sum + addend(cell); });
  Floats sum = {};
  for (int lane = 0; lane < kTileRows; lane += kLanes) sum += load(parts + lane);
  double total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += sum[lane];
  return total;
}

}  // namespace sizegen::attention::SIZEGEN_ISA
