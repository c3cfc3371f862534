// A thread takes a band of 64 rows through the steps together, and a counting sort by tile of columns gives
// its lists. A bias is linear in its entries, so the terms of the last and longest step are not even summed,
// unless many of them may fall on one cell. Nor are they stored: they are made once to be counted, and once more to
// be written, since a band's terms would not fit the L2 cache beside its lists.
#include "cpu/graph/tiled_walks.h"

#include <cmath>

#include "cpu/graph/terms.h"

namespace sizegen::graph {
namespace {

constexpr int kSide = 64;
// Attention adds a cell's entries to a float32 logit one by one, and each rounds it.
constexpr Index kMostRepeats = 64;
// A row with more than one term for this many columns may fit the result only once they are summed.
constexpr Index kSparseFill = 8;

Index tiles_of(Index columns) { return (columns + kSide - 1) / kSide; }

// One row of P^k, in no order.
class Walk {
 public:
  Walk(Memory& memory, Index widest)
      : columns_(memory, widest + 1), found_(memory, widest + 1), values_(memory, widest), sums_(memory, widest) {
    std::fill_n(sums_.get(), widest, kNoSum);
  }

  void start_at(Node column) {
    size_ = 1;
    columns_[0] = column;
    values_[0] = 1;
  }

  Entries entries() const { return {columns_.get(), values_.get(), size_}; }

  // The edges that the next step will follow.
  Index work(const SegmentEdges& segment) const {
    return edges_of(segment.out.starts + segment.begin, columns_.get(), size_);
  }

  // Sums are in double: a hub may add up 10^5 terms.
  void step(const SegmentEdges& segment) {
    Index count = 0;
    double* const sums = sums_.get();
    Node* const found = found_.get();
    for_each_batch<true, float>(segment, entries(), [&](const Node* columns, const float* values, Index size) {
      bool fresh[kMostBatched];
      for (Index i = 0; i < size; ++i) {
        fresh[i] = std::signbit(sums[columns[i]]);
        sums[columns[i]] += std::abs(values[i]);  // a weight may be -0
      }
      for (Index i = 0; i < size; ++i) {
        found[count] = columns[i];
        count += fresh[i];
      }
    });
    std::swap(columns_, found_);
    size_ = count;
    for (Index i = 0; i < count; ++i) values_[i] = static_cast<float>(std::exchange(sums[columns_[i]], kNoSum));
  }

 private:
  static constexpr double kNoSum = -0.0;  // any term clears its sign, even one of zero

  Scratch<Node> columns_, found_;
  Scratch<float> values_;
  Scratch<double> sums_;
  Index size_ = 0;
};

// What a row puts in a band's lists: its own entries, or the terms of its next step.
enum class Listed { kEntries, kTerms };

// One power's rows in a band.
class BandRows {
 public:
  void reset(const SegmentEdges& segment) {
    segment_ = segment;
    cursors_.assign(tiles_of(segment.width), 0);
    columns_.clear();
    values_.clear();
    rows_ = size_ = 0;
  }

  // Of the lists.
  Index size() const { return size_; }

  void add_row(const Entries row, Listed listed) {
    columns_.insert(columns_.end(), row.columns, row.columns + row.size);
    values_.insert(values_.end(), row.values, row.values + row.size);
    row_sizes_[rows_] = row.size;
    listed_[rows_++] = listed;
    size_ += list<false>(row, listed, [counts = cursors_.data()](const Node* columns, const float*, Index size) {
#pragma GCC unroll 4
      for (Index i = 0; i < size; ++i) ++counts[std::uint32_t(columns[i]) / kSide];
    });
  }

  // Writes the lists from out[first] on, and where each tile starts and the last one ends.
  void sort(float scale, std::uint64_t* out, Index first, Index* starts) {
    starts[0] = first;
    for (std::size_t tile = 0; tile < cursors_.size(); ++tile)
      starts[tile + 1] = starts[tile] + std::exchange(cursors_[tile], starts[tile]);
    Entries row{columns_.data(), values_.data(), 0};
    for (std::uint32_t lane = 0; lane < rows_; ++lane) {
      row = {row.columns + row.size, row.values + row.size, row_sizes_[lane]};
      list<true>(row, listed_[lane],
                 [=, cursors = cursors_.data()](const Node* columns, const float* values, Index size) {
                   scatter(columns, values, size, scale, lane, cursors, out);
                 });
    }
  }

 private:
  // As for_each_batch.
  template <bool kWithValues, class Consume>
  Index list(const Entries row, Listed listed, Consume consume) const {
    if (listed == Listed::kTerms) return for_each_batch<kWithValues, float>(segment_, row, consume);
    for (Index i = 0; i < row.size; i += kMostBatched)
      consume(row.columns + i, row.values + i, std::min(kMostBatched, row.size - i));
    return row.size;
  }

  // Stores complete in order, so each would wait for its cache line, were the lines not asked for first.
  static void scatter(const Node* columns, const float* values, Index size, float scale, std::uint32_t lane,
                      Index* cursors, std::uint64_t* out) {
    constexpr Index kLineEntries = 8;
    std::uint64_t entries[kMostBatched];
    Index places[kMostBatched];
    for (Index i = 0; i < size; ++i) {
      const float value = values[i] * scale;
      std::uint32_t bits;
      std::memcpy(&bits, &value, sizeof bits);
      entries[i] = std::uint64_t{bits} << 32 | (std::uint32_t(columns[i]) % kSide * kSide + lane);
    }
#pragma GCC unroll 4
    for (Index i = 0; i < size; ++i) {
      places[i] = cursors[std::uint32_t(columns[i]) / kSide]++;
      __builtin_prefetch(out + places[i], 1);
      __builtin_prefetch(out + places[i] + kLineEntries, 0, kIntoL2);
    }
#pragma GCC unroll 4
    for (Index i = 0; i < size; ++i) out[places[i]] = entries[i];
  }

  SegmentEdges segment_{};
  std::vector<Node> columns_;  // of the rows, one after another
  std::vector<float> values_;
  std::vector<Index> cursors_;  // each tile's count, and during the sort its next place
  Index row_sizes_[kSide], rows_ = 0, size_ = 0;
  Listed listed_[kSide];
};

// What the threads of one call share.
struct Tiling {
  const Job& job;
  const Powers& powers;
  const TiledWalks& result;
  const Group* bands;
  Index largest_in_degree;
  std::atomic<Index> allowance;  // entries left; negative once the call is abandoned
  std::atomic<Index> written{0};
};

class BandWorker {
 public:
  BandWorker(Tiling& tiling, Index widest)
      : tiling_(tiling),
        powers_(tiling.powers),
        widest_(widest),
        walk_(tiling.job.memory, widest),
        slots_(powers_.steps.size()) {}

  void run(const Group& band, Interrupt& interrupt) {
    for (BandRows& slot : slots_) slot.reset(segment_of(tiling_.job.graph, band));
    for (int row = 0; row < band.count; ++row)
      if (!add_row(band, row, interrupt)) return;
    write(band);
  }

 private:
  bool add_row(const Group& band, int row, Interrupt& interrupt) {
    const SegmentEdges segment = segment_of(tiling_.job.graph, band);
    const Index last = powers_.last();
    const auto emit = [&](Index step, Index count, Listed listed) {
      powers_.for_each_slot(step, [&](Index slot) {
        if ((tiling_.allowance -= count) >= 0) slots_[slot].add_row(walk_.entries(), listed);
      });
      return tiling_.allowance >= 0;
    };
    walk_.start_at(band.sources[row] - band.begin);
    for (Index step = 0, terms = 1; !interrupt.stopped(); ++step) {
      const Index size = walk_.entries().size;
      if (!emit(step, size, Listed::kEntries)) break;
      if (step == last) return true;
      // Where terms have met before, as on a mesh, more will, and summing them is faster than sorting them.
      const bool met = 4 * size < 3 * terms;
      terms = walk_.work(segment);
      // A small segment that has filled in costs too little to decide for a large one.
      if (terms > std::max(most_sparse_work(tiling_.job.graph, band), widest_ / kSparseFill)) {
        tiling_.allowance = -1;
        break;
      }
      const Index repeats = std::min(size, tiling_.largest_in_degree);
      if (step + 1 == last && !met && repeats <= kMostRepeats && terms <= (band.end - band.begin) / kSparseFill)
        return emit(last, terms, Listed::kTerms);
      walk_.step(segment);
    }
    return false;
  }

  void write(const Group& band) {
    const TiledWalks& result = tiling_.result;
    const Index number = &band - tiling_.bands;
    for (int row = 0; row < band.count; ++row) result.places[band.first_row + row] = number * kSide + row;
    Index* starts = result.starts + number * result.band_stride;
    for (BandRows& slot : slots_) {
      slot.sort(powers_.scale(band), result.entries, tiling_.written.fetch_add(slot.size()), starts);
      starts += result.bands * result.band_stride;
    }
  }

  Tiling& tiling_;
  const Powers& powers_;
  const Index widest_;
  Walk walk_;
  std::vector<BandRows> slots_;
};

Index largest_degree(const Edges& edges, Node nodes) {
  Index largest = 0;
  for (Node node = 0; node < nodes; ++node) largest = std::max(largest, edges.starts[node + 1] - edges.starts[node]);
  return largest;
}

}  // namespace

Index tiled_walks(const Job& job, const Powers& powers, const TiledWalks& result) {
  // Like attention's tiles, bands start afresh in each segment.
  const std::vector<Group> bands = job.groups([](Index, const Group& band) { return band.count == kSide; });
  require(Index(bands.size()) <= result.bands && tiles_of(job.width()) < result.band_stride, "starts is too small");
  Tiling tiling{job, powers, result, bands.data(), largest_degree(job.graph.in, job.graph.size), result.capacity};
  job.for_each_group(bands, [&](Node widest) { return BandWorker(tiling, widest); });
  return tiling.allowance < 0 ? -1 : tiling.written.load();
}

}  // namespace sizegen::graph
