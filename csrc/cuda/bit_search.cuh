// Breadth-first search from all of a job's sources at once, one bit a source (Then et al., "The More the
// Merrier", VLDB 2014), and one launch a level.
//
// A thread owns 128 sources of one node and pulls them from the node's in-neighbours, so no level needs an
// atomic. A node that gains sources wakes its out-neighbours; the rest sleep, which keeps meshes and paths
// cheap. Up to eight threads form a slab: they read one cache line for each edge, and a slab's frontier
// stays in L2. While a sample shows much of a slab to be active, all of it stays awake and no one spends
// time on waking. Segments use the same bits, since their searches never meet.
//
// Distances are kept as bit planes, and become numbers in one pass at the end.
#pragma once

#include "cuda/graph.cuh"

namespace sizegen::cuda {

struct alignas(16) Bits {
  static constexpr int kSources = 128;
  unsigned words[4];

  template <class Operation>
  SIZEGEN_ANYWHERE static Bits from(Operation word) {
    return {{word(0), word(1), word(2), word(3)}};
  }
  SIZEGEN_ANYWHERE Bits operator|(Bits other) const {
    return from([&](int i) { return words[i] | other.words[i]; });
  }
  SIZEGEN_ANYWHERE Bits operator&(Bits other) const {
    return from([&](int i) { return words[i] & other.words[i]; });
  }
  SIZEGEN_ANYWHERE Bits operator~() const {
    return from([&](int i) { return ~words[i]; });
  }
  SIZEGEN_ANYWHERE bool any() const { return words[0] | words[1] | words[2] | words[3]; }

  SIZEGEN_ANYWHERE static Bits first(int count) {
    return from([=](int i) { return count >= 32 * (i + 1) ? ~0u : count <= 32 * i ? 0u : (1u << count % 32) - 1; });
  }
};

// The sizes of a search, and the layout of its scratch memory. Nodes count from `begin`.
struct Search {
  Node begin, nodes;  // all the segments together
  int sources;        // the most in one segment
  int cap;
  int chunks;      // of 128 sources
  int slab_shift;  // log2 of the chunks in a slab
  int slabs;
  int max_planes;

  int* deepest;          // the last level that was asked whether it found anything, and did
  int* activity;         // [level % 4][slab]: how many of the sampled nodes found anything
  std::uint8_t* alarms;  // [level % 2][slab][node]: the level, modulo 256, at which to wake
  Bits* frontiers;       // [level % 2][slab][node][chunk]. Stale bits are harmless: they have been passed on.
  Bits* seen;            // [chunk][node]
  Bits* planes;          // [plane][chunk][node]

  Search(Node begin, Node nodes, Node width, int sources, int cap, char* scratch)
      : begin(begin), nodes(nodes), sources(sources), cap(cap) {
    chunks = (sources - 1) / Bits::kSources + 1;
    slab_shift = chunks > 4 ? 3 : chunks > 2 ? 2 : chunks - 1;
    slabs = ((chunks - 1) >> slab_shift) + 1;
    for (max_planes = 0; std::min(cap, width - 1) >> max_planes;) ++max_planes;
    deepest = take<int>(scratch, 1);
    activity = take<int>(scratch, 4 * slabs);
    alarms = take<std::uint8_t>(scratch, Index{2} * slabs * nodes);
    frontiers = take<Bits>(scratch, Index{2} * slabs * nodes << slab_shift);
    seen = take<Bits>(scratch, plane_size());
    bytes_before_planes = bytes;
    planes = take<Bits>(scratch, max_planes * plane_size());
  }

  SIZEGEN_ANYWHERE Index plane_size() const { return Index{chunks} * nodes; }
  SIZEGEN_ANYWHERE Index slab_start(int level, Index slab) const { return ((level & 1) * slabs + slab) * nodes; }

  // A chunk's bits of node v are at [v << slab_shift].
  SIZEGEN_ANYWHERE Bits* frontier(int level, int chunk) const {
    return frontiers + (slab_start(level, chunk >> slab_shift) << slab_shift) + (chunk & ((1 << slab_shift) - 1));
  }

  static constexpr int kSampleStride = 61;  // a prime, so that the sample does not follow a grid's lines
  SIZEGEN_ANYWHERE int* activity_at(int level, Index slab) const { return activity + (level & 3) * slabs + slab; }
  SIZEGEN_ANYWHERE bool was_busy(int level, Index slab) const {
    return *activity_at(level, slab) > nodes / (5 * kSampleStride);
  }

  SIZEGEN_ANYWHERE void wake_neighbours(const Edges& out, Node node, int chunk, int level) const {
    std::uint8_t* const alarm = alarms + slab_start(level, chunk >> slab_shift);
    const Index end = out.starts[begin + node + 1];
    for (Index edge = out.starts[begin + node]; edge < end; edge += 4) {
      Node targets[4];
      for (int i = 0; i < 4; ++i) targets[i] = out.nodes[smaller(edge + i, end - 1)] - begin;
      for (int i = 0; i < 4; ++i)
        if (edge + i < end && is_within(targets[i], nodes)) store_relaxed(alarm + targets[i], std::uint8_t(level));
    }
  }

  Index bytes = 0, bytes_before_planes = 0;

 private:
  template <class T>
  T* take(char* scratch, Index count) {
    const Index offset = bytes;
    bytes += (count * sizeof(T) + 127) / 128 * 128;
    return scratch ? reinterpret_cast<T*>(scratch + offset) : nullptr;
  }
};

struct PlaceSources {
  Job job;
  Search search;

  SIZEGEN_ANYWHERE void operator()(Index slot, Index) const {
    const Group group = job.groups[slot / kGroupRows];
    const int row = slot % kGroupRows, chunk = group.rank / 4, word = group.rank % 4;
    if (row >= group.count) return;
    const Node node = job.sources[group.first_row + row] - search.begin;
    set_bits(&search.seen[Index{chunk} * search.nodes + node].words[word], 1u << row);
    set_bits(&search.frontier(0, chunk)[Index{node} << search.slab_shift].words[word], 1u << row);
    search.wake_neighbours(job.graph.out, node, chunk, 1);
  }
};

struct AdvanceLevel {
  Graph graph;
  Search search;
  int level;
  bool is_last, is_asked;

  SIZEGEN_ANYWHERE void operator()(Index x, Index slab) const {
    const int shift = search.slab_shift, chunk = int(slab << shift) + (x & ((1 << shift) - 1));
    const Node node = Node(x >> shift);
    if (x == 0) *search.activity_at(level + 1, slab) = 0;
    const bool woken = search.alarms[search.slab_start(level, slab) + node] == std::uint8_t(level);
    const bool all_awake = search.was_busy(level - 2, slab), all_stay_awake = search.was_busy(level - 1, slab);
    if (chunk >= search.chunks || !(woken | all_awake)) return;

    const Index place = Index{chunk} * search.nodes + node;
    const Index first = graph.in.starts[search.begin + node];
    const int degree = int(graph.in.starts[search.begin + node + 1] - first);
    const Node* const tails = graph.in.nodes + first;
    const Bits seen = search.seen[place], pending = Bits::first(search.sources - chunk * Bits::kSources) & ~seen;
    const Bits* const frontier = search.frontier(level - 1, chunk);
    Bits reached{};
    // Four loads in flight; the early exit is what keeps dense graphs cheap.
    for (int edge = 0; edge < degree && (pending & ~reached).any(); edge += 4) {
      Node neighbours[4];
      for (int i = 0; i < 4; ++i) neighbours[i] = tails[smaller(edge + i, degree - 1)] - search.begin;
      for (int i = 0; i < 4; ++i)
        reached = reached | frontier[Index{is_within(neighbours[i], search.nodes) ? neighbours[i] : node} << shift];
    }
    const Bits found = reached & pending;
    if (!found.any()) return;

    search.seen[place] = seen | found;
    Bits* plane = search.planes + place;
    for (int bits = smaller(level, search.cap); bits; bits >>= 1, plane += search.plane_size())
      if (bits & 1) *plane = *plane | found;
    if (is_last) return;
    search.frontier(level, chunk)[Index{node} << shift] = found;
    if (!all_stay_awake) search.wake_neighbours(graph.out, node, chunk, level + 1);
    if (chunk == slab << shift && node % Search::kSampleStride == 0) fetch_add(search.activity_at(level, slab), 1);
    if (is_asked) store_relaxed(search.deepest, level);
  }
};

// A thread writes 32 bits to each row of a group: four columns of bytes, or one of int32.
template <class Hops>
struct WriteHops {
  static constexpr int kColumns = 4 / sizeof(Hops);
  static constexpr int kFieldBits = 8 * sizeof(Hops);
  static constexpr unsigned kOnes = kColumns == 4 ? 0x01010101 : 1;
  static constexpr unsigned kField = ~0u / kOnes;

  Job job;
  Search search;
  int planes;
  int unreachable;
  Hops* out;
  Index stride;  // of rows; a multiple of kColumns

  // One word of bits for each column, regrouped so that a shift and a mask give one row's bit in each field.
  struct Tile {
    unsigned parts[kColumns];

    SIZEGEN_ANYWHERE Tile(const Bits* bits, const Node (&nodes)[kColumns], int word) : parts{} {
      for (int column = 0; column < kColumns; ++column) {
        const unsigned rows = bits[nodes[column]].words[word];
        for (int part = 0; part < kColumns; ++part)
          parts[part] |= (rows >> part * kFieldBits & kField) << column * kFieldBits;
      }
    }
    SIZEGEN_ANYWHERE unsigned row(int index) const { return parts[index / kFieldBits] >> index % kFieldBits & kOnes; }
  };

  // Four neighbouring warps take four groups, whose words share cache lines.
  static Index grid_width(Node width) { return ((width - 1) / (32 * kColumns) + 1) * Index{128}; }

  SIZEGEN_ANYWHERE void operator()(Index x, Index y) const {
    const Index index = 4 * y + x / 32 % 4, first_column = (x / 128 * 32 + x % 32) * kColumns;
    if (index >= job.group_count) return;
    const Group group = job.groups[index];
    if (first_column >= group.size) return;

    Node nodes[kColumns];
    for (int i = 0; i < kColumns; ++i)
      nodes[i] = group.begin - search.begin + smaller<Node>(first_column + i, group.size - 1);
    const Index chunk_start = Index{group.rank / 4} * search.nodes;
    unsigned hops[kGroupRows] = {};
    for (int plane = 0; plane < planes; ++plane) {
      const Tile tile(search.planes + plane * search.plane_size() + chunk_start, nodes, group.rank % 4);
      SIZEGEN_UNROLL
      for (int row = 0; row < kGroupRows; ++row) hops[row] += tile.row(row) * (1u << plane);
    }

    const Tile seen(search.seen + chunk_start, nodes, group.rank % 4);
    const Node* const component = job.graph.component;
    Node components[kColumns];
    for (int i = 0; i < kColumns; ++i) components[i] = component ? component[search.begin + nodes[i]] : -1;
    SIZEGEN_UNROLL
    for (int row = 0; row < kGroupRows; ++row) {
      if (row >= group.count) break;
      if (const unsigned unseen = seen.row(row) ^ kOnes) {
        const Node home = component ? component[job.sources[group.first_row + row]] : 0;
        unsigned fill = 0;
        for (int i = 0; i < kColumns; ++i)
          fill |= unsigned(components[i] == home ? search.cap : unreachable) << i * kFieldBits;
        hops[row] |= fill & unseen * kField;
      }
      *reinterpret_cast<unsigned*>(out + (group.first_row + row) * stride + first_column) = hops[row];
    }
  }
};

// Writes min(distance, cap), or `unreachable`. Calls poll(), which may throw, whenever it has waited.
template <class Runner, class Hops, class Poll>
void find_hops(const Runner& runner, const Job& job, const Search& search, int unreachable, Hops* out, Index stride,
               Poll poll) {
  // Where components are known, whatever the levels below the cap leave unseen needs no search.
  const int last_level = (job.graph.component ? std::min(search.cap, job.width) : job.width) - 1;
  auto worth_a_wait = [&](int level) {
    return last_level > 15 && level >= 8 && (level % 256 == 0 || !(level & (level - 1)));
  };

  runner.zero(search.deepest, search.bytes_before_planes);
  runner.threads(Index{job.group_count} * kGroupRows, 1, PlaceSources{job, search});
  int planes = 0;
  for (int level = 1; level <= last_level; ++level) {
    if (worth_a_wait(level)) {
      if (runner.read(search.deepest) < level - 1) break;
      poll();
    }
    if (std::min(level, search.cap) >> planes)
      runner.zero(search.planes + planes++ * search.plane_size(), search.plane_size() * sizeof(Bits));
    runner.threads(Index{search.nodes} << search.slab_shift, search.slabs,
                   AdvanceLevel{job.graph, search, level, level == last_level, worth_a_wait(level + 1)});
  }
  runner.threads(WriteHops<Hops>::grid_width(job.width), (job.group_count + 3) / 4,
                 WriteHops<Hops>{job, search, planes, unreachable, out, stride});
}

}  // namespace sizegen::cuda
