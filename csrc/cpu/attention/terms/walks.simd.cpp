// The sum over steps of weight[step] * panel[step, i, j].

#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

class WalksTerm final : public Term {
 public:
  WalksTerm(const TermContext& context, const TermInputs& inputs)
      : context_(context),
        panels_(inputs.operand("walks").values),
        steps_(inputs.operand("weight").values.size[3]),
        weights_(context.read_parameters(inputs.operand("weight").values)),
        weight_sums_(context.parameter_sums(inputs.operand("weight").gradient)) {}

  void add(const Tile& tile, float* logits) override {
    for (Index step = 0; step < steps_; ++step) {
      const Matrix pairs = panel(step), walks = tile_of(pairs, tile);
      FloatRows keys{reinterpret_cast<const float*>(walks.data), walks.column_stride};
      if (walks.row_stride != 1 || is_listed(walks) || tile.rows != tile.width) {
        read_tile(pairs, tile, context_.spare);
        keys = {context_.spare, kTileRows};
      }
      for_each_vector(tile, [=, weight = splat(weights_[step])](int key, int lane, int cell) {
        store(logits + cell, fma(weight, load(keys[key] + lane), load(logits + cell)));
      });
      prefetch_next_tile(pairs, tile);
    }
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (!weight_sums_) return;
    for (Index step = 0; step < steps_; ++step) {
      read_tile(panel(step), tile, context_.spare);
      weight_sums_[step] += sum_tile(tile, [logit_gradients, walks = context_.spare](int cell) {
        return load(logit_gradients + cell) * load(walks + cell);
      });
    }
  }

 private:
  Matrix panel(Index step) const { return context_.pairs(matrix_of(panels_, step, 0)); }

  const TermContext& context_;
  const Array& panels_;
  const Index steps_;
  const float* const weights_;
  double* const weight_sums_;
};

}  // namespace

extern const TermKind walks_term{make_term<WalksTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
