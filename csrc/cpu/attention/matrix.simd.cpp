#include "matrix.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

// How to widen one vector of elements, and one element, to four bytes each.
struct FourBytes {
  using Element = std::uint32_t;
  static Floats vector(const Element* source) { return load_as<Floats>(source); }
  static std::uint32_t scalar(const Element* source) { return load_as<Element>(source); }
};

struct OneByte {
  using Element = std::uint8_t;
  static Floats vector(const Element* source) { return Floats(load_uint8(source)); }
  static std::uint32_t scalar(const Element* source) { return *source; }
};

struct Bfloat16 {
  using Element = std::uint16_t;
  static Floats vector(const Element* source) { return Floats(load_uint16(source) << 16); }
  static std::uint32_t scalar(const Element* source) { return std::uint32_t{*source} << 16; }
};

struct Float16 {
  using Element = std::uint16_t;
  static Floats vector(const Element* source) { return load_float16(source); }
  static std::uint32_t scalar(const Element* source) {
    const Halves padded = {*source};
    return Words(load_float16(&padded))[0];
  }
};

// Listed rows may lie anywhere in memory, where the processor cannot foresee them.
constexpr Index kRowsAhead = 24;

SIZEGEN_INLINE void prefetch_row(const Matrix& matrix, Index row) {
  if (row < matrix.rows)
    prefetch_line(matrix.data + matrix.row_ids[row] * matrix.row_stride * matrix.element_bytes);
}

SIZEGEN_INLINE void prefetch_later_rows(const Matrix& matrix, Index row) {
  if (!matrix.row_ids) return;
  for (Index early = 0; row == 0 && early < kRowsAhead; ++early) prefetch_row(matrix, early);
  prefetch_row(matrix, row + kRowsAhead);
}

// The common widths of points and features, whose loop is short enough to keep many rows in flight.
template <int kColumns, int... kOthers>
bool copy_listed_floats(const Matrix source, float* destination, Index stride) {
  if (source.columns != kColumns) {
    if constexpr (sizeof...(kOthers) > 0) return copy_listed_floats<kOthers...>(source, destination, stride);
    return false;
  }
  const auto* from = reinterpret_cast<const float*>(source.data);
  for (Index row = 0; row < kRowsAhead; ++row) prefetch_row(source, row);
  for (Index row = 0; row < source.rows; ++row) {
    prefetch_row(source, row + kRowsAhead);
    __builtin_memcpy(destination + row * stride, from + source.row_ids[row] * source.row_stride,
                     kColumns * sizeof(float));
  }
  return true;
}

template <class Format>
void widen(const Matrix source, float* destination, Index stride) {
  const auto* from = reinterpret_cast<const typename Format::Element*>(source.data);
  const Index whole = source.column_stride <= 1 && !source.column_ids ? source.columns / kLanes * kLanes : 0;
  for (Index row = 0; row < source.rows; ++row) {
    prefetch_later_rows(source, row);
    const auto* elements = from + row_offset(source, row);
    float* to = destination + row * stride;
    if (source.column_stride == 1) {
      for (Index column = 0; column < whole; column += kLanes)
        store(to + column, Format::vector(elements + column));
    } else {
      const Floats repeated = Floats(Words{} + Format::scalar(elements));
      for (Index column = 0; column < whole; column += kLanes) store(to + column, repeated);
    }
    for (Index column = whole; column < source.columns; ++column) {
      const std::uint32_t bits = Format::scalar(elements + column_offset(source, column));
      __builtin_memcpy(to + column, &bits, sizeof bits);
    }
  }
}

void read_by_rows(const Matrix& source, float* destination, Index stride) {
  const bool listed_floats = source.row_ids && !source.column_ids && source.element_bytes == sizeof(float) &&
                             (source.column_stride == 1 || source.columns == 1);
  if (listed_floats && copy_listed_floats<1, 2, 3, 8, 16, 32>(source, destination, stride)) return;
  if (source.dtype == Dtype::kFloat16) return widen<Float16>(source, destination, stride);
  if (source.dtype == Dtype::kBfloat16) return widen<Bfloat16>(source, destination, stride);
  if (source.element_bytes == 1) return widen<OneByte>(source, destination, stride);
  widen<FourBytes>(source, destination, stride);
}

// Takes kLanes rows by four columns at a time, so that no shuffle crosses a group of four lanes.
void transpose(const float* source, Index source_stride, Index rows, Index columns, float* destination,
               Index stride) {
  const Index whole_rows = rows / kLanes * kLanes, whole_columns = columns / 4 * 4;
  for (Index row = 0; row < whole_rows; row += kLanes) {
    for (Index column = 0; column < whole_columns; column += 4) {
      Floats in[4];
      SIZEGEN_UNROLL
      for (int i = 0; i < 4; ++i)
        in[i] = load_fours(source + (row + i) * source_stride + column, 4 * source_stride);
      const Floats even_low = zip_low(in[0], in[2]), even_high = zip_high(in[0], in[2]);
      const Floats odd_low = zip_low(in[1], in[3]), odd_high = zip_high(in[1], in[3]);
      float* to = destination + column * stride + row;
      store(to, zip_low(even_low, odd_low));
      store(to + stride, zip_high(even_low, odd_low));
      store(to + 2 * stride, zip_low(even_high, odd_high));
      store(to + 3 * stride, zip_high(even_high, odd_high));
    }
  }
  for (Index row = whole_columns == columns ? whole_rows : 0; row < rows; ++row)
    for (Index column = row < whole_rows ? whole_columns : 0; column < columns; ++column)
      __builtin_memcpy(destination + column * stride + row, source + row * source_stride + column,
                       sizeof(float));
}

// `source` has contiguous rows.
void read_transposed(const Matrix& source, float* destination, Index stride) {
  if (source.element_bytes == sizeof(float) && !source.row_ids) {
    const auto* from = reinterpret_cast<const float*>(source.data);
    return transpose(from, source.row_stride, source.rows, source.columns, destination, stride);
  }
  constexpr Index kStaged = 1024;
  const Index width = source.columns <= 16 ? 16 : 64, height = kStaged / width;
  alignas(64) float staged[kStaged];
  for (Index row = 0; row < source.rows; row += height) {
    for (Index column = 0; column < source.columns; column += width) {
      const Index rows = smaller(height, source.rows - row),
                  columns = smaller(width, source.columns - column);
      read_by_rows(take_columns(take_rows(source, row, rows), column, columns), staged, width);
      transpose(staged, width, rows, columns, destination + column * stride + row, stride);
    }
  }
}

// Both round to nearest, ties to even.
Words to_bfloat16(Floats x) {
  const Words bits = Words(x);
  return x == x ? (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16 : Words{} + 0x7fc0u;
}

Words to_float16(Floats x) {
  const Floats magnitude = abs(x);
  const Words bits = Words(magnitude);
  // In [1/2, 1) a float32 has the spacing of the subnormal float16s.
  const Words subnormal = Words(magnitude + 0.5f) - Words(splat(0.5f));
  const Words normal = (bits - ((127u - 15u) << 23) + 0xfffu + (bits >> 13 & 1u)) >> 13;
  const Words finite = magnitude < 0x1p-14f ? subnormal : normal;
  const Words other = x == x ? Words{} + 0x7c00u : Words{} + 0x7e00u;
  return (magnitude < 0x1p16f ? finite : other) | (Words(x) >> 16 & 0x8000u);
}

template <class Element, class Narrow>
void write_as(const float* source, Index stride, const Matrix destination, Narrow narrow) {
  for (Index row = 0; row < destination.rows; ++row) {
    prefetch_later_rows(destination, row);
    Element* to = reinterpret_cast<Element*>(destination.data) + row_offset(destination, row);
    for (Index column = 0; column < destination.columns; column += kLanes) {
      const float* from = source + row * stride + column;
      const Index count = smaller(kLanes, destination.columns - column);
      if (count == kLanes && destination.column_stride == 1 && !destination.column_ids) {
        const auto narrowed = narrow(load(from));
        __builtin_memcpy(to + column, &narrowed, sizeof narrowed);
        continue;
      }
      Floats values = {};
      for (Index lane = 0; lane < count; ++lane) values[lane] = from[lane];
      const auto narrowed = narrow(values);
      for (Index lane = 0; lane < count; ++lane)
        to[column_offset(destination, column + lane)] = narrowed[lane];
    }
  }
}

}  // namespace

void read(const Matrix& source, float* destination, Index stride) {
  if (source.row_stride == 1 && !source.row_ids && source.column_stride > 1) {
    read_transposed(transposed(source), destination, stride);
  } else {
    read_by_rows(source, destination, stride);
  }
}

void read_padded(const Matrix& source, float* destination, Index stride) {
  if (source.columns % kLanes != 0) {
    float* last_vector = destination + source.columns / kLanes * kLanes;
    for (Index row = 0; row < source.rows; ++row) store(last_vector + row * stride, Floats{});
  }
  read(source, destination, stride);
}

void write(const float* source, Index stride, const Matrix& destination) {
  if (destination.dtype == Dtype::kFloat16) {
    write_as<std::uint16_t>(source, stride, destination,
                            [](Floats x) { return convert<Halves>(to_float16(x)); });
  } else if (destination.dtype == Dtype::kBfloat16) {
    write_as<std::uint16_t>(source, stride, destination,
                            [](Floats x) { return convert<Halves>(to_bfloat16(x)); });
  } else {
    write_as<float>(source, stride, destination, [](Floats x) { return x; });
  }
}

void add_into(const float* source, Index stride, const Matrix& destination) {
  const Index columns = destination.columns;
  const Index whole =
      destination.column_stride == 1 && !destination.column_ids ? columns / kLanes * kLanes : 0;
  for (Index row = 0; row < destination.rows; ++row) {
    const float* from = source + row * stride;
    float* to = reinterpret_cast<float*>(destination.data) + row_offset(destination, row);
    for (Index column = 0; column < whole; column += kLanes) accumulate(to + column, load(from + column));
    for (Index column = whole; column < columns; ++column)
      to[column_offset(destination, column)] += from[column];
  }
}

void prefetch(const Matrix& matrix) {
  const Matrix lines = matrix.column_stride == 1 ? matrix : transposed(matrix);
  if (lines.column_stride != 1 || lines.row_stride == 0 || is_listed(lines)) return;
  const Index bytes = lines.columns * lines.element_bytes;
  for (Index row = 0; row < lines.rows; ++row) {
    const char* start = lines.data + row * lines.row_stride * lines.element_bytes;
    for (Index byte = 0; byte < bytes; byte += kCacheLine) prefetch_line(start + byte);
  }
}

FloatRows float_rows(const Matrix& source, Arena& arena, bool reused) {
  const bool contiguous = (source.column_stride == 1 || source.columns == 1) && !is_listed(source);
  if (source.dtype == Dtype::kFloat32 && contiguous && (source.row_stride <= source.columns || !reused))
    return {reinterpret_cast<const float*>(source.data), source.row_stride};
  float* copy = arena.floats(source.rows * source.columns);
  read(source, copy, source.columns);
  return {copy, source.columns};
}

}  // namespace sizegen::attention::SIZEGEN_ISA
