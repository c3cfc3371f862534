// The plain types that the graph kernels share. Safe to include in *.simd.cpp files.
#pragma once

#include <cstdint>

namespace sizegen::graph {

using Node = std::int32_t;
using Index = std::int64_t;

constexpr Index kMaxNodes = (Index{1} << 31) - (1 << 16);  // a node, rounded up to a whole tile, is still a Node

// Compressed rows. Node u's neighbours are nodes[starts[u]] up to nodes[starts[u + 1]], rising.
struct Edges {
  const Index* starts;
  const Node* nodes;
  const float* probability;
};

struct Graph {
  Node size;
  Edges out, in;
  const Node* component;  // the lowest node of each node's component; null unless edges go both ways
  bool weighted;          // if not, a probability is one over its tail's degree
};

// The edges that leave the nodes of one segment, from node `begin` on.
struct SegmentEdges {
  Edges out;
  Node begin, width;
  bool weighted;
};

// One thread's task: consecutive rows of a result, whose sources lie in one segment.
struct Group {
  const Node* sources;
  int count;
  Index first_row;
  Node begin, end;  // the segment; column c of a result is node begin + c
};

// Asks whether Ctrl-C was pressed.
struct Poll {
  bool (*stopped)(void*);
  void* context;
};

}  // namespace sizegen::graph
