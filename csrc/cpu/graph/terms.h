// The terms of a walk's next step: one for each edge of each entry. Safe to include in *.simd.cpp files, since
// the functions are static.
//
// They come in flat batches, so that the loops that consume them have no branch that follows a node's degree.
#pragma once

#include "cpu/graph/graph.h"

namespace sizegen::graph {

// One row of P^k. Its columns count from the start of the segment.
struct Entries {
  const Node* columns;
  const float* values;
  Index size;
};

constexpr Index kMostBatched = 256;
constexpr int kIntoL2 = 2;  // the locality of a prefetch

template <bool kWithValues, class Value, class Consume>
static Index for_each_long_batch(const SegmentEdges& segment, const Entries row, Consume consume) {
  // Edges are copied in runs of one length, past the node's last, so that most nodes take no uncertain branch.
  constexpr Index kRun = 24, kAhead = 16;
  const Node begin = segment.begin;
  const Index *const starts = segment.out.starts + begin, last_run = starts[segment.width] - kRun;
  const Node* const nodes = segment.out.nodes;
  const float* const probability = segment.out.probability;
  const bool weighted = kWithValues && segment.weighted;
  alignas(64) Node columns[kMostBatched];
  alignas(64) Value values[kMostBatched];
  Index size = 0, terms = 0;
  const auto prefetch_edges = [&](Index entry) __attribute__((always_inline)) {
    const Index first = starts[row.columns[entry]];
    for (Index offset = 0; offset <= kRun; offset += kRun / 2) {
      __builtin_prefetch(nodes + first + offset, 0, kIntoL2);
      if (weighted) __builtin_prefetch(probability + first + offset, 0, kIntoL2);
    }
  };
  for (Index i = 1; i < kAhead && i < row.size; ++i) prefetch_edges(i);
  for (Index i = 0; i < row.size; ++i) {
    if (i + 2 * kAhead < row.size) __builtin_prefetch(starts + row.columns[i + 2 * kAhead]);
    if (i + kAhead < row.size) prefetch_edges(i + kAhead);
    const Index first = starts[row.columns[i]], end = starts[row.columns[i] + 1];
    terms += end - first;
    Value mass = kWithValues ? row.values[i] : 0;
    if (kWithValues && !weighted && first < end) mass /= end - first;
    for (Index edge = first; edge < end; edge += kRun) {
      const auto copy = [&](Index length) __attribute__((always_inline)) {
        for (Index j = 0; j < length; ++j) columns[size + j] = nodes[edge + j] - begin;
        if (weighted) {
          for (Index j = 0; j < length; ++j) values[size + j] = mass * probability[edge + j];
        } else if (kWithValues) {
          for (Index j = 0; j < length; ++j) values[size + j] = mass;
        }
      };
      const Index length = end - edge < kRun ? end - edge : kRun;
      edge <= last_run ? copy(kRun) : copy(length);
      if ((size += length) <= kMostBatched - kRun) continue;
      consume(columns, values, size);
      size = 0;
    }
  }
  consume(columns, values, size);
  return terms;
}

// Calls consume(columns, values, size) for batches of up to kMostBatched terms, and returns how many terms there
// are. The values are set only if kWithValues.
template <bool kWithValues, class Value, class Consume>
__attribute__((always_inline)) static inline Index for_each_batch(const SegmentEdges& segment, const Entries row,
                                                                  Consume consume) {
  // Gathering would double the time of a short row, as on a path, so its terms come one by one.
  constexpr Index kShortRow = 4;
  if (row.size > kShortRow) return for_each_long_batch<kWithValues, Value>(segment, row, consume);
  const Index* const starts = segment.out.starts + segment.begin;
  Index terms = 0;
  for (Index i = 0; i < row.size; ++i) {
    const Index first = starts[row.columns[i]], end = starts[row.columns[i] + 1];
    terms += end - first;
    const Value mass = kWithValues ? row.values[i] : 0;
    for (Index edge = first; edge < end; ++edge) {
      const Node column = segment.out.nodes[edge] - segment.begin;
      Value value = segment.weighted ? mass * segment.out.probability[edge] : mass / (end - first);
      consume(&column, &value, 1);
    }
  }
  return terms;
}

}  // namespace sizegen::graph
