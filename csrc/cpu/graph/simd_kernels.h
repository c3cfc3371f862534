// The kernels that are compiled once for each instruction set.
#pragma once

#include "cpu/graph/graph.h"

namespace sizegen::graph {

constexpr int kMaxBitSources = 512;  // one cache line a node
constexpr int kMaxByteHops = 254;    // a byte keeps one more value for "unreachable"
constexpr int kWalkLanes = 16;       // one cache line of floats a node

struct BitSearch {
  Group group;
  int cap;            // at most kMaxByteHops; longer distances are written as cap, and unreachable as cap + 1
  bool must_fit;      // give up, in place of capping a distance
  std::uint8_t* out;  // source s to column c goes to out[c * stride + s]
  Index stride;
  void* scratch;  // bit_search_scratch(...) bytes, aligned to a cache line
  Poll poll;
};

// Eleven bit sets and eight integers a node at most, of which only those in use are touched.
constexpr Index bit_search_scratch(Index nodes, int sources) {
  return (nodes + 64) * (11 * (sources > 256 ? 64 : sources > 128 ? 32 : sources > 64 ? 16 : 8) + 32) + 2048;
}

constexpr int kLineColumns = 512;  // one cache line of a bitmap

struct SparseStep {
  SegmentEdges segment;
  Node* columns;  // of the walk, with its values; the step replaces them
  float* values;
  Node entries;

  // Scratch. The first two are all zero between steps: a bit a column, and a flag for each line of those.
  std::uint64_t* marks;
  bool* marked_lines;
  Node* lines;   // one for each line of marks
  Node* ranks;   // one for each word of marks
  Node* found;   // one for each column
  double* sums;  // one for each column
};

enum class StepResult { kCount, kColumns, kValues };  // each includes the ones before it

struct SimdKernels {
  // Returns false, having written nothing, if it gave up or was stopped.
  bool (*bit_search)(const Graph&, const BitSearch&);

  // Returns the new number of entries.
  Node (*step_sparse)(const SparseStep&, StepResult wanted);
  // Writes the next step in full, which is cheaper than listing it once it is mostly filled.
  void (*step_to_dense)(const SparseStep&, float* dense);

  // The other walk kernels work on lanes: for each node of the segment, kWalkLanes floats, one a source.
  // One step of every lane, for the nodes from first up to last.
  void (*pull_lanes)(const Edges& in, Node begin, Node first, Node last, const float* from, float* to);
  // Transposes kWalkLanes rows, `stride` apart and padded to whole multiples of kWalkLanes.
  void (*rows_to_lanes)(const float* rows, Index stride, Index columns, float* lanes);
  // out[c * stride + s] = scale * (lane s of column c), for the first `count` lanes.
  void (*store_lanes)(const float* lanes, Index columns, int count, float scale, float* out, Index stride);
};

}  // namespace sizegen::graph
