// table[d_1 + R_1, ..., d_c + R_c], where d_a = clamp(c_ja - c_ia, -R_a, R_a). The table is flattened.

#include "cpu/attention/taps.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

// Its floats hold the bits of int32s, apart from the table's.
class JointGridTerm final : public Term {
 public:
  JointGridTerm(const TermContext& context, const TermInputs& inputs)
      : axes_(inputs.operand("coords").values.size[3]),
        size_(inputs.operand("table").values.size[3]),
        table_(context.read_parameters(inputs.operand("table").values)),
        sums_(context, inputs.operand("table").gradient, size_),
        queries_(block_rows(inputs.operand("coords").values, context.block)),
        reaches_(context.scratch.floats(axes_)),
        keys_(context.scratch.floats(context.block.keys * axes_)),
        lanes_(context.scratch.floats(axes_ * kTileRows)),
        entries_(context) {
    read(context.parameters(inputs.operand("reaches").values), reaches_, 0);
    read(block_keys(inputs.operand("key_coords").values, context.block, 0), keys_, axes_);
  }

  void begin_rows(const Tile& tile) override { read_lanes(queries_, tile, lanes_); }

  void add(const Tile& tile, float* logits) override {
    if (!entries_.are_filled()) locate(tile);
    for_each_vector(tile, [logits, table = table_, entries = entries_.at(tile)](int, int, int cell) {
      accumulate(logits + cell, gather(table, Ints(load(entries + cell))));
    });
  }

  void differentiate(const Tile& tile, const float* gradients) override {
    if (sums_.are_wanted())
      sums_.add(tile, entries_.at(tile), [=](int cell) { return Taps<1>{load(gradients + cell)}; });
  }

  void end_block() override { sums_.end_block(); }

 private:
  void locate(const Tile& tile) const {
    for (Index axis = 0; axis < axes_; ++axis) {
      const Id reach = load_as<Id>(reaches_ + axis);
      const float *const rows = lanes_ + axis * kTileRows, *const keys = keys_ + tile.key * axes_ + axis;
      for_each_vector(tile, [=, entries = entries_.at(tile), axes = axes_](int key, int lane, int cell) {
        const Ints offset = load_as<Id>(keys + key * axes) + reach - Ints(load(rows + lane));
        const Ints own = limit(offset < 0 ? Ints{} : offset, 2 * reach);
        store(entries + cell, Floats(axis == 0 ? own : Ints(load(entries + cell)) * (2 * reach + 1) + own));
      });
    }
  }

  const Index axes_, size_;
  const float* const table_;
  const TapSums<1> sums_;
  const Matrix queries_;
  float *const reaches_, *const keys_, *const lanes_;
  const SharedTiles entries_;
};

Sharing sharing(const TermInputs& inputs) {
  constexpr Index kAxisCost = 10, kMostAxes = 1 << 20;
  return {1, static_cast<int>(kAxisCost * smaller(inputs.operand("coords").values.size[3], kMostAxes))};
}

}  // namespace

extern const TermKind joint_grid_term{make_term<JointGridTerm>, sharing};

}  // namespace sizegen::attention::SIZEGEN_ISA
