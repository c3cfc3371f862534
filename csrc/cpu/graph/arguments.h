// Checks of what Python passes, so that no integer, size or stride takes a kernel out of bounds.
// The contents of the edge arrays are trusted: sizegen/_graph/adjacency.py makes them, and nothing changes them.
#pragma once

#include <pybind11/numpy.h>

#include "cpu/graph/walks.h"

namespace sizegen::graph {

// `packed_axis`, if any, must have a stride of one element. The other strides are free.
template <class T, int kFlags>
void require_array(const char* name, const pybind11::array_t<T, kFlags>& array,
                   std::initializer_list<Index> least_shape, int packed_axis = -1) {
  bool fits = array.ndim() == Index(least_shape.size());
  fits = fits && (array.size() == 0 || reinterpret_cast<std::uintptr_t>(array.data()) % sizeof(T) == 0);
  for (int axis = 0; fits && axis < array.ndim(); ++axis) {
    const Index size = array.shape(axis), stride = array.strides(axis);
    fits = size >= least_shape.begin()[axis] &&
           (size <= 1 || (axis == packed_axis ? stride == sizeof(T) : stride % Index{sizeof(T)} == 0));
  }
  if (!fits) throw std::invalid_argument(std::string(name) + " has the wrong shape, strides or alignment");
}

inline void require_closed(const Edges& edges, Index begin, Index end) {
  for (Index node = begin; node < end; ++node) {
    const Index first = edges.starts[node], last = edges.starts[node + 1] - 1;
    require(first > last || (edges.nodes[first] >= begin && edges.nodes[last] < end), "an edge crosses segments");
  }
}

inline void require_valid(const Job& job) {
  constexpr int kMostThreads = 1 << 16;
  require(job.pool.first && job.pool.second >= 1 && job.pool.second <= kMostThreads, "the thread pool is invalid");
  const Index begin = job.bounds[0], end = job.bounds[job.segments];
  require(begin >= 0 && end <= job.graph.size && std::is_sorted(job.bounds, job.bounds + job.segments + 1),
          "bounds must rise within the graph");
  for (Index row = 0; row < job.rows; ++row)
    require(job.sources[row] >= begin && job.sources[row] < end, "a source lies outside the bounds");
  for (Index segment = 0; segment < job.segments; ++segment) {
    const Index* const bounds = job.bounds + segment;
    if (bounds[1] - bounds[0] == job.graph.size) continue;
    require_closed(job.graph.out, bounds[0], bounds[1]);
    if (!job.graph.component) require_closed(job.graph.in, bounds[0], bounds[1]);
  }
}

inline Powers checked_powers(const std::vector<Index>& steps, bool scaled) {
  require(!steps.empty() && *std::min_element(steps.begin(), steps.end()) >= 0,
          "there must be a step count, and none below 0");
  return {steps, scaled};
}

}  // namespace sizegen::graph
