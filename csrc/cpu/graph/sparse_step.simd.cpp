// One step of one walk that is kept as a list of entries.
//
// A first pass over the entries' edges marks the columns in a bitmap. A column's rank in that bitmap is its
// place in the next list, and a second pass sums the terms there. So the list comes out sorted, and both
// passes stay in the L1 cache, which an accumulator for every column would not.
// Sums are in double: a hub may add up 10^5 terms.
#include <cstdlib>
#include <cstring>

#include "cpu/graph/simd_kernels.h"
#include "cpu/graph/terms.h"

namespace sizegen::graph::SIZEGEN_ISA {
namespace {

using Word = std::uint64_t;
constexpr int kLineWords = kLineColumns / 64;

Entries entries_of(const SparseStep& step) { return {step.columns, step.values, step.entries}; }

Node lines_of(const SparseStep& step) { return std::uint32_t(step.segment.width) / kLineColumns + 1; }

// Calls visit(column) for each edge of each entry, and returns how many there are.
template <class Visit>
inline Index for_each_column(const SparseStep& step, Visit visit) {
  return for_each_batch<false, double>(step.segment, entries_of(step), [=](const Node* columns, double*, Index size) {
#pragma GCC unroll 4
    for (Index i = 0; i < size; ++i) visit(std::uint32_t(columns[i]));
  });
}

// Lists the lines of the bitmap that have a mark, in rising order, and clears their flags. Returns how many.
// A step of few edges must not look at every flag, or all rows of a large graph would take quadratic time.
Node list_marked_lines(const SparseStep& step, Index edges) {
  constexpr Index kFlagsWorthAnEdge = 32;
  bool* const marked = step.marked_lines;
  Node *const lines = step.lines, count = 0;
  if (const Index all = lines_of(step); all <= kFlagsWorthAnEdge * edges) {
    for (Node line = 0; line < all; ++line) {
      lines[count] = line;
      count += marked[line];
    }
    std::memset(marked, 0, all);
    return count;
  }
  for_each_column(step, [&](std::uint32_t column) {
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

// Marks the columns of the next step, and lists the lines that may have a mark. Returns how many.
Node mark_columns(const SparseStep& step) {
  const auto mark = [marks = step.marks](std::uint32_t column) { marks[column / 64] |= Word{1} << column % 64; };
  // Reading a line without a mark costs less than an entry does, so a long row needs no flags.
  if (const Node all = lines_of(step); all <= 2 * Index{step.entries}) {
    for_each_column(step, mark);
    for (Node line = 0; line < all; ++line) step.lines[line] = line;
    return all;
  }
  const Index edges = for_each_column(step, [=, marked_lines = step.marked_lines](std::uint32_t column) {
    mark(column);
    marked_lines[column / kLineColumns] = true;
  });
  return list_marked_lines(step, edges);
}

}  // namespace

Node step_sparse(const SparseStep& step, StepResult wanted) {
  Word* const marks = step.marks;
  Node *const ranks = step.ranks, *const found = step.found;
  double* const sums = step.sums;

  const Node* const lines = step.lines;
  const Node line_count = mark_columns(step);

  Node count = 0;
  for (Node i = 0; i < line_count; ++i) {
    for (Index first = lines[i] * kLineWords, word = first; word < first + kLineWords; ++word) {
      ranks[word] = count;
      count += __builtin_popcountll(marks[word]);
    }
  }
  const auto rank_of = [=](std::uint32_t column) {
    return ranks[column / 64] + __builtin_popcountll(marks[column / 64] & ((Word{1} << column % 64) - 1));
  };

  if (wanted == StepResult::kColumns) {
    for_each_column(step, [=](std::uint32_t column) { found[rank_of(column)] = column; });
  } else if (wanted == StepResult::kValues) {
    std::memset(sums, 0, count * sizeof(double));
    for_each_batch<true, double>(step.segment, entries_of(step), [=](const Node* columns, double* terms, Index size) {
      // In one loop, each load would wait for the rank of the store before it.
      std::uint32_t places[kMostBatched];
#pragma GCC unroll 4
      for (Index i = 0; i < size; ++i) places[i] = rank_of(columns[i]);
#pragma GCC unroll 4
      for (Index i = 0; i < size; ++i) {
        const std::uint32_t place = places[i];
        found[place] = columns[i];
        sums[place] += terms[i];
      }
    });
    for (Node i = 0; i < count; ++i) step.values[i] = static_cast<float>(sums[i]);
  }
  if (wanted != StepResult::kCount) std::memcpy(step.columns, found, count * sizeof(Node));

  for (Node i = 0; i < line_count; ++i) std::memset(marks + lines[i] * kLineWords, 0, kLineWords * sizeof(Word));
  return count;
}

void step_to_dense(const SparseStep& step, float* dense) {
  double* const sums = step.sums;
  const Node width = step.segment.width;
  std::memset(sums, 0, width * sizeof(double));
  for_each_batch<true, double>(step.segment, entries_of(step), [=](const Node* columns, double* terms, Index size) {
    for (Index i = 0; i < size; ++i) sums[columns[i]] += terms[i];
  });
  for (Node column = 0; column < width; ++column) dense[column] = static_cast<float>(sums[column]);
}

}  // namespace sizegen::graph::SIZEGEN_ISA
