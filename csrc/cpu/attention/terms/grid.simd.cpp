// sum_a table[a, clamp(c_ja - c_ia, -R, R) + R]. Many keys share a coordinate. So a tile of rows reads the
// table once for each that occurs, into a line with a lane for each row, and a key then only adds its line.

#include "cpu/attention/table.h"
#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

Id* new_ids(Arena& scratch, Index count) { return reinterpret_cast<Id*>(scratch.zeros(count)); }

class Axis {
 public:
  Axis(const TermContext& context, const TermInputs& inputs, Index axis, Index side)
      : reach_(static_cast<Id>(side / 2)),
        queries_(take_columns(block_rows(inputs.operand("coords").values, context.block), axis, 1)) {
    Arena& scratch = context.scratch;
    const auto own = [&](const Array& table) {
      return take_columns(context.parameters(table), axis * side, side);
    };
    table_ = float_rows(own(inputs.operand("table").values), scratch).data;
    find_values(take_columns(block_keys(inputs.operand("key_coords").values, context.block, 0), axis, 1),
                scratch);
    line_of_ = new_ids(scratch, count_);
    line_values_ = new_ids(scratch, count_ + 2);
    lines_ = scratch.floats((count_ + 2) * kTileRows);
    if (const Array& gradient = inputs.operand("table").gradient; gradient.data) {
      table_sums_ = context.deferred.doubles(own(gradient));
      histogram_ = Histogram<double>(scratch, side);
      line_sums_ = scratch.floats((count_ + 2) * kTileRows);
    }
  }

  static void* operator new(std::size_t, void* place) { return place; }

  // Keys beyond every row's reach share the first line, or the second.
  void begin_rows(const Tile& tile) {
    read_lanes(queries_, tile, rows_);
    Id low = load_as<Id>(rows_), high = low;
    for (int row = 1; row < tile.rows; ++row) {
      const Id own = load_as<Id>(rows_ + row);
      low = own < low ? own : low;
      high = own > high ? own : high;
    }
    line_values_[0] = low -= reach_;
    line_values_[1] = high += reach_;
    lines_used_ = 2;
    for (Id index = 0; index < count_; ++index) {
      const Id value = values_[index];
      line_of_[index] = value <= low ? 0 : value >= high ? 1 : lines_used_;
      if (line_of_[index] == lines_used_) line_values_[lines_used_++] = value;
    }
    for (Id line = 0; line < lines_used_; ++line)
      for (int lane = 0; lane < tile.width; lane += kLanes)
        store(lines_ + line * kTileRows + lane, gather(table_, entries(line, lane)));
    if (line_sums_) __builtin_memset(line_sums_, 0, lines_used_ * kTileRows * sizeof(float));
  }

  void add(const Tile& tile, float* logits) const {
    for_each_line(tile, lines_, [=](float* line, int cell) { accumulate(logits + cell, load(line)); });
  }

  void differentiate(const Tile& tile, const float* gradients) const {
    if (line_sums_)
      for_each_line(tile, line_sums_,
                    [=](float* line, int cell) { accumulate(line, load(gradients + cell)); });
  }

  void end_rows(Tile tile, float* indices) const {
    for (Id first = 0; line_sums_ && first < lines_used_; first += kTileKeys) {
      tile.keys = static_cast<int>(smaller(kTileKeys, lines_used_ - first));
      for_each_vector(tile, [&](int line, int lane, int cell) {
        store(indices + cell, Floats(entries(first + line, lane)));
      });
      histogram_.add(tile, indices, [sums = line_sums_ + first * kTileRows](int cell, int lane) {
        return sums[cell + lane];
      });
    }
  }

  void end_block() const {
    for (Id entry = 0; table_sums_ && entry <= 2 * reach_; ++entry)
      table_sums_[entry] = histogram_.total(entry);
  }

 private:
  // Lists the keys' distinct coordinates, through a hash table whose slots hold 1 + an index, or 0.
  void find_values(const Matrix& keys, Arena& scratch) {
    values_ = new_ids(scratch, keys.rows);
    value_of_ = new_ids(scratch, keys.rows);
    int bits = 1;
    while (Index{1} << bits < 2 * keys.rows) ++bits;
    Id* const slots = new_ids(scratch, Index{1} << bits);
    for (Index key = 0; key < keys.rows; ++key) {
      const Id value = reinterpret_cast<const Id*>(keys.data)[row_offset(keys, key)];
      std::uint64_t slot = static_cast<std::uint64_t>(value) * 0x9E3779B97F4A7C15u >> (64 - bits);
      while (slots[slot] != 0 && values_[slots[slot] - 1] != value)
        slot = (slot + 1) & ((Index{1} << bits) - 1);
      if (slots[slot] == 0) values_[count_] = value, slots[slot] = ++count_;
      value_of_[key] = slots[slot] - 1;
    }
  }

  SIZEGEN_INLINE Ints entries(Id line, int lane) const {
    const Ints entry = line_values_[line] + reach_ - Ints(load(rows_ + lane));
    return limit(entry < 0 ? Ints{} : entry, 2 * reach_);
  }

  // Calls visit(that vector of the key's line, cell) for each vector of the tile.
  template <class Visit>
  SIZEGEN_INLINE void for_each_line(const Tile tile, float* lines, Visit visit) const {
    with_width(tile, [&](int width) __attribute__((always_inline)) {
      for (int key = 0; key < tile.keys; ++key) {
        float* const line = lines + line_of_[value_of_[tile.key + key]] * kTileRows;
        SIZEGEN_UNROLL
        for (int lane = 0; lane < width; lane += kLanes) visit(line + lane, key * kTileRows + lane);
      }
    });
  }

  const Id reach_;
  const Matrix queries_;
  const float* table_;
  double* table_sums_ = nullptr;
  Histogram<double> histogram_;
  Id count_ = 0, *values_, *value_of_;
  // Of the current rows:
  alignas(64) float rows_[kTileRows];  // the bits of their coordinates
  Id lines_used_ = 0, *line_of_, *line_values_;
  float *lines_, *line_sums_ = nullptr;
};

class GridTerm final : public Term {
 public:
  GridTerm(const TermContext& context, const TermInputs& inputs) : spare_(context.spare) {
    const Index count = inputs.operand("coords").values.size[3];
    first_ = end_ = static_cast<Axis*>(context.scratch.bytes(count * sizeof(Axis)));
    for (Index axis = 0; axis < count; ++axis)
      new (end_++) Axis(context, inputs, axis, inputs.operand("table").values.size[3] / count);
  }

  void begin_rows(const Tile& tile) override {
    for (Axis* axis = first_; axis != end_; ++axis) axis->begin_rows(tile);
  }
  void add(const Tile& tile, float* logits) override {
    for (Axis* axis = first_; axis != end_; ++axis) axis->add(tile, logits);
  }
  void differentiate(const Tile& tile, const float* logit_gradients) override {
    for (Axis* axis = first_; axis != end_; ++axis) axis->differentiate(tile, logit_gradients);
  }
  void end_rows(const Tile& tile) override {
    for (Axis* axis = first_; axis != end_; ++axis) axis->end_rows(tile, spare_);
  }
  void end_block() override {
    for (Axis* axis = first_; axis != end_; ++axis) axis->end_block();
  }

 private:
  float* const spare_;
  Axis *first_, *end_;
};

}  // namespace

extern const TermKind grid_term{make_term<GridTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
