// The logits of one block, tile by tile: the sum of all terms, and -inf for hidden pairs and padding.
// Both passes get them from here, bit for bit the same.
#pragma once

#include "band.h"
#include "product.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Where the product of queries and keys is left out, `compute` adds to the logits that it is given.
enum class Product { kFirst, kLeftOut };

// Its methods are called in the order that term.h gives.
class Logits {
 public:
  Logits(const Problem& problem, const Block& block, Workspace workspace, Product product = Product::kFirst);

  void begin_rows(const Tile& tile);
  void compute(const Tile& tile, float* logits);
  void differentiate(const Tile& tile, float* logit_gradients);
  void end_rows(const Tile& tile);
  void end_block();

  // The product, if this tile's logits are that plus `addend`, and it can hand them over in registers.
  const ProductTerm* as_product(const Tile& tile, Multiple& addend);

  const float* row_weights() const { return row_weights_; }

 private:
  void add_masses(const Tile& tile, float* logits) const;
  void hide_rows(const Tile& tile, float* logits) const;

  const TermContext context_;
  ProductTerm* product_ = nullptr;  // the first of the terms
  Term** terms_;
  int term_count_ = 0;
  const float* log_masses_ = nullptr;
  float* row_weights_;
  int first_hidden_lane_ = 0;
  Band past_;
};

}  // namespace sizegen::attention::SIZEGEN_ISA
