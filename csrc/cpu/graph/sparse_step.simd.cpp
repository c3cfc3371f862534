// One step of one walk that is kept as a list of entries.
//
// A first pass over the entries' edges marks the columns in a bitmap. A column's rank in that bitmap is its
// place in the next list, and a second pass sums the terms there. So the list comes out sorted, and both
// passes stay in the L1 cache, which an accumulator for every column would not.
// Sums are in double: a hub may add up 10^5 terms.
#include <cstdlib>
#include <cstring>

#include "cpu/graph/simd_kernels.h"

namespace sizegen::graph::SIZEGEN_ISA {
namespace {

using Word = std::uint64_t;
constexpr int kLineWords = kLineColumns / 64;

// Calls visit(column, probability, mass) for each edge of each entry, and returns how many there are.
template <bool kWithValues, class Visit>
inline Index for_each_edge(const SparseStep& step, Visit visit) {
  constexpr Node kAhead = 6;
  constexpr Index kLineEdges = 16, kMostPrefetched = 8 * kLineEdges;
  const Node begin = step.begin, entries = step.entries;
  const Index* const starts = step.out.starts + begin;
  const Node *const nodes = step.out.nodes, *const columns = step.columns;
  const float* const probability = step.out.probability;
  Index edges = 0;
  for (Node i = 0; i < entries; ++i) {
    if (i + 2 * kAhead < entries) __builtin_prefetch(starts + columns[i + 2 * kAhead]);
    if (i + kAhead < entries) {
      const Index first = starts[columns[i + kAhead]], degree = starts[columns[i + kAhead] + 1] - first;
      for (Index offset = 0; offset < 2 * kLineEdges || (offset < degree && offset < kMostPrefetched);
           offset += kLineEdges) {
        __builtin_prefetch(nodes + first + offset);
        if (kWithValues) __builtin_prefetch(probability + first + offset);
      }
    }
    const double mass = kWithValues ? step.values[i] : 0;
    edges += starts[columns[i] + 1] - starts[columns[i]];
    for (Index edge = starts[columns[i]], end = starts[columns[i] + 1]; edge < end; ++edge)
      visit(static_cast<std::uint32_t>(nodes[edge] - begin), probability[edge], mass);
  }
  return edges;
}

// Lists the lines of the bitmap that have a mark, in rising order, and clears their flags. Returns how many.
// A step of few edges must not look at every flag, or all rows of a large graph would take quadratic time.
Node list_marked_lines(const SparseStep& step, Index edges) {
  constexpr Index kFlagsWorthAnEdge = 32;
  bool* const marked = step.marked_lines;
  Node *const lines = step.lines, count = 0;
  if (const Index all = std::uint32_t(step.width) / kLineColumns + 1; all <= kFlagsWorthAnEdge * edges) {
    for (Node line = 0; line < all; ++line) {
      lines[count] = line;
      count += marked[line];
    }
    std::memset(marked, 0, all);
    return count;
  }
  for_each_edge<false>(step, [&](std::uint32_t column, float, double) {
    const Node line = column / kLineColumns;
    if (marked[line]) lines[count++] = line;
    marked[line] = false;
  });
  if (count < 2) return count;
  // Not std::sort, whose copy for this instruction set the linker could give to other files.
  std::qsort(lines, count, sizeof(Node),
             [](const void* a, const void* b) { return *static_cast<const Node*>(a) - *static_cast<const Node*>(b); });
  return count;
}

}  // namespace

Node step_sparse(const SparseStep& step, StepResult wanted) {
  Word* const marks = step.marks;
  bool* const marked_lines = step.marked_lines;
  Node *const ranks = step.ranks, *const found = step.found;
  double* const sums = step.sums;

  auto mark = [=](std::uint32_t column, float, double) {
    marks[column / 64] |= Word{1} << column % 64;
    marked_lines[column / kLineColumns] = true;
  };
  const Index edges =
      wanted == StepResult::kValues ? for_each_edge<true>(step, mark) : for_each_edge<false>(step, mark);
  const Node* const lines = step.lines;
  const Node line_count = list_marked_lines(step, edges);

  Node count = 0;
  for (Node i = 0; i < line_count; ++i) {
    for (Index first = lines[i] * kLineWords, word = first; word < first + kLineWords; ++word) {
      ranks[word] = count;
      count += __builtin_popcountll(marks[word]);
    }
  }
  auto place = [=](std::uint32_t column) {
    const Index rank = ranks[column / 64] + __builtin_popcountll(marks[column / 64] & ((Word{1} << column % 64) - 1));
    found[rank] = column;
    return rank;
  };

  if (wanted == StepResult::kColumns) {
    for_each_edge<false>(step, [=](std::uint32_t column, float, double) { place(column); });
  } else if (wanted == StepResult::kValues) {
    std::memset(sums, 0, count * sizeof(double));
    for_each_edge<true>(
        step, [=](std::uint32_t column, float probability, double mass) { sums[place(column)] += mass * probability; });
    for (Node i = 0; i < count; ++i) step.values[i] = static_cast<float>(sums[i]);
  }
  if (wanted != StepResult::kCount) std::memcpy(step.columns, found, count * sizeof(Node));

  for (Node i = 0; i < line_count; ++i) std::memset(marks + lines[i] * kLineWords, 0, kLineWords * sizeof(Word));
  return count;
}

void step_to_dense(const SparseStep& step, float* dense) {
  double* const sums = step.sums;
  std::memset(sums, 0, step.width * sizeof(double));
  for_each_edge<true>(
      step, [=](std::uint32_t column, float probability, double mass) { sums[column] += mass * probability; });
  for (Node column = 0, width = step.width; column < width; ++column) dense[column] = static_cast<float>(sums[column]);
}

}  // namespace sizegen::graph::SIZEGEN_ISA
