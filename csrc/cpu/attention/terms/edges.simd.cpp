// table[entry] on the few pairs that have an entry. A block first finds its own entries and sorts them by
// tile, so a tile costs only the edges that it holds.

#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

// Finds a key's place among those of a block, which may be listed in any order.
class KeyPlaces {
 public:
  KeyPlaces(const Block& block, Arena& scratch)
      : ids_(block.key_ids), lowest_(block.key), highest_(block.key + block.keys - 1) {
    if (!ids_) return;
    while (Index{1} << bits_ < 4 * block.keys) ++bits_;
    slots_ = reinterpret_cast<Id*>(scratch.zeros(Index{1} << bits_));
    lowest_ = highest_ = ids_[0];
    for (Index place = 0; place < block.keys; ++place) {
      *slot_of(ids_[place]) = static_cast<Id>(place + 1);
      lowest_ = smaller(lowest_, ids_[place]);
      if (ids_[place] > highest_) highest_ = ids_[place];
    }
  }

  Index lowest() const { return lowest_; }
  Index highest() const { return highest_; }
  // Of a key between those two; -1 if the block lacks it.
  Index operator()(Id key) const { return ids_ ? *slot_of(key) - 1 : key - lowest_; }

 private:
  // A hash table with linear probing. A slot holds 1 + a place, or 0.
  Id* slot_of(Id key) const {
    std::uint64_t slot = static_cast<std::uint64_t>(key) * 0x9E3779B97F4A7C15u >> (64 - bits_);
    while (slots_[slot] != 0 && ids_[slots_[slot] - 1] != key) slot = (slot + 1) & ((Index{1} << bits_) - 1);
    return slots_ + slot;
  }

  const Id* const ids_;
  Index lowest_, highest_;
  int bits_ = 1;
  Id* slots_ = nullptr;
};

class EdgesTerm final : public Term {
 public:
  EdgesTerm(const TermContext& context, const TermInputs& inputs)
      : key_tiles_((context.block.keys + kTileKeys - 1) / kTileKeys) {
    const Index tiles = (context.block.rows + kTileRows - 1) / kTileRows * key_tiles_;
    // Counted two places on, and filled through the place between, these end up as each tile's first edge.
    firsts_ = reinterpret_cast<Id*>(context.scratch.zeros(tiles + 2));
    if (tiles == 0) return;
    const Found found = find_edges(context, inputs);
    for (const Edge* edge = found.edges; edge != found.end; ++edge) ++firsts_[edge->tile + 2];
    for (Index tile = 2; tile < tiles + 2; ++tile) firsts_[tile] += firsts_[tile - 1];

    const Index count = found.end - found.edges;
    const Operand& table = inputs.operand("table");
    const Matrix row = context.parameters(table.values);
    Id* const entries = table.gradient.data ? context.deferred.ids(count) : nullptr;
    cells_ = static_cast<Id*>(context.scratch.bytes(count * sizeof(Id)));
    values_ = context.scratch.floats(count);
    for (const Edge* edge = found.edges; edge != found.end; ++edge) {
      const Id place = firsts_[edge->tile + 1]++;
      cells_[place] = edge->cell;
      values_[place] = reinterpret_cast<const float*>(row.data)[edge->entry * row.column_stride];
      if (entries) entries[place] = edge->entry;
    }
    if (entries && count > 0)
      sums_ = context.deferred.doubles(pick_columns(context.parameters(table.gradient), 0, count, entries));
  }

  void add(const Tile& tile, float* logits) override {
    for_each_edge(tile, [=](Id edge, Id cell) { logits[cell] += values_[edge]; });
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (sums_) for_each_edge(tile, [=](Id edge, Id cell) { sums_[edge] = logit_gradients[cell]; });
  }

 private:
  struct Edge {
    Id tile, cell, entry;
  };
  struct Found {
    const Edge *edges, *end;
  };

  // The first entry from `first` on whose key is not below `key`. A pair's low half is its key.
  static Index first_from(const Index* pairs, Index first, Index end, Index key) {
    while (first < end) {
      const Index middle = (first + end) / 2;
      const bool below = static_cast<Id>(pairs[middle]) < key;
      first = below ? middle + 1 : first;
      end = below ? end : middle;
    }
    return first;
  }

  Found find_edges(const TermContext& context, const TermInputs& inputs) const {
    const Block& block = context.block;
    const auto* const starts = reinterpret_cast<const Index*>(inputs.operand("starts").values.data);
    const auto* const pairs = reinterpret_cast<const Index*>(inputs.operand("pairs").values.data);
    const auto starts_of = [&](Index row) { return starts + row_position(context.problem, block, row); };
    const KeyPlaces places(block, context.scratch);

    Index most = 0;
    for (Index row = 0; row < block.rows; ++row)
      most += smaller(starts_of(row)[1] - starts_of(row)[0], block.keys);
    Edge* const edges = static_cast<Edge*>(context.scratch.bytes(most * sizeof(Edge)));
    Edge* next = edges;
    for (Index row = 0; row < block.rows; ++row) {
      const Index end = starts_of(row)[1];
      Index entry = first_from(pairs, starts_of(row)[0], end, places.lowest());
      for (; entry < end && static_cast<Id>(pairs[entry]) <= places.highest(); ++entry) {
        const Index place = places(static_cast<Id>(pairs[entry]));
        if (place < 0) continue;
        *next++ = {static_cast<Id>(row / kTileRows * key_tiles_ + place / kTileKeys),
                   static_cast<Id>(place % kTileKeys * kTileRows + row % kTileRows), static_cast<Id>(entry)};
      }
    }
    return {edges, next};
  }

  // Causality or a window may end a tile before its last key.
  template <class Visit>
  SIZEGEN_INLINE void for_each_edge(const Tile& tile, Visit visit) const {
    const Id* const firsts = firsts_ + tile.row / kTileRows * key_tiles_ + tile.key / kTileKeys;
    for (Id edge = firsts[0], end = firsts[1]; edge != end; ++edge)
      if (cells_[edge] < tile.keys * kTileRows) visit(edge, cells_[edge]);
  }

  const Index key_tiles_;
  Id* firsts_;
  // Of each edge:
  Id* cells_ = nullptr;
  float* values_ = nullptr;
  double* sums_ = nullptr;
};

}  // namespace

extern const TermKind edges_term{make_term<EdgesTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
