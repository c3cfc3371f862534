// table[panel[i, j]]. A tile seldom spans many distances, so each pass first finds their
// range, and the part of the table that it needs then usually fits one vector.

#include "cpu/attention/table.h"
#include "cpu/attention/term.h"

namespace sizegen::attention::SIZEGEN_ISA {
namespace {

struct Range {
  int lowest, highest;

  int size() const { return highest - lowest + 1; }
};

// A full tile of rows in a panel of bytes, where each key has one cache line. It is read in place.
struct ByteIndices {
  const char *data, *next_tile;
  Index stride;

  // One key at a time: a burst would stall.
  SIZEGEN_INLINE void prefetch_next(int key) const { prefetch_line(next_tile + key * stride); }
  Ints operator()(int key, int lane) const { return Ints(load_uint8(data + key * stride + lane)); }

  Range range(const Tile& tile) const {
    using Line = std::uint8_t __attribute__((vector_size(sizeof(Floats))));
    using Longs = std::uint64_t __attribute__((vector_size(sizeof(Floats))));
    const auto larger = [](Line a, Line b) { return a > b ? a : b; };
    const auto largest = [&](Line line) {
      SIZEGEN_UNROLL
      for (int shift = 32; shift >= 8; shift /= 2) line = larger(line, Line(Longs(line) >> shift));
      std::uint8_t result = 0;
      SIZEGEN_UNROLL
      for (unsigned byte = 0; byte < sizeof(Line); byte += 8)
        result = line[byte] > result ? line[byte] : result;
      return result;
    };
    Line lowest = ~Line{}, highest = {};
    for (int key = 0, keys = tile.keys; key < keys; ++key) {
      SIZEGEN_UNROLL
      for (int row = 0; row < kTileRows; row += sizeof(Line)) {
        const Line line = load_as<Line>(data + key * stride + row);
        lowest = line < lowest ? line : lowest;
        highest = larger(line, highest);
      }
    }
    return {255 - largest(~lowest), largest(highest)};
  }
};

// Any other tile, copied as int32.
struct CopiedIndices {
  const float* cells;

  void prefetch_next(int) const {}
  Ints operator()(int key, int lane) const { return Ints(load(cells + key * kTileRows + lane)); }

  Range range(const Tile& tile) const {
    Ints lowest = (*this)(0, 0), highest = lowest;
    for_each_vector(tile, [&](int key, int lane, int) {
      const Ints index = (*this)(key, lane);
      lowest = index < lowest ? index : lowest;
      highest = index > highest ? index : highest;
    });
    Range range{lowest[0], highest[0]};
    for (int lane = 1; lane < kLanes; ++lane) {
      if (lowest[lane] < range.lowest) range.lowest = lowest[lane];
      if (highest[lane] > range.highest) range.highest = highest[lane];
    }
    return range;
  }
};

// A `listed` panel has a row for each key that the plan lists, and a column for each row of that key's tile.
Matrix panel_of(const TermContext& context, const TermInputs& inputs) {
  const Matrix panel = matrix_of(inputs.operand("hops").values);
  if (!inputs.number("listed")) return context.pairs(panel);
  return take_rows(transposed(take_rows(panel, context.block.place, context.block.keys)), 0,
                   context.block.rows);
}

class HopsTerm final : public Term {
 public:
  HopsTerm(const TermContext& context, const TermInputs& inputs)
      : size_(static_cast<int>(inputs.operand("table").values.size[3])),
        table_(allocate_table(context.scratch, size_)),
        panel_(panel_of(context, inputs)),
        table_sums_(context.parameter_sums(inputs.operand("table").gradient)),
        indices_(table_sums_ ? context.scratch.floats(kTileCells) : context.spare) {
    read(context.parameters(inputs.operand("table").values), table_, 0);
    if (table_sums_) histogram_ = Histogram<double>(context.scratch, size_);
  }

  void add(const Tile& tile, float* logits) override {
    if (in_place(tile)) {
      add_entries(tile, logits, bytes_of(tile));
    } else {
      read_tile(panel_, tile, indices_);
      add_entries(tile, logits, CopiedIndices{indices_});
      prefetch_next_tile(panel_, tile);
    }
  }

  void differentiate(const Tile& tile, const float* logit_gradients) override {
    if (!table_sums_) return;
    in_place(tile) ? sum_entries(tile, logit_gradients, bytes_of(tile))
                   : sum_entries(tile, logit_gradients, CopiedIndices{indices_});
  }

  void end_block() override {
    if (!table_sums_) return;
    for (Index entry = 0; entry < size_; ++entry) table_sums_[entry] += histogram_.total(entry);
  }

 private:
  static constexpr int kEntriesAtOnce = 6;  // each takes two registers

  bool in_place(const Tile& tile) const {
    return panel_.dtype == Dtype::kUint8 && panel_.row_stride == 1 && !is_listed(panel_) &&
           tile.rows == kTileRows;
  }

  ByteIndices bytes_of(const Tile& tile) const {
    const char* const data = tile_of(panel_, tile).data;
    const Index stride = panel_.column_stride;
    const bool last = tile.key + kTileKeys >= panel_.columns;
    return {data, last ? panel_.data + tile.row + kTileRows : data + kTileKeys * stride, stride};
  }

  template <class Indices>
  void add_entries(const Tile tile, float* logits, Indices indices) {
    const Range found = indices.range(tile);
    range_ = {static_cast<int>(clamp(found.lowest, 0, size_ - 1)),
              static_cast<int>(clamp(found.highest, 0, size_ - 1))};
    const auto add_each = [=](auto entry) {
      with_width(tile, [&](int width) __attribute__((always_inline)) {
        for (int key = 0; key < tile.keys; ++key) {
          indices.prefetch_next(key);
          SIZEGEN_UNROLL
          for (int lane = 0; lane < width; lane += kLanes)
            accumulate(logits + key * kTileRows + lane, entry(key, lane));
        }
      });
    };
    if (range_.size() == 1)
      return add_each([entry = splat(table_[range_.lowest])](int, int) { return entry; });
    with_table_vectors<kMostPermutedVectors>(range_.size(), [&](auto vectors) {
      constexpr int kVectors = decltype(vectors)::value;
      if constexpr (kVectors == 0) {
        add_each([=, table = table_, last = size_ - 1](int key, int lane) {
          return gather(table, limit(indices(key, lane), last));
        });
      } else {
        // A permutation reads only the low bits of an index, so the window wraps around.
        constexpr int kSize = kVectors * kLanes;
        alignas(64) float window[kSize] = {};
        for (int entry = range_.lowest; entry <= range_.highest; ++entry)
          window[entry & (kSize - 1)] = table_[entry];
        add_each([&](int key, int lane) { return look_up<kVectors>(window, indices(key, lane)); });
      }
    });
  }

  // For a few distances, a masked sum of each beats adding pair by pair.
  template <class Indices>
  void sum_entries(const Tile tile, const float* gradients, Indices indices) {
    if (range_.size() == 1) {
      table_sums_[range_.lowest] += sum_tile(tile, [=](int cell) { return load(gradients + cell); });
    } else if (range_.size() <= 2 * kLanes) {
      for (int first = range_.lowest; first <= range_.highest; first += kEntriesAtOnce)
        sum_masked<kEntriesAtOnce>(tile, gradients, indices, first);
    } else {
      for_each_vector(tile, [=, cells = indices_, last = size_ - 1](int key, int lane, int cell) {
        store(cells + cell, Floats(limit(indices(key, lane), last)));
      });
      histogram_.add(tile, indices_, [=](int first, int lane) { return gradients[first + lane]; });
    }
  }

  // Up to kCount entries of the range, from `first` on.
  template <int kCount, class Indices>
  void sum_masked(const Tile tile, const float* gradients, Indices indices, int first) {
    if constexpr (kCount > 1) {
      if (first + kCount - 1 > range_.highest) return sum_masked<kCount - 1>(tile, gradients, indices, first);
    }
    Floats totals[kCount] = {};
    for (int lane = 0; lane < tile.width; lane += kLanes) {
      Floats sums[kCount] = {};
      for (int key = 0; key < tile.keys; ++key) {
        const Ints index = indices(key, lane), gradient = Ints(load(gradients + key * kTileRows + lane));
        SIZEGEN_UNROLL
        for (int i = 0; i < kCount; ++i) sums[i] += Floats((index == first + i) & gradient);
      }
      SIZEGEN_UNROLL
      for (int i = 0; i < kCount; ++i) totals[i] += sums[i];
    }
    for (int i = 0; i < kCount; ++i) {
      double total = 0;
      for (int lane = 0; lane < kLanes; ++lane) total += totals[i][lane];
      table_sums_[first + i] += total;
    }
  }

  const int size_;
  float* const table_;
  const Matrix panel_;
  double* const table_sums_;
  float* const indices_;
  Range range_{};  // of the current tile
  Histogram<double> histogram_;
};

}  // namespace

extern const TermKind hops_term{make_term<HopsTerm>};

}  // namespace sizegen::attention::SIZEGEN_ISA
