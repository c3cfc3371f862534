// The backward pass on one block. It recomputes the probabilities P from the saved statistics. With O the
// output, G its gradient, M the dropout factors and S the logits,
//
//   dS_ij = P_ij (M_ij G_i . v_j - G_i . O_i)        dv_j = sum_i P_ij M_ij G_i
//
// and each term takes its gradients from dS. When the output is pooled, G_i = a_i g for one vector g.
// Then G_i . v_j is a number for each key, and dv_j a multiple of g, which saves two of the five products.

#include "dropout.h"
#include "kernels.h"
#include "logits.h"
#include "softmax.h"
#include "upstream.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

bool wants_logit_gradients(const Problem& problem) {
  bool wanted = problem.query_gradient.data || problem.key_gradient.data;
  for (const TermInputs* term = problem.terms; term != problem.terms + problem.term_count; ++term)
    for (int index = 0; index < term->operand_count; ++index)
      wanted |= term->operands[index].gradient.data != nullptr;
  return wanted;
}

// Turns a tile of logits into the weights P M and the gradients dS. drop(cell, x) multiplies x by M.
template <class Cells, class Drop>
void differentiate_softmax(const Tile tile, const float* logits, const RowFactors& factors, const Cells cells,
                           Drop drop) {
  for (int lane = 0; lane < tile.width; lane += kLanes) {
    const Floats projection = load(factors.projection + lane);
    for_each_weight(tile, lane, logits, load(factors.shift + lane), load(factors.scale + lane),
                    [&](auto run, int first, const Floats* weights) __attribute__((always_inline)) {
                      SIZEGEN_UNROLL
                      for (int i = 0; i < run.value; ++i) {
                        const int key = first + i, cell = key * kTileRows + lane;
                        store(cells.gradients + cell,
                              weights[i] * (drop(cell, cells.along_value(key, cell)) - projection));
                        cells.take_weight(key, cell, drop(cell, weights[i]));
                      }
                    });
  }
}

// The same with no dropout and no stored logits, if the tile allows.
template <class Cells>
__attribute__((noinline)) bool differentiate_fresh_softmax(Logits& logits, const Tile tile,
                                                           const RowFactors& factors, const Cells cells) {
  return for_each_fresh_weight<Range::kClamped>(
      logits, tile, factors.shift,
      [&](int key, int first, const Floats* weights) __attribute__((always_inline)) {
        SIZEGEN_UNROLL
        for (int i = 0; i < kRunVectors; ++i) {
          const int lane = first + i * kLanes, cell = key * kTileRows + lane;
          const Floats weight = weights[i] * load(factors.scale + lane);
          store(cells.gradients + cell,
                weight * (cells.along_value(key, cell) - load(factors.projection + lane)));
          cells.take_weight(key, cell, weight);
        }
      });
}

template <class Upstream>
void differentiate_block(const Problem& problem, const Block& block, Workspace workspace) {
  Logits logits(problem, block, workspace);
  Dropout dropout(problem, block);
  Upstream upstream(problem, block, workspace);
  const bool through_logits = wants_logit_gradients(problem);
  float* const tile_logits = workspace.scratch.floats(kTileCells);
  float* const kept = dropout.active() ? workspace.scratch.floats(kTileCells) : nullptr;  // M
  float* const output_lanes = workspace.scratch.floats(problem.value.size[3] * kTileRows);
  RowFactors factors;

  const auto differentiate_tile = [&](const Tile& tile) {
    const auto cells = upstream.begin_tile(tile, tile_logits, through_logits);
    if (kept) {
      logits.compute(tile, tile_logits);
      dropout.for_each_factor(tile, [=](int cell, Floats factor) { store(kept + cell, factor); });
      differentiate_softmax(tile, tile_logits, factors, cells,
                            [=](int cell, Floats x) { return x * load(kept + cell); });
    } else if (!differentiate_fresh_softmax(logits, tile, factors, cells)) {
      logits.compute(tile, tile_logits);
      differentiate_softmax(tile, tile_logits, factors, cells, [](int, Floats x) { return x; });
    }
    if (through_logits) logits.differentiate(tile, cells.gradients);
    upstream.end_tile(tile, cells);
  };

  for_each_row_tile(block.rows, [&](const Tile& rows) {
    if (visited_start(block, rows) >= visited_end(block, rows)) return;
    logits.begin_rows(rows);
    dropout.begin_rows(rows);
    read_lanes(row_statistics(problem, block, 0), rows, factors.shift);
    read_lanes(row_statistics(problem, block, 1), rows, factors.scale);
    read_lanes(block_rows(problem.output, block), rows, output_lanes);
    upstream.begin_rows(rows, output_lanes, logits.row_weights(), factors);
    for_each_key_tile(block, rows, differentiate_tile);
    logits.end_rows(rows);
  });
  logits.end_block();
  upstream.end_block();
}

}  // namespace

void differentiate(const Problem& problem, const Block& block, Workspace workspace) {
  if (block.keys == 0) return;
  if (problem.upstream_is_pooled) {
    differentiate_block<PooledUpstream>(problem, block, workspace);
  } else {
    differentiate_block<RowUpstream>(problem, block, workspace);
  }
}

}  // namespace sizegen::attention::SIZEGEN_ISA
