#include "logits.h"

namespace sizegen::attention::SIZEGEN_ISA {

Logits::Logits(const Problem& problem, const Block& block, Workspace workspace, Product product)
    : context_{problem,           block,
               workspace.scratch, workspace.deferred,
               workspace.memo,    workspace.scratch.floats(kTileCells)},
      terms_(static_cast<Term**>(workspace.scratch.bytes((problem.term_count + 1) * sizeof(Term*)))),
      row_weights_(workspace.scratch.floats(kTileRows)),
      past_(context_, -Band::kUnbounded, 0) {
  if (product == Product::kFirst)
    terms_[term_count_++] = product_ = new (workspace.scratch)
        ProductTerm(context_, {problem.query, problem.query_gradient}, {problem.key, problem.key_gradient},
                    block.key_head, problem.scale);
  for (const TermInputs* term = problem.terms; term != problem.terms + problem.term_count; ++term)
    terms_[term_count_++] = static_cast<Term*>(term->kind->make(&context_, *term));

  if (problem.log_mass.data) {
    const Matrix masses = take_rows(matrix_of(problem.log_mass), block.batch);
    log_masses_ =
        float_rows(pick_columns(masses, block.key, block.keys, block.key_ids), workspace.scratch).data;
  }
}

void Logits::begin_rows(const Tile& tile) {
  for (int index = 0; index < term_count_; ++index) terms_[index]->begin_rows(tile);
  if (context_.problem.causal) past_.begin_rows(tile);
  read_row_weights(context_.problem, context_.block, tile, row_weights_);
  first_hidden_lane_ = context_.problem.row_weight.data ? 0 : tile.rows;
  while (first_hidden_lane_ < tile.width && row_weights_[first_hidden_lane_] != 0) ++first_hidden_lane_;
}

void Logits::compute(const Tile& tile, float* logits) {
  int index = 0;
  if (product_) {
    const Multiple next = term_count_ > 1 ? terms_[1]->as_multiple(tile) : Multiple{};
    product_->set(tile, logits, next);
    index = next.cells ? 2 : 1;
  }
  for (; index < term_count_; ++index) terms_[index]->add(tile, logits);
  if (log_masses_) add_masses(tile, logits);
  if (first_hidden_lane_ < tile.width) hide_rows(tile, logits);
  if (context_.problem.causal) past_.hide_others(tile, logits);
}

const ProductTerm* Logits::as_product(const Tile& tile, Multiple& addend) {
  if (term_count_ > 2 || log_masses_ || first_hidden_lane_ < tile.width || !product_->has_runs(tile))
    return nullptr;
  if (context_.problem.causal && !past_.shows_all(tile)) return nullptr;
  addend = term_count_ == 2 ? terms_[1]->as_multiple(tile) : Multiple{};
  return term_count_ == 1 || addend.cells ? product_ : nullptr;
}

// In reverse: a formula that replaces the score turns the logits' gradients into those of the product.
void Logits::differentiate(const Tile& tile, float* logit_gradients) {
  for (int index = term_count_ - 1; index >= 0; --index) terms_[index]->differentiate(tile, logit_gradients);
}

void Logits::end_rows(const Tile& tile) {
  for (int index = 0; index < term_count_; ++index) terms_[index]->end_rows(tile);
}

void Logits::end_block() {
  for (int index = 0; index < term_count_; ++index) terms_[index]->end_block();
}

void Logits::add_masses(const Tile& tile, float* logits) const {
  const int width = tile.width;
  for (int key = 0; key < tile.keys; ++key, logits += kTileRows) {
    const float log_mass = log_masses_[tile.key + key];
    if (log_mass == -kInfinity) {
      for (int lane = 0; lane < width; lane += kLanes) store(logits + lane, splat(-kInfinity));
    } else if (log_mass != 0) {
      for (int lane = 0; lane < width; lane += kLanes) accumulate(logits + lane, splat(log_mass));
    }
  }
}

void Logits::hide_rows(const Tile& tile, float* logits) const {
  for (int lane = first_hidden_lane_ / kLanes * kLanes; lane < tile.width; lane += kLanes) {
    const Ints hidden = load(row_weights_ + lane) == 0;
    for (int key = 0; key < tile.keys; ++key) {
      float* cell = logits + key * kTileRows + lane;
      store(cell, hidden ? splat(-kInfinity) : load(cell));
    }
  }
}

}  // namespace sizegen::attention::SIZEGEN_ISA
