// The nodes within a few hops of each tile of sources, and an order of the nodes that keeps those few.
#pragma once

#include "cpu/graph/job.h"

namespace sizegen::graph {

constexpr int kTileSources = 64;

// Writes the nodes of each segment so that every kTileSources of them, from its start, are a cluster.
void cluster_order(const Job& job, Node* order);

struct NearNodes {
  std::vector<Node> nodes;
  std::vector<std::uint8_t> hops;  // kTileSources for each node: from each source, or reach + 1 if that is farther
};

// For the tiles that start at these rows of the job, and end with its segment or when they are full. It
// stops after the first tile that takes the number of listed nodes past `most_nodes`.
std::vector<NearNodes> near_nodes(const Job& job, const std::vector<Index>& first_rows, int reach, Index most_nodes);

}  // namespace sizegen::graph
