// The inputs that the graph kernels share.
#pragma once

#include "cuda/anywhere.cuh"

namespace sizegen::cuda {

using Node = std::int32_t;

// Compressed rows. Node u's neighbours are nodes[starts[u]] up to nodes[starts[u + 1]], rising.
struct Edges {
  const Index* starts;
  const Node* nodes;
  const float* probability;
};

struct Graph {
  Edges out, in;
  const Node* component;  // the same for nodes that reach each other; null unless edges go both ways
};

constexpr int kGroupRows = 32;

// Up to 32 consecutive rows of a result, whose sources lie in one segment. An edge that leaves the segment
// is the caller's mistake, and the kernels stay in bounds despite it.
struct Group {
  int first_row, count;
  Node begin, size;  // the segment; column c of a result is node begin + c
  int rank;          // among the groups of that segment
};

struct Job {
  Graph graph;
  const Node* sources;  // one for each row of the result
  const Group* groups;
  int group_count;
  Node width;  // of the longest segment
};

// One comparison serves both ends: a negative offset wraps around.
SIZEGEN_ANYWHERE bool is_within(Node offset, Node size) { return unsigned(offset) < unsigned(size); }

}  // namespace sizegen::cuda
