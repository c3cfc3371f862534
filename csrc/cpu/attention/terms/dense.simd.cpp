// A stored value for each pair, perhaps broadcast, or a bool that hides it.

#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

class DenseTerm final : public Term {
 public:
  DenseTerm(const TermContext& context, const TermInputs& inputs)
      : values_(context.pairs(
            matrix_of(inputs.operand("entries").values, context.block.batch, context.block.head))),
        spare_(context.spare) {
    const Array& gradient = inputs.operand("entries").gradient;
    if (gradient.data) prepare_gradient(context, gradient);
  }

  void add(const Tile& tile, float* logits) override {
    const float* values = spare_;
    read_tile(values_, tile, spare_);
    prefetch_next_tile(values_, tile);
    if (values_.dtype == Dtype::kBool) {
      for_each_vector(tile, [=](int, int, int cell) {
        store(logits + cell, Ints(load(values + cell)) == 0 ? splat(-kInfinity) : load(logits + cell));
      });
    } else {
      for_each_vector(tile, [=](int, int, int cell) { accumulate(logits + cell, load(values + cell)); });
    }
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (key_sums_) {
      add_key_sums(tile, logit_gradients, key_sums_ + tile.key);
    } else if (row_sums_) {
      add_row_sums(tile, logit_gradients, row_sums_ + tile.row);
    } else if (pair_sums_.data) {
      lanes_to_rows(logit_gradients, tile.keys, tile, spare_);
      add_into(spare_, tile.keys, tile_of(pair_sums_, tile));
      prefetch_next_tile(pair_sums_, tile);
    }
  }

 private:
  void prepare_gradient(const TermContext& context, const Array& gradient) {
    const Block& block = context.block;
    const Array& query = context.problem.query;
    const Matrix pairs = context.pairs(matrix_of(gradient, block.batch, block.head));
    if (gradient.size[2] == 1) {
      key_sums_ = context.deferred.floats(take_rows(pairs, 0), block.keys);
    } else if (gradient.size[3] == 1) {
      row_sums_ = context.deferred.floats(take_rows(transposed(pairs), 0), round_up(block.rows, kLanes));
    } else if (gradient.size[0] == query.size[0] && gradient.size[1] == query.size[1]) {
      pair_sums_ = pairs;  // no other block has these pairs
    } else {
      pair_sums_ = matrix_of(context.deferred.floats(pairs, block.keys), block.rows, block.keys, block.keys);
    }
  }

  const Matrix values_;
  float* const spare_;
  // At most one of these is set, by the gradient's shape.
  float* key_sums_ = nullptr;
  float* row_sums_ = nullptr;
  Matrix pair_sums_ = {};
};

}  // namespace

extern const TermKind dense_term{make_term<DenseTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
