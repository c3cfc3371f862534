// One call, as sizegen/_attention/call.py specifies it, and the blocks that it is cut into.
// Every instruction set shares these types, so they are plain data with no inline functions.
#pragma once

#include <cstdint>

namespace sizegen::attention {

using Index = std::int64_t;
using Id = std::int32_t;  // of a token, in a list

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

// A rectangle in the last two dimensions of an Array; or, where it has ids, those rows or columns of one.
struct Matrix {
  char* data;
  Dtype dtype;
  int element_bytes;
  Index rows, columns;
  Index row_stride, column_stride;
  const Id *row_ids = nullptr, *column_ids = nullptr;
};

// One tensor of a term, and the buffer for its gradient. Its shape follows from its role, in
// sizegen/_bias/roles.py.
struct Operand {
  const char* name;
  Array values, gradient;
  bool per_head;
};

struct Number {
  const char* name;
  double value;
};

struct TermInputs;

// What a term keeps in term.h's SharedTiles, and about how many vector instructions that spares each later
// head.
struct Sharing {
  int tiles, instructions;
};

// What a file in terms/ defines, under the name `<file name>_term`.
struct TermKind {
  void* (*make)(const void* context, const TermInputs&);  // make_term, in term.h
  Sharing (*sharing)(const TermInputs&) = nullptr;
  // A term may report several sums for the gradient of each per-head number, which `total` then combines.
  int sums_per_parameter = 1;
  double (*total)(const double* sums) = nullptr;
};

struct TermInputs {
  const TermKind* kind;
  Operand* operands;
  int operand_count;
  const Number* numbers;
  int number_count;

  // One that the call does not give has null data.
  const Operand& operand(const char* name) const;
  double number(const char* name) const;
};

// A tile of rows and the keys that it visits: one row of the plan in sizegen/_attention/plan.py.
struct PlannedTile {
  Index row, row_stop;
  Index key, key_stop;
  Index origin;  // the key in column 0 of a panel
  Index segment;
  Index first_visit;
};

// `Plan` in the same file. What it does not list has null data.
struct Plan {
  Array tiles, row_order, key_order, visits;
  Index width;
};

struct Problem {
  Array query, key, value;
  TermInputs* terms;
  int term_count;
  float scale;
  bool causal;
  Index first_row;
  Plan plan;
  Array log_mass, row_weight;
  double dropout;
  std::uint64_t seed;

  Array output, statistics;
  Array pooled;  // the forward pass adds into it

  Array upstream;
  bool upstream_is_pooled;
  Array lse_upstream;  // (B, H, L, 1): the gradient of each row's log-sum-exp, if that has one
  Array query_gradient, key_gradient, value_gradient;
};

// Some rows of one head against some of the keys that they see. It never crosses a segment.
struct Block {
  Index batch, head, key_head;
  Index group;  // the first index of the pooled output: the segment, or else the batch
  Index row, rows;
  Index key, keys;
  // Tokens that are not consecutive are listed here, and `row` or `key` is then 0.
  const Id *row_ids, *key_ids;
  const PlannedTile* tiles;  // of its rows
  Index place;               // of the first key, among those that the plan's tiles count
  Index column;              // of the first key, in a panel
  bool opens, closes;        // whether these are the first and the last keys of these rows
  int turn, turns;           // this head's, among those that take the same rows and keys one after another
};

}  // namespace sizegen::attention
