// The steps of an online softmax. A weight is exp(logit - shift), where a row's shift is one of its logits
// and at most kSlack below the largest. Logits stay in natural units, because finfo.min times log2(e) would
// overflow. A shift starts at kLowest, not -inf, so that a row which is hidden so far never computes
// -inf - -inf.
#pragma once

#include "exp.h"
#include "tile.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Following every new largest logit would rescale the sums in most tiles.
constexpr float kSlack = 3;

// Raises the rows' shifts as far as the tile's logits require, and calls shrink(lane, factor) for each vector
// of rows whose earlier weights then change.
template <class Shrink>
SIZEGEN_INLINE void raise_shifts(const Tile tile, const float* logits, float* shifts, Shrink shrink) {
  alignas(64) float largest[kTileRows];
  fold_keys(tile, splat(kLowest), largest,
            [=](Floats so_far, int cell) { return max(so_far, load(logits + cell)); });
  for (int lane = 0; lane < tile.width; lane += kLanes) {
    const Floats before = load(shifts + lane);
    const Ints rises = load(largest + lane) - before > kSlack;
    if (!any(rises)) continue;
    const Floats after = rises ? load(largest + lane) : before;
    store(shifts + lane, after);
    if (tile.key > 0) shrink(lane, exp(before - after));
  }
}

// Calls visit(run, key, weights) down one vector of rows, with factor * exp(logit - shift) for a run of keys.
template <class Visit>
SIZEGEN_INLINE void for_each_weight(const Tile tile, int lane, const float* logits, Floats shift,
                                    Floats factor, Visit visit) {
  const Exponential exponentiate(factor);
  for_each_key_run(tile, [&](auto run, int key) __attribute__((always_inline)) {
    Floats x[run.value];
    SIZEGEN_UNROLL
    for (int i = 0; i < run.value; ++i) x[i] = load(logits + (key + i) * kTileRows + lane) - shift;
    exponentiate(x);
    visit(run, key, x);
  });
}

// Replaces the logits of one vector of rows by their weights, and returns the sums. The loop leaves the
// memory system idle, so it calls meanwhile(key) for each run of keys.
template <class Meanwhile>
SIZEGEN_INLINE Floats weigh(const Tile tile, int lane, float* cells, Floats shift, Meanwhile meanwhile) {
  Floats sum = {};
  for_each_weight(tile, lane, cells, shift, splat(1),
                  [&](auto run, int key, const Floats* weights) __attribute__((always_inline)) {
                    meanwhile(key);
                    Floats part = weights[0];
                    SIZEGEN_UNROLL
                    for (int i = 0; i < run.value; ++i) {
                      store(cells + (key + i) * kTileRows + lane, weights[i]);
                      if (i > 0) part += weights[i];
                    }
                    sum += part;
                  });
  return sum;
}

}  // namespace sizegen::attention::SIZEGEN_ISA
