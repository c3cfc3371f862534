// Views of the caller's tensors, and copies between them and the kernels' float32 buffers.
#pragma once

#include "problem.h"
#include "simd.h"
#include "workspace.h"

namespace sizegen::attention::SIZEGEN_ISA {

constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index clamp(Index x, Index low, Index high) { return x < low ? low : smaller(x, high); }
constexpr Index round_up(Index x, Index multiple) { return (x + multiple - 1) / multiple * multiple; }

// array[first, second]. An array of three dimensions has no first index, and one of two has neither.
inline Matrix matrix_of(const Array& array, Index first, Index second) {
  char* data = array.data + (first * array.stride[0] + second * array.stride[1]) * array.element_bytes;
  return {data,          array.dtype,     array.element_bytes, array.size[2],
          array.size[3], array.stride[2], array.stride[3]};
}
inline Matrix matrix_of(const Array& array, Index second = 0) { return matrix_of(array, 0, second); }

inline Matrix matrix_of(const float* data, Index rows, Index columns, Index row_stride) {
  char* bytes = reinterpret_cast<char*>(const_cast<float*>(data));
  return {bytes, Dtype::kFloat32, sizeof(float), rows, columns, row_stride, 1};
}

inline Matrix take_rows(Matrix matrix, Index first, Index count = 1) {
  if (matrix.row_ids) {
    matrix.row_ids += first;
  } else {
    matrix.data += first * matrix.row_stride * matrix.element_bytes;
  }
  matrix.rows = count;
  return matrix;
}

// The rows first + ids[0], first + ids[1], ...; or, without ids, those from `first` on.
inline Matrix pick_rows(Matrix matrix, Index first, Index count, const Id* ids) {
  matrix = take_rows(matrix, first, count);
  if (matrix.row_stride != 0) matrix.row_ids = ids;
  return matrix;
}

inline Matrix transposed(const Matrix& m) {
  return {m.data,          m.dtype,      m.element_bytes, m.columns, m.rows,
          m.column_stride, m.row_stride, m.column_ids,    m.row_ids};
}

inline Matrix take_columns(const Matrix& matrix, Index first, Index count) {
  return transposed(take_rows(transposed(matrix), first, count));
}

inline Matrix pick_columns(const Matrix& matrix, Index first, Index count, const Id* ids) {
  return transposed(pick_rows(transposed(matrix), first, count, ids));
}

inline bool is_listed(const Matrix& matrix) { return matrix.row_ids || matrix.column_ids; }

// In elements, from `data`.
inline Index row_offset(const Matrix& m, Index row) {
  return (m.row_ids ? m.row_ids[row] : row) * m.row_stride;
}
inline Index column_offset(const Matrix& m, Index column) {
  return (m.column_ids ? m.column_ids[column] : column) * m.column_stride;
}

// Copies `source` into rows that are `stride` apart. Floating-point elements become float32; integers
// and bools become the bits of an int32.
void read(const Matrix& source, float* destination, Index stride);
// The same, then zeros to the end of each row's last vector.
void read_padded(const Matrix& source, float* destination, Index stride);
// Rounds rows that are `stride` apart to the floating-point dtype of `destination`.
void write(const float* source, Index stride, const Matrix& destination);
// Adds them to a float32 `destination`.
void add_into(const float* source, Index stride, const Matrix& destination);

constexpr int kLineFloats = kCacheLine / sizeof(float);

// Into the L2 cache, which leaves the L1 cache to the current tile.
inline void prefetch_line(const void* address) {
  __builtin_prefetch(address, 0, 2);
  asm volatile("");  // GCC drops calls to a function whose only effect is a prefetch
}

// Asks for the cache lines of a matrix that is contiguous along either axis.
void prefetch(const Matrix& matrix);

struct FloatRows {
  const float* data;
  Index stride;

  const float* operator[](Index row) const { return data + row * stride; }
};

// The rows of `source` in float32: in place if possible, or else a copy. Rows that lie far apart evict
// each other from the cache, so they are copied too if they will be `reused`.
FloatRows float_rows(const Matrix& source, Arena& arena, bool reused = true);

}  // namespace sizegen::attention::SIZEGEN_ISA
