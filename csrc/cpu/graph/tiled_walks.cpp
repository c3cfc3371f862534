// A thread takes a band of 64 rows through the steps together, and a counting sort by tile of columns gives
// its lists. A bias is linear in its entries, so the terms of the last and longest step are not even summed,
// unless many of them may fall on one cell.
#include "cpu/graph/tiled_walks.h"

#include <cmath>

namespace sizegen::graph {
namespace {

constexpr int kSide = 64;
// Attention adds a cell's entries to a float32 logit one by one, and each rounds it.
constexpr Index kMostRepeats = 64;
// A row with more than one term for this many columns may fit the result only once they are summed.
constexpr Index kSparseFill = 8;
// Edges are copied in runs of one length, past the node's last, so that most nodes take no uncertain branch.
constexpr Index kRun = 24;

Index tiles_of(Index columns) { return (columns + kSide - 1) / kSide; }

// Entries in no order. A column may repeat.
struct Entries {
  Entries(Memory& memory, Index capacity) : columns(memory, capacity + kRun), values(memory, capacity + kRun) {}

  Scratch<Node> columns;
  Scratch<float> values;
  Index size = 0;
};

// One row of P^k, in no order.
class Walk {
 public:
  Walk(const Job& job, Index widest)
      : graph_(job.graph),
        row_(job.memory, widest),
        batch_(job.memory, kBatch),
        found_(job.memory, widest + kRun),
        sums_(job.memory, widest) {
    std::fill_n(sums_.get(), widest, kNoSum);
  }

  void start_at(Node source, const Group& group) {
    begin_ = group.begin;
    row_.size = 1;
    row_.columns[0] = source - begin_;
    row_.values[0] = 1;
  }

  Index size() const { return row_.size; }

  // The edges that the next step will follow.
  Index work() const { return edges_of(graph_.out.starts + begin_, row_.columns.get(), row_.size); }

  void append_entries(Entries& out) const {
    std::copy_n(row_.columns.get(), row_.size, &out.columns[out.size]);
    std::copy_n(row_.values.get(), row_.size, &out.values[out.size]);
    out.size += row_.size;
  }

  // Those of the next step.
  void append_terms(Entries& out) const {
    gather(out, [](Index size) { return size; });
  }

  // Sums are in double: a hub may add up 10^5 terms.
  void step() {
    Index count = 0;
    const auto add = [&, sums = sums_.get(), found = found_.get()](Index size) {
      const Node* const columns = batch_.columns.get();
      const float* const values = batch_.values.get();
      bool fresh[kBatch + kRun];
      for (Index i = 0; i < size; ++i) {
        fresh[i] = std::signbit(sums[columns[i]]);
        sums[columns[i]] += std::abs(values[i]);  // a weight may be -0
      }
      Index next = count;
      for (Index i = 0; i < size; ++i) {
        found[next] = columns[i];
        next += fresh[i];
      }
      count = next;
      return 0;
    };
    gather(batch_, [&](Index size) { return size < kBatch ? size : add(size); });
    batch_.size = add(batch_.size);
    std::swap(row_.columns, found_);
    row_.size = count;
    for (Index i = 0; i < count; ++i)
      row_.values[i] = static_cast<float>(std::exchange(sums_[row_.columns[i]], kNoSum));
  }

 private:
  static constexpr Index kBatch = 512;
  static constexpr double kNoSum = -0.0;  // any term clears its sign, even one of zero

  // Appends the next step's terms. After each run, drain(size) may consume them, and returns the new size.
  template <class Drain>
  void gather(Entries& out, Drain drain) const {
    graph_.weighted ? gather<true>(out, drain) : gather<false>(out, drain);
  }

  template <bool kWeighted, class Drain>
  void gather(Entries& out, Drain drain) const {
    constexpr Index kAhead = 8;
    const Node begin = begin_;
    const Index *const starts = graph_.out.starts + begin, edges = graph_.out.starts[graph_.size];
    const Node *const nodes = graph_.out.nodes, *const from = row_.columns.get();
    const float *const probability = graph_.out.probability, *const masses = row_.values.get();
    Node* const columns = out.columns.get();
    float* const values = out.values.get();
    Index size = out.size;
    for (Index count = row_.size, i = -kAhead; i < count; ++i) {
      if (i + kAhead < count) {
        for (Index offset : {Index{0}, kRun / 2, kRun - 1}) {
          __builtin_prefetch(nodes + starts[from[i + kAhead]] + offset);
          if (kWeighted) __builtin_prefetch(probability + starts[from[i + kAhead]] + offset);
        }
      }
      if (i < 0) continue;
      const Index first = starts[from[i]], end = starts[from[i] + 1];
      const float mass = kWeighted || first == end ? masses[i] : masses[i] / (end - first);
      for (Index edge = first; edge < end; edge += kRun) {
        const auto copy = [=](Index length) {
#pragma GCC ivdep
          for (Index j = 0; j < length; ++j) {
            columns[size + j] = nodes[edge + j] - begin;
            values[size + j] = kWeighted ? mass * probability[edge + j] : mass;
          }
        };
        edge + kRun <= edges ? copy(kRun) : copy(std::min(kRun, end - edge));
        size = drain(size + std::min(kRun, end - edge));
      }
    }
    out.size = size;
  }

  const Graph graph_;
  Entries row_, batch_;
  Scratch<Node> found_;
  Scratch<double> sums_;
  Node begin_ = 0;
};

// One power's entries in a band, row after row.
class BandEntries {
 public:
  BandEntries(Memory& memory, Index capacity, Index widest)
      : entries_(memory, capacity), ranks_(memory, capacity), counts_(memory, tiles_of(widest)) {}

  void reset(Index tiles) {
    std::fill_n(counts_.get(), tiles_ = tiles, 0);
    entries_.size = rows_ = 0;
  }

  Index size() const { return entries_.size; }

  // Adds a row: whatever append(entries) appends.
  template <class Append>
  void add_row(Append append) {
    const Index first = entries_.size;
    append(entries_);
    const Node* __restrict const columns = entries_.columns.get();
    std::uint32_t* __restrict const ranks = ranks_.get(), * __restrict const counts = counts_.get();
#pragma GCC unroll 4
    for (Index i = first, end = entries_.size; i < end; ++i) ranks[i] = counts[std::uint32_t(columns[i]) / kSide]++;
    row_ends_[rows_++] = entries_.size;
  }

  // Writes the entries from out[first] on, by tile, and where each tile starts and the last one ends.
  void sort(float scale, std::uint64_t* __restrict out, Index first, Index* __restrict starts) const {
    std::memset(out + first, 0, size() * sizeof *out);  // faster than the scattered writes would fetch the lines
    starts[0] = first;
    for (Index tile = 0; tile < tiles_; ++tile) starts[tile + 1] = starts[tile] + counts_[tile];
    const Node* const columns = entries_.columns.get();
    const float* const values = entries_.values.get();
    const std::uint32_t* const ranks = ranks_.get();
    for (Index row = 0, i = 0; row < rows_; ++row) {
      for (const Index end = row_ends_[row]; i < end; ++i) {
        const std::uint32_t column = columns[i];
        const float value = values[i] * scale;
        std::uint32_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        out[starts[column / kSide] + ranks[i]] = std::uint64_t{bits} << 32 | (column % kSide * kSide + row);
      }
    }
  }

 private:
  Entries entries_;
  Scratch<std::uint32_t> ranks_;   // of each entry, in its tile
  Scratch<std::uint32_t> counts_;  // of each tile
  Index row_ends_[kSide], rows_ = 0, tiles_ = 0;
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
      : tiling_(tiling), powers_(tiling.powers), widest_(widest), walk_(tiling.job, widest) {
    for (std::size_t slot = 0; slot < powers_.steps.size(); ++slot)
      slots_.emplace_back(tiling.job.memory, capacity(), widest);
  }

  void run(const Group& band, Interrupt& interrupt) {
    for (BandEntries& slot : slots_) slot.reset(tiles_of(band.end - band.begin));
    for (int row = 0; row < band.count; ++row)
      if (!add_row(band, row, interrupt)) return;
    write(band);
  }

 private:
  Index capacity() const { return std::min(kSide * widest_, tiling_.result.capacity); }

  bool add_row(const Group& band, int row, Interrupt& interrupt) {
    const Index last = powers_.last();
    const auto emit = [&](Index step, Index count, auto append) {
      powers_.for_each_slot(step, [&](Index slot) {
        if ((tiling_.allowance -= count) >= 0) slots_[slot].add_row(append);
      });
      return tiling_.allowance >= 0;
    };
    walk_.start_at(band.sources[row], band);
    for (Index step = 0, terms = 1; !interrupt.stopped(); ++step) {
      if (!emit(step, walk_.size(), [&](Entries& out) { walk_.append_entries(out); })) break;
      if (step == last) return true;
      // Where terms have met before, as on a mesh, more will, and summing them is faster than sorting them.
      const bool met = 4 * walk_.size() < 3 * terms;
      terms = walk_.work();
      // A small segment that has filled in costs too little to decide for a large one.
      if (terms > std::max(most_sparse_work(tiling_.job.graph, band), widest_ / kSparseFill)) {
        tiling_.allowance = -1;
        break;
      }
      const Index repeats = std::min(walk_.size(), tiling_.largest_in_degree);
      if (step + 1 == last && !met && repeats <= kMostRepeats && terms <= (band.end - band.begin) / kSparseFill)
        return emit(last, terms, [&](Entries& out) { walk_.append_terms(out); });
      walk_.step();
    }
    return false;
  }

  void write(const Group& band) {
    const TiledWalks& result = tiling_.result;
    const Index number = &band - tiling_.bands;
    for (int row = 0; row < band.count; ++row) result.places[band.first_row + row] = number * kSide + row;
    Index* starts = result.starts + number * result.band_stride;
    for (const BandEntries& slot : slots_) {
      slot.sort(powers_.scale(band), result.entries, tiling_.written.fetch_add(slot.size()), starts);
      starts += result.bands * result.band_stride;
    }
  }

  Tiling& tiling_;
  const Powers& powers_;
  const Index widest_;
  Walk walk_;
  std::vector<BandEntries> slots_;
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
