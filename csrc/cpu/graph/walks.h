// Rows of powers of the transition matrix P, for a job's sources.
#pragma once

#include "cpu/graph/job.h"

namespace sizegen::graph {

struct Powers {
  std::vector<Index> steps;  // in any order; not empty
  bool scaled;               // by the size of the segment

  Index last() const { return *std::max_element(steps.begin(), steps.end()); }
  bool wants(Index step) const { return std::count(steps.begin(), steps.end(), step) > 0; }
  float scale(const Group& group) const { return scaled ? group.end - group.begin : 1; }

  template <class Emit>
  void for_each_slot(Index step, Emit emit) const {
    for (std::size_t slot = 0; slot < steps.size(); ++slot)
      if (steps[slot] == step) emit(static_cast<Index>(slot));
  }
};

// The edges that leave these nodes.
inline Index edges_of(const Index* starts, const Node* nodes, Node count) {
  Index edges = 0;
  for (Node i = 0; i < count; ++i) edges += starts[nodes[i] + 1] - starts[nodes[i]];
  return edges;
}

inline SegmentEdges segment_of(const Graph& graph, const Group& group) {
  return {graph.out, group.begin, group.end - group.begin, graph.weighted};
}

// The cost of one step in lanes, in edges followed by a sparse row.
inline Index lane_step_cost(const Graph& graph, const Group& group) {
  return graph.in.starts[group.end] - graph.in.starts[group.begin] + 4 * Index{group.end - group.begin};
}

// One row may be far above the mean, so it may cost four times its share of a step in lanes.
inline Index most_sparse_work(const Graph& graph, const Group& group) {
  return 4 * lane_step_cost(graph, group) / kWalkLanes;
}

// Writes the number of entries in each row of P^k, or -1 for a row that is skipped, as one of its steps would
// follow more than `effort` times most_sparse_work edges. Returns false, early, once more than `most_skipped` are.
bool count_walks(const Job& job, Index k, double effort, Index most_skipped, Index* counts);

// Writes each row of P^k from starts[row] to starts[row + 1], in rising columns.
void sparse_walks(const Job& job, Index k, const Index* starts, Node* columns, float* values);

// Writes out[slot * slot_stride + column * column_stride + row].
void dense_walks(const Job& job, const Powers& powers, float* out, Index slot_stride, Index column_stride);

}  // namespace sizegen::graph
