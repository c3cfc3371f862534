// The memory that a kernel works in. Nothing here is inline, so every instruction set may call it.
#pragma once

#include "problem.h"

namespace sizegen::attention {

constexpr Index kCacheLine = 64;

// Hands out uninitialised memory aligned to cache lines, and takes all of it back at once.
class Arena {
 public:
  Arena();
  Arena(const Arena&) = delete;
  ~Arena();

  void* bytes(Index count);
  float* floats(Index count);
  float* zeros(Index count);
  void reset();

 private:
  struct State;
  State* state_;
};

// Sums bound for memory that other blocks add into as well. A kernel accumulates them in private, zeroed
// buffers; commit() then adds them, one block after another, so the order of additions is always the same.
class Deferred {
 public:
  Deferred();
  Deferred(const Deferred&) = delete;
  ~Deferred();

  // A buffer with the rows of the float32 `destination`, `row_stride` apart.
  float* floats(const Matrix& destination, Index row_stride);
  // A buffer for the one contiguous row of the float64 `destination`.
  double* doubles(const Matrix& destination);
  // Room for a list that a destination refers to.
  Id* ids(Index count);
  void commit();

 private:
  struct State;
  State* state_;
};

// Memory that outlasts a block. After `rewind`, the same requests get the same buffers with their contents.
class Memo {
 public:
  Memo();
  Memo(const Memo&) = delete;
  ~Memo();

  float* floats(Index count);
  void rewind();

 private:
  struct State;
  State* state_;
};

struct Workspace {
  Arena& scratch;  // lasts for one block
  Deferred& deferred;
  Memo& memo;
};

}  // namespace sizegen::attention
