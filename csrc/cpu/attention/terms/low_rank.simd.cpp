// left_i . right_j

#include "cpu/attention/product.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

Factor factor(const Operand& operand) { return {operand.values, operand.gradient}; }

class LowRankTerm final : public ProductTerm {
 public:
  LowRankTerm(const TermContext& context, const TermInputs& inputs)
      : ProductTerm(context, factor(inputs.operand("left")), factor(inputs.operand("right")),
                    context.block.head, 1) {}
};

}  // namespace

extern const TermKind low_rank_term{make_term<LowRankTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
