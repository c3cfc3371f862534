// A summand of the logits, on one block. The kernel of the encoding called `name` is terms/name.simd.cpp,
// which subclasses Term and defines the TermKind `name_term`. The build finds it by that name.
#pragma once

#include <cstddef>

#include "tile.h"

namespace sizegen::attention::SIZEGEN_ISA {

// For each tile of rows the calls are: begin_rows; add and, in the backward pass, differentiate, for each
// tile of keys in rising order; end_rows. Terms live in the scratch arena, and are never destroyed.
class Term {
 public:
  virtual void begin_rows(const Tile&) {}
  // The padding lanes may get any value.
  virtual void add(const Tile& tile, float* logits) = 0;
  // A term that gives its values here may be spared the call of `add`: the product then adds them for free.
  virtual Multiple as_multiple(const Tile&) { return {}; }
  // Accumulates whichever gradients are wanted from those of the logits, which are 0 in the padding.
  virtual void differentiate(const Tile& tile, const float* logit_gradients) = 0;
  virtual void end_rows(const Tile&) {}
  virtual void end_block() {}

  static void* operator new(std::size_t size, Arena& arena) { return arena.bytes(static_cast<Index>(size)); }
};

struct TermContext {
  const Problem& problem;
  const Block& block;
  Arena& scratch;
  Deferred& deferred;
  Memo& memo;
  float* spare;  // a tile that all terms share, so its contents last for one call only

  // This head's row of a weight or table.
  Matrix parameters(const Array& array) const { return take_rows(matrix_of(array), block.head); }
  const float* read_parameters(const Array& array) const {
    return float_rows(parameters(array), scratch).data;
  }
  // Where to sum that row's gradient, or null.
  double* parameter_sums(const Array& gradient) const {
    return gradient.data ? deferred.doubles(parameters(gradient)) : nullptr;
  }

  // The block's part of a matrix that has a column for each key of a segment.
  Matrix pairs(const Matrix& panel) const {
    return pick_columns(own_rows(panel, block), block.column, block.keys, block.key_ids);
  }
};

// Tiles of values that no head changes, such as distances. Where several heads take a block in turn, the
// first fills them and the others find them. A term that has these sets `TermKind::sharing`.
class SharedTiles {
 public:
  explicit SharedTiles(const TermContext& context, Index count = 1) : filled_(context.block.turn > 0) {
    const Block& block = context.block;
    if (block.turns == 1 || count == 0) {
      cells_ = context.scratch.floats(count * kTileCells);
      return;
    }
    key_stride_ = count * kTileRows;
    row_stride_ = count * round_up(block.keys, kTileKeys);
    cells_ = context.memo.floats(round_up(block.rows, kTileRows) * row_stride_);
  }

  bool are_filled() const { return filled_; }
  // The first of the `count` that stand for this tile. The others follow it.
  float* at(const Tile& tile) const { return cells_ + tile.row * row_stride_ + tile.key * key_stride_; }

 private:
  const bool filled_;
  float* cells_;
  Index row_stride_ = 0, key_stride_ = 0;
};

inline Matrix tile_of(const Matrix& pairs, const Tile& tile) {
  return take_columns(take_rows(pairs, tile.row, tile.rows), tile.key, tile.keys);
}

inline void read_tile(const Matrix& pairs, const Tile& tile, float* cells) {
  read_padded(transposed(tile_of(pairs, tile)), cells, kTileRows);
}

// A tile touches too many short runs of memory for the processor to foresee them.
inline void prefetch_next_tile(const Matrix& pairs, Tile tile) {
  tile.key += kTileKeys;
  if (tile.key >= pairs.columns) return;
  tile.keys = static_cast<int>(smaller(kTileKeys, pairs.columns - tile.key));
  prefetch(tile_of(pairs, tile));
}

template <class Subclass>
void* make_term(const void* context, const TermInputs& inputs) {
  const auto& own = *static_cast<const TermContext*>(context);
  return static_cast<Term*>(new (own.scratch) Subclass(own, inputs));
}

}  // namespace sizegen::attention::SIZEGEN_ISA
