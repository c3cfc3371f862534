// One row of P^k as a list of entries, and the scratch memory that steps it.
#pragma once

#include "cpu/graph/walks.h"

namespace sizegen::graph {

struct SparseRow {
  SparseRow(Memory& memory, Index capacity) : columns(memory, capacity), values(memory, capacity) {}

  void start_at(Node column) {
    size = 1;
    columns[0] = column;
    values[0] = 1;
  }

  Scratch<Node> columns;  // rising, from the start of the segment
  Scratch<float> values;
  Node size = 0;
};

class RowStepper {
 public:
  RowStepper(const Job& job, Index widest)
      : job_(job),
        marks_(Scratch<std::uint64_t>::zeros(job.memory, (widest + kLineColumns) / 64)),
        marked_lines_(Scratch<bool>::zeros(job.memory, widest / kLineColumns + 1)),
        lines_(job.memory, widest / kLineColumns + 1),
        ranks_(job.memory, (widest + kLineColumns) / 64),
        found_(job.memory, widest),
        sums_(job.memory, widest) {}

  // The edges that the next step will follow.
  Index work(const SparseRow& row, const Group& group) const {
    return edges_of(job_.graph.out.starts + group.begin, row.columns.get(), row.size);
  }

  void step(SparseRow& row, const Group& group, StepResult wanted) {
    row.size = job_.simd.step_sparse(describe(row, group), wanted);
  }

  void step_to_dense(const SparseRow& row, const Group& group, float* dense) {
    job_.simd.step_to_dense(describe(row, group), dense);
  }

 private:
  SparseStep describe(const SparseRow& row, const Group& group) const {
    return {segment_of(job_.graph, group), row.columns.get(), row.values.get(), row.size,     marks_.get(),
            marked_lines_.get(),           lines_.get(),      ranks_.get(),     found_.get(), sums_.get()};
  }

  const Job& job_;
  Scratch<std::uint64_t> marks_;
  Scratch<bool> marked_lines_;
  Scratch<Node> lines_, ranks_, found_;
  Scratch<double> sums_;
};

}  // namespace sizegen::graph
