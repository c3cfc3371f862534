// What the threaded drivers share: a call's inputs, and its split into groups.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cpu/graph/memory.h"
#include "cpu/graph/simd_kernels.h"
#include "cpu/parallel.h"

namespace sizegen::graph {

inline void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

struct Job {
  Graph graph;
  const Node* sources;  // one for each row of the result
  Index rows;
  const Index* bounds;  // of the segments; no edge crosses one
  Index segments;
  ThreadPool pool;
  SimdKernels simd;
  Memory& memory;

  // Of the longest segment.
  Index width() const {
    Index longest = 0;
    for (Index i = 0; i < segments; ++i) longest = std::max(longest, bounds[i + 1] - bounds[i]);
    return longest;
  }

  // A group ends with its segment, and before any row for which is_full(row, group).
  template <class IsFull>
  std::vector<Group> groups(IsFull is_full) const {
    std::vector<Group> all;
    for (Index row = 0; row < rows; ++row) {
      const Node source = sources[row];
      if (row == 0 || is_full(row, all.back()) || source < all.back().begin || source >= all.back().end) {
        const Index* end = std::upper_bound(bounds, bounds + segments, Index{source});
        all.push_back({sources + row, 0, row, Node(end[-1]), Node(end[0])});
      }
      ++all.back().count;
    }
    return all;
  }

  // Groups end at multiples of `size` rows, so that threads seldom share a cache line of the result.
  template <class Make>
  void for_each_group(int size, Make make) const {
    for_each_group(groups([size](Index row, const Group&) { return row % size == 0; }), make);
  }

  // Calls worker.run(group, interrupt) for each group. A thread makes its worker with make(widest segment).
  template <class Make>
  void for_each_group(const std::vector<Group>& all, Make make) const {
    Node widest = 0;
    for (const Group& group : all) widest = std::max(widest, group.end - group.begin);
    std::vector<std::unique_ptr<decltype(make(widest))>> workers(pool.second);
    parallel_for(pool, all.size(), [&](Index index, int thread, Interrupt& interrupt) {
      if (!workers[thread]) workers[thread].reset(new auto(make(widest)));
      workers[thread]->run(all[index], interrupt);
    });
  }
};

}  // namespace sizegen::graph
