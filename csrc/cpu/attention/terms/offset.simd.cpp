// table[clamp(j - i, -R, R) + R]. It is constant along diagonals, so the block's diagonals
// are looked up once, in the order of rising rows, and each key adds a window of them.

#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

class OffsetTerm final : public Term {
 public:
  OffsetTerm(const TermContext& context, const TermInputs& inputs)
      : keys_(context.block.keys),
        last_entry_(inputs.operand("table").values.size[3] - 1),
        first_diagonal_entry_(last_entry_ / 2 + keys_ - 1 - static_cast<Index>(inputs.number("query_start")) -
                              diagonal(context.problem, context.block, Tile{})) {
    const Index diagonals = keys_ + round_up(context.block.rows, kLanes) - 1;
    // A table may be as long as the sequence; the block needs only its own stretch.
    lowest_entry_ = entry(diagonals - 1);
    const auto stretch = [&](const Array& table) {
      return take_columns(context.parameters(table), lowest_entry_, entry(0) - lowest_entry_ + 1);
    };
    const float* table = float_rows(stretch(inputs.operand("table").values), context.scratch).data;
    values_ = context.scratch.floats(diagonals);
    for (Index index = 0; index < diagonals; ++index) values_[index] = table[entry(index) - lowest_entry_];
    const Array& gradient = inputs.operand("table").gradient;
    if (gradient.data) table_sums_ = context.deferred.doubles(stretch(gradient));
  }

  void add(const Tile& tile, float* logits) override {
    const float* window = values_ + first_diagonal(tile) + tile.keys - 1;
    for_each_vector(
        tile, [=](int key, int lane, int cell) { accumulate(logits + cell, load(window - key + lane)); });
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (!table_sums_) return;
    const Index first = first_diagonal(tile);
    const int diagonals = tile.keys + tile.rows - 1;
    if (entry(first) == entry(first + diagonals - 1)) {
      table_sums_[entry(first) - lowest_entry_] +=
          sum_tile(tile, [=](int cell) { return load(logit_gradients + cell); });
      return;
    }
    alignas(64) float sums[kTileKeys + kTileRows] = {};
    // Keys a vector apart follow each other, because a load that straddles recent stores stalls.
    for (int phase = 0; phase < kLanes; ++phase)
      for (int key = phase; key < tile.keys; key += kLanes)
        for (int lane = 0; lane < tile.width; lane += kLanes)
          accumulate(sums + (tile.keys - 1 - key) + lane, load(logit_gradients + key * kTileRows + lane));
    for (int index = 0; index < diagonals; ++index)
      table_sums_[entry(first + index) - lowest_entry_] += sums[index];
  }

 private:
  // Diagonal 0 holds the block's first row and last key.
  Index entry(Index diagonal) const { return clamp(first_diagonal_entry_ - diagonal, 0, last_entry_); }
  Index first_diagonal(const Tile& tile) const { return tile.row + keys_ - (tile.key + tile.keys); }

  const Index keys_;
  const Index last_entry_;
  const Index first_diagonal_entry_;  // before clamping
  Index lowest_entry_;
  float* values_;
  double* table_sums_ = nullptr;
};

// Where tokens are listed in another order, each pair looks its own entry up.
class ListedOffsetTerm final : public Term {
 public:
  ListedOffsetTerm(const TermContext& context, const TermInputs& inputs)
      : context_(context),
        last_entry_(static_cast<int>(inputs.operand("table").values.size[3] - 1)),
        shift_(last_entry_ / 2 - static_cast<Index>(inputs.number("query_start"))),
        table_(context.read_parameters(inputs.operand("table").values)),
        table_sums_(context.parameter_sums(inputs.operand("table").gradient)),
        entries_(context.scratch.floats(kTileCells)) {}

  void begin_rows(const Tile& tile) override {
    for (int row = 0; row < kTileRows; ++row)
      rows_[row] = row_position(context_.problem, context_.block, tile.row + smaller(row, tile.rows - 1));
  }

  void add(const Tile& tile, float* logits) override {
    for (int key = 0; key < tile.keys; ++key) {
      const Index column = key_position(context_.block, tile.key + key) + shift_;
      for (int lane = 0; lane < tile.width; lane += kLanes) {
        Ints entries;
        for (int i = 0; i < kLanes; ++i) entries[i] = clamp(column - rows_[lane + i], 0, last_entry_);
        store(entries_ + key * kTileRows + lane, Floats(entries));
        accumulate(logits + key * kTileRows + lane, gather(table_, entries));
      }
    }
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (!table_sums_) return;
    for (int key = 0; key < tile.keys; ++key)
      for (int cell = key * kTileRows; cell < key * kTileRows + tile.rows; ++cell)
        table_sums_[load_as<std::int32_t>(entries_ + cell)] += logit_gradients[cell];
  }

 private:
  const TermContext& context_;
  const int last_entry_;
  const Index shift_;  // the entry of j = i
  const float* const table_;
  double* const table_sums_;
  float* const entries_;  // of the current tile
  Index rows_[kTileRows];
};

void* make_offset(const void* context, const TermInputs& inputs) {
  const bool listed = is_listed(static_cast<const TermContext*>(context)->block);
  return (listed ? make_term<ListedOffsetTerm> : make_term<OffsetTerm>)(context, inputs);
}

}  // namespace

extern const TermKind offset_term{make_offset};

}  // namespace sizegen::attention::SIZEGEN_ISA
