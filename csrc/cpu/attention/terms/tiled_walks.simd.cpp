// Each tile has a list of (cell, value) for each step, which weight[step] multiplies.

#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

static_assert(kTileRows == 64 && kTileKeys == 64, "the panel's cells are those of a tile");

class TiledWalksTerm final : public Term {
 public:
  TiledWalksTerm(const TermContext& context, const TermInputs& inputs)
      : places_(reinterpret_cast<const Index*>(inputs.operand("places").values.data) + context.block.row),
        starts_(reinterpret_cast<const Index*>(inputs.operand("starts").values.data) +
                context.block.column / kTileKeys),
        step_stride_(inputs.operand("starts").values.stride[1]),
        band_stride_(inputs.operand("starts").values.stride[2]),
        entries_(reinterpret_cast<const Entry*>(inputs.operand("entries").values.data)),
        steps_(inputs.operand("weight").values.size[3]),
        weights_(context.read_parameters(inputs.operand("weight").values)),
        weight_sums_(context.parameter_sums(inputs.operand("weight").gradient)) {}

  void add(const Tile& tile, float* logits) override {
    for (Index step = 0; step < steps_; ++step) {
      const float weight = weights_[step];
      for_each_entry(tile, step, [=](std::uint32_t cell, float value) { logits[cell] += weight * value; });
    }
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (!weight_sums_) return;
    for (Index step = 0; step < steps_; ++step) {
      double sum = 0;
      for_each_entry(tile, step,
                     [&](std::uint32_t cell, float value) { sum += logit_gradients[cell] * value; });
      weight_sums_[step] += sum;
    }
  }

 private:
  struct Entry {
    std::uint32_t cell;
    float value;
  };

  static constexpr int kLineEntries = 8;

  template <class Visit>
  SIZEGEN_INLINE void for_each_entry(const Tile& tile, Index step, Visit visit) const {
    const Index place = places_[tile.row];
    const Index* starts =
        starts_ + step * step_stride_ + place / kTileRows * band_stride_ + tile.key / kTileKeys;
    const int first_lane = static_cast<int>(place % kTileRows);
    if (first_lane == 0 && tile.rows == kTileRows && tile.keys == kTileKeys) {
      const Entry *entry = entries_ + starts[0], *const end = entries_ + starts[1];
      // The next tile's list follows this one, and is likely to be as long.
      for (const Index ahead = end - entry + 4 * kLineEntries; end - entry >= kLineEntries;
           entry += kLineEntries) {
        __builtin_prefetch(entry + ahead);
        SIZEGEN_UNROLL
        for (int i = 0; i < kLineEntries; ++i) visit(entry[i].cell, entry[i].value);
      }
      for (; entry != end; ++entry) visit(entry->cell, entry->value);
      return;
    }
    // The tile is cut short, or is made of the end of one band and the start of the next.
    const auto rows = static_cast<std::uint32_t>(tile.rows), keys = static_cast<std::uint32_t>(tile.keys);
    for (int shift = -first_lane; shift < tile.rows; shift += kTileRows, starts += band_stride_) {
      for (const Entry *entry = entries_ + starts[0], *end = entries_ + starts[1]; entry != end; ++entry) {
        const std::uint32_t cell = entry->cell;
        if (cell % kTileRows + shift < rows && cell / kTileRows < keys) visit(cell + shift, entry->value);
      }
    }
  }

  const Index* const places_;
  const Index* const starts_;  // a block starts at a whole tile of keys
  const Index step_stride_, band_stride_;
  const Entry* const entries_;
  const Index steps_;
  const float* const weights_;
  double* const weight_sums_;
};

}  // namespace

extern const TermKind tiled_walks_term{make_term<TiledWalksTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
