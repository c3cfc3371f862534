#include "logits.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

Term* make_term(const TermContext& context, const TermInputs& inputs) {
  switch (inputs.kind) {
    case Kind::kDense: return make_dense_term(context, inputs);
    case Kind::kDistance: return make_distance_term(context, inputs);
    case Kind::kRadial: return make_radial_term(context, inputs);
    case Kind::kOffset: return make_offset_term(context, inputs);
    case Kind::kLowRank: return make_low_rank_term(context, inputs);
    case Kind::kHops: return make_hops_term(context, inputs);
    case Kind::kWalks: return make_walks_term(context, inputs);
    case Kind::kTiledWalks: return make_tiled_walks_term(context, inputs);
  }
  __builtin_unreachable();
}

bool hides(const TermInputs& inputs) { return inputs.tensors[0].dtype == Dtype::kBool; }

}  // namespace

Logits::Logits(const Problem& problem, const Block& block, Workspace workspace)
    : context_{problem, block, workspace.scratch, workspace.deferred, workspace.scratch.floats(kTileCells)},
      terms_(static_cast<Term**>(workspace.scratch.bytes((problem.term_count + 1) * sizeof(Term*)))),
      row_weights_(workspace.scratch.floats(kTileRows)) {
  terms_[term_count_++] = make_query_key_term(context_);
  // Bool terms come last, so that they hide a NaN of any other term.
  for (int index = 0; index < problem.term_count; ++index)
    if (!hides(problem.terms[index])) terms_[term_count_++] = make_term(context_, problem.terms[index]);
  for (int index = 0; index < problem.term_count; ++index)
    if (hides(problem.terms[index])) terms_[term_count_++] = make_term(context_, problem.terms[index]);

  if (problem.log_mass.data) {
    const Matrix masses = take_rows(matrix_of(problem.log_mass), block.batch);
    log_masses_ = float_rows(take_columns(masses, block.key, block.keys), workspace.scratch).data;
  }
}

void Logits::begin_rows(const Tile& tile) {
  for (int index = 0; index < term_count_; ++index) terms_[index]->begin_rows(tile);
  read_row_weights(context_.problem, context_.block, tile, row_weights_);
  first_hidden_lane_ = context_.problem.row_weight.data ? 0 : tile.rows;
  while (first_hidden_lane_ < tile.width && row_weights_[first_hidden_lane_] != 0) ++first_hidden_lane_;
}

void Logits::compute(const Tile& tile, float* logits) {
  for (int index = 0; index < term_count_; ++index) terms_[index]->add(tile, logits);
  if (log_masses_) add_masses(tile, logits);
  if (first_hidden_lane_ < tile.width) hide_rows(tile, logits);
  if (context_.problem.causal) hide_future(tile, logits);
}

void Logits::differentiate(const Tile& tile, const float* logit_gradients) {
  for (int index = 0; index < term_count_; ++index) terms_[index]->differentiate(tile, logit_gradients);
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

void Logits::hide_future(const Tile& tile, float* logits) const {
  const Index lead = diagonal(context_.problem, context_.block, tile);
  for (Index key = clamp(lead + 1, 0, tile.keys); key < tile.keys; ++key) {
    const int hidden_rows = static_cast<int>(smaller(key - lead, tile.width));
    for (int lane = 0; lane < hidden_rows; lane += kLanes) {
      float* cell = logits + key * kTileRows + lane;
      store(cell, lane_indices() + lane < hidden_rows ? splat(-kInfinity) : load(cell));
    }
  }
}

}  // namespace sizegen::attention::SIZEGEN_ISA
