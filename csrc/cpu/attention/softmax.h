// The steps of an online softmax. A weight is exp(logit - shift), where a row's shift is one of its logits
// and at most log(kLargestTileSum) below the largest. Logits stay in natural units, because finfo.min times
// log2(e) would overflow. A shift starts at kLowest, not -inf, so that a row which is hidden so far never
// computes -inf - -inf.
#pragma once

#include "exp.h"
#include "logits.h"

namespace sizegen::attention::SIZEGEN_ISA {

// Following every new largest logit would rescale the sums in most tiles.
constexpr float kSlack = 3;
// What a row's weights in one tile may add up to, where its largest logit is not sought.
constexpr float kLargestTileSum = 2048;

// Raises the rows' shifts as far as the tile's logits require, and calls shrink(lane, factor) for each vector
// of rows whose earlier weights then change. Returns whether there was one.
template <class Shrink>
SIZEGEN_INLINE bool raise_shifts(const Tile tile, const float* logits, float* shifts, bool is_first,
                                 Shrink shrink) {
  alignas(64) float largest[kTileRows];
  fold_keys(tile, splat(kLowest), largest,
            [=](Floats so_far, int cell) { return max(so_far, load(logits + cell)); });
  bool rose = false;
  for (int lane = 0; lane < tile.width; lane += kLanes) {
    const Floats before = load(shifts + lane);
    const Ints rises = load(largest + lane) - before > kSlack;
    if (!any(rises)) continue;
    const Floats after = rises ? load(largest + lane) : before;
    store(shifts + lane, after);
    if (is_first) continue;
    shrink(lane, exp(before - after));
    rose = true;
  }
  return rose;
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

// Calls visit(key, lane, weights) with exp(logit - shift) for kRunVectors vectors of rows, straight from the
// registers of the product. Returns false, having done nothing, if the tile's logits cannot be made that way.
template <Range kRange, class Visit>
SIZEGEN_INLINE bool for_each_fresh_weight(Logits& logits, const Tile tile, const float* shifts, Visit visit) {
  Multiple addend;
  const ProductTerm* const product = logits.as_product(tile, addend);
  if (!product) return false;
  const Exponential exponentiate;
  SIZEGEN_UNROLL
  for (int lane = 0; lane < kTileRows; lane += kRunVectors * kLanes) {
    product->for_each_run(tile, lane, addend,
                          [&](int key, Floats(&x)[kRunVectors]) __attribute__((always_inline)) {
                            SIZEGEN_UNROLL
                            for (int i = 0; i < kRunVectors; ++i) x[i] -= load(shifts + lane + i * kLanes);
                            exponentiate.operator()<kRange>(x);
                            visit(key, lane, x);
                          });
  }
  return true;
}

// Fills `cells` with weights and `sums` with each row's sum, on the guess that no shift must rise, which
// spares storing the logits and seeking their largest. Returns whether the sums bear that out. Calls
// meanwhile(cell) for each vector.
template <class Meanwhile>
__attribute__((noinline)) bool weigh_by_guess(Logits& logits, const Tile tile, float* cells,
                                              const float* shifts, float* sums, Meanwhile meanwhile) {
  Floats parts[kTileRows / kLanes] = {};
  bool holds = for_each_fresh_weight<Range::kUnclamped>(
      logits, tile, shifts, [&](int key, int lane, const Floats* weights) __attribute__((always_inline)) {
        SIZEGEN_UNROLL
        for (int i = 0; i < kRunVectors; ++i) {
          meanwhile(key * kTileRows + lane + i * kLanes);
          store(cells + key * kTileRows + lane + i * kLanes, weights[i]);
          parts[lane / kLanes + i] += weights[i];
        }
      });
  SIZEGEN_UNROLL
  for (int part = 0; part < kTileRows / kLanes; ++part) {
    holds &= !any(~(abs(parts[part]) <= kLargestTileSum));
    store(sums + part * kLanes, parts[part]);
  }
  return holds;
}

}  // namespace sizegen::attention::SIZEGEN_ISA
