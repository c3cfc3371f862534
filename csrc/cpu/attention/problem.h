// One call, as sizegen/_ops/call.py specifies it, and the blocks that it is cut into.
// Every instruction set shares these types, so they are plain data with no inline functions.
#pragma once

#include <cstdint>

namespace sizegen::attention {

using Index = std::int64_t;

// A block is worked through in tiles of this many rows and keys. A tile of floats fills half of a 32 KB
// L1 cache, and one key's rows in a byte panel fill one cache line.
constexpr int kTileRows = 64;
constexpr int kTileKeys = 64;
constexpr int kTileCells = kTileRows * kTileKeys;

enum class Dtype { kFloat32, kFloat16, kBfloat16, kFloat64, kBool, kUint8, kInt32, kInt64 };

// A tensor, with leading dimensions added to make four. Strides count elements, and are 0 where the
// size is 1, so indexing broadcasts. `data` is null for a tensor that is absent.
struct Array {
  char* data;
  Dtype dtype;
  int element_bytes;
  Index size[4];
  Index stride[4];
};

// A rectangle in the last two dimensions of an Array.
struct Matrix {
  char* data;
  Dtype dtype;
  int element_bytes;
  Index rows, columns;
  Index row_stride, column_stride;
};

enum class Kind { kDense, kDistance, kRadial, kOffset, kLowRank, kHops, kWalks, kTiledWalks };

constexpr int kMaxTermTensors = 4;

// The gradient of a DISTANCE weight is the sum of dS * distance. In exact arithmetic each row's dS sums to
// zero; what rounding leaves of that sum, times a typical distance, would be most of the error. So the
// kernels report these four sums in place of each weight's gradient, and the distances are centred at the
// end.
enum DistanceSum { kGradientTimesDistance, kGradient, kMagnitudeTimesDistance, kMagnitude, kDistanceSums };

struct TermInputs {
  Kind kind;
  double number;
  Array tensors[kMaxTermTensors];
  Array gradients[kMaxTermTensors];
};

struct Problem {
  Array query, key, value;
  TermInputs* terms;
  int term_count;
  float scale;
  bool causal;
  Index first_row;
  Array log_mass, row_weight, segments;
  double dropout;
  std::uint64_t seed;

  Array output, statistics;
  Array pooled;  // the forward pass adds into it

  Array upstream;
  bool upstream_is_pooled;
  Array query_gradient, key_gradient, value_gradient;
};

// Some rows of one head against some of the keys that they see. It never crosses a segment.
struct Block {
  Index batch, head, key_head;
  Index group;  // the first index of the pooled output: the segment, or else the batch
  Index row, rows;
  Index key, keys;
  Index column;        // of the first key, in a panel
  bool opens, closes;  // whether these are the first and the last keys of these rows
};

}  // namespace sizegen::attention
