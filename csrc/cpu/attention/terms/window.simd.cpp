// 0 where least <= j - i <= greatest, and -inf elsewhere.

#include "cpu/attention/band.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

class WindowTerm final : public Term {
 public:
  WindowTerm(const TermContext& context, const TermInputs& inputs)
      : band_(context, static_cast<Index>(inputs.number("least")),
              static_cast<Index>(inputs.number("greatest"))) {}

  void begin_rows(const Tile& tile) override { band_.begin_rows(tile); }
  void add(const Tile& tile, float* logits) override { band_.hide_others(tile, logits); }
  void differentiate(const Tile&, const float*) override {}

 private:
  Band band_;
};

}  // namespace

extern const TermKind window_term{make_term<WindowTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
