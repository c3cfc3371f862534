// Breadth-first search from up to 512 sources at once, one bit a source (Then et al., "The More the
// Merrier", VLDB 2014). A level pushes from a small frontier, or pulls into the unfinished nodes when that
// reads fewer edges (Beamer et al., "Direction-Optimizing Breadth-First Search", SC 2012).
//
// Distances are kept as eight bit planes, and become bytes in one pass at the end.
#include "cpu/graph/bit_set.h"
#include "cpu/graph/simd_kernels.h"

namespace sizegen::graph::SIZEGEN_ISA {
namespace {

// Nodes count from the start of the segment throughout.
template <class Bits>
class Search {
 public:
  Search(const Graph& graph, const BitSearch& task)
      : task_(task),
        begin_(task.group.begin),
        size_(task.group.end - begin_),
        out_{graph.out.starts + begin_, graph.out.nodes, nullptr},
        in_{graph.in.starts + begin_, graph.in.nodes, nullptr},
        component_(graph.component ? graph.component + begin_ : nullptr),
        free_(static_cast<char*>(task.scratch)) {}

  bool run() {
    start();
    for (int level = 1; active_count_ > 0 && pending_edges_ > 0; ++level) {
      if (task_.poll.stopped(task_.poll.context)) return false;
      if (task_.must_fit) {
        if (level > task_.cap) return false;
      } else if (level >= task_.cap && component_) {
        break;  // whatever is pending is reachable
      } else if (level >= task_.cap && level > kLevelsWorthOneDescent) {
        reach_the_rest();
        break;
      }
      const int distance = level < task_.cap ? level : task_.cap;
      const bool few_edges = kPushCost * active_edges_ < pending_edges_ + unfinished_count_;
      few_edges ? push(distance) : pull(distance);
    }
    write_bytes();
    return true;
  }

 private:
  static constexpr int kPushCost = 2;  // of an edge, in pulled edges
  static constexpr Node kTurn = 512;   // nodes that a pull reads before it records them
  static constexpr int kLevelsWorthOneDescent = 16;
  static constexpr Index kLargeResult = 16 << 20, kCachedBytes = 512 << 10;
  static constexpr Index kMostReadBlindly = 32;  // edges of a node

  template <class T>
  T* take(Index count) {
    T* array = reinterpret_cast<T*>(free_);
    free_ += (count * sizeof(T) + 63) / 64 * 64;
    return array;
  }

  template <class T>
  T* take_zeros(Index count) {
    return static_cast<T*>(std::memset(static_cast<void*>(take<T>(count)), 0, count * sizeof(T)));
  }

  // The sources that may reach a node: those of its component, where components are known.
  Bits candidates(Node node) const { return candidates_[component_ ? slot_[component_[node] - begin_] : 1]; }

  void start() {
    pending_ = take<Bits>(size_);
    frontier_ = take_zeros<Bits>(size_);
    next_ = take_zeros<Bits>(size_);
    active_ = take<Node>(size_ + 1);
    found_ = take<Node>(size_ + 1);
    unfinished_ = take<Node>(size_ + 1);
    touched_ = take_zeros<Word>(size_ / 64 + 1);
    slot_ = take_zeros<std::uint16_t>(size_);

    int slots = 0;
    candidates_[0] = candidates_[1] = Bits{};
    for (int s = 0; s < task_.group.count; ++s) {
      const Node source = task_.group.sources[s] - begin_;
      std::uint16_t& slot = slot_[component_ ? component_[source] - begin_ : 0];
      if (slot == 0) candidates_[slot = ++slots] = Bits{};
      candidates_[slot] |= Bits::of(s);
      if (!frontier_[source]) {
        active_[active_count_++] = source;
        active_edges_ += degree(out_, source);
      }
      frontier_[source] |= Bits::of(s);
    }
    Index edges = 0;
    Node count = 0;
    for (Node node = 0; node < size_; ++node) {
      if (!(pending_[node] = candidates(node))) continue;
      unfinished_[count++] = node;
      edges += degree(in_, node);
    }
    unfinished_count_ = count;
    pending_edges_ = edges;
    for (Node i = 0; i < active_count_; ++i) {
      const Node source = active_[i];
      if (!(pending_[source] = pending_[source] & ~frontier_[source])) pending_edges_ -= degree(in_, source);
    }
  }

  static Index degree(const Edges& edges, Node node) { return edges.starts[node + 1] - edges.starts[node]; }

  bool outgrows_cache() const { return size_ * Index{sizeof(Bits)} > kCachedBytes; }

  // Asks for the sets of the node's first neighbours.
  void prefetch_neighbours(const Edges& edges, Node node, Index most, const Bits* sets) const {
    const Index first = edges.starts[node], count = degree(edges, node) < most ? degree(edges, node) : most;
    for (Index edge = first; edge < first + count; ++edge) __builtin_prefetch(sets + (edges.nodes[edge] - begin_));
    asm volatile("");  // or GCC may drop the call, as having no effect
  }

  // Takes in the nodes that sources reach at one distance. It keeps its own copies of the search's fields,
  // which the compiler can then hold in registers.
  class Level {
   public:
    Level(Search& search, int distance)
        : out_(search.out_), in_(search.in_), pending_(search.pending_), next_(search.next_), found_(search.found_) {
      while (distance >> search.plane_count_)
        search.planes_[search.plane_count_++] = search.take_zeros<Bits>(search.size_);
      for (; distance; distance &= distance - 1) planes_[plane_count_++] = search.planes_[__builtin_ctz(distance)];
    }

    // Returns whether the node still awaits a source.
    __attribute__((always_inline)) bool reach(Node node, const Bits& reached) {
      const Bits sources = reached & pending_[node], pending = pending_[node] & ~reached;
      if (!sources) return bool(pending);
      next_[node] = sources;
      pending_[node] = pending;
      for (int i = 0; i < plane_count_; ++i) planes_[i][node] |= sources;
      found_[count_++] = node;
      active_edges_ += degree(out_, node);
      finished_edges_ += !pending * degree(in_, node);
      return bool(pending);
    }

    void finish(Search& search) const {
      search.next_ = search.frontier_, search.frontier_ = next_;
      search.found_ = search.active_, search.active_ = found_;
      search.active_count_ = count_;
      search.active_edges_ = active_edges_;
      search.pending_edges_ -= finished_edges_;
    }

   private:
    const Edges out_, in_;
    Bits *const pending_, *const next_;
    Node* const found_;
    Bits* planes_[8];  // those of the distance's set bits
    int plane_count_ = 0;
    Node count_ = 0;
    Index active_edges_ = 0, finished_edges_ = 0;
  };

  void push(int distance) {
    constexpr Node kAhead = 8, kTargetsAhead = 2;
    Bits* __restrict const next = next_;
    Word* __restrict const touched = touched_;
    const Node begin = begin_;
    for (Node i = 0; i < active_count_; ++i) {
      if (i + kAhead < active_count_) {
        __builtin_prefetch(out_.nodes + out_.starts[active_[i + kAhead]]);
        __builtin_prefetch(frontier_ + active_[i + kAhead]);
      }
      if (outgrows_cache() && i + kTargetsAhead < active_count_)
        prefetch_neighbours(out_, active_[i + kTargetsAhead], kMostReadBlindly, next);
      const Node node = active_[i];
      const Bits sources = frontier_[node];
      for (Index edge = out_.starts[node], end = out_.starts[node + 1]; edge < end; ++edge) {
        const std::uint32_t target = out_.nodes[edge] - begin;
        next[target] |= sources;
        touched[target / 64] |= Word{1} << target % 64;
      }
    }
    Level level(*this, distance);
    for (Node word = 0; word <= size_ / 64; ++word) {
      for (Word bits = touched[word]; bits; bits &= bits - 1) {
        const Node node = word * 64 + __builtin_ctzll(bits);
        level.reach(node, Bits(next[node]));
      }
      touched[word] = 0;
    }
    level.finish(*this);
  }

  // Reading neighbours and recording them take turns: among random reads, the processor foresees no stream.
  void pull(int distance) {
    Level level(*this, distance);
    Node count = 0;
    for (Node first = 0; first < unfinished_count_; first += kTurn) {
      const Node* const nodes = unfinished_ + first;
      const Node size = unfinished_count_ - first < kTurn ? unfinished_count_ - first : kTurn;
      const bool scattered = 2 * size < nodes[size - 1] - nodes[0];
      scattered&& outgrows_cache() ? read_for_stragglers(nodes, size) : read_neighbours(nodes, size);
      for (Node i = 0; i < size; ++i) {
        const Node node = unfinished_[count] = nodes[i];
        count += level.reach(node, Bits(next_[node]));
      }
    }
    unfinished_count_ = count;
    level.finish(*this);
  }

  // Leaves in next_ the sources of each node's neighbours, or at least all that it awaits.
  void read_neighbours(const Node* nodes, Node count) {
    constexpr Index kAhead = 96, kLineEdges = 16;
    const Bits* const frontier = frontier_;
    Bits* const next = next_;
    const Edges in = in_;
    const Index begin = begin_;
    const Index last_prefetched = outgrows_cache() ? in.starts[size_] - kAhead : -1;
    for (Node i = 0; i < count; ++i) {
      const Node node = nodes[i];
      Index edge = in.starts[node];
      const Index end = in.starts[node + 1];
      Bits reached{};
      if (end - edge <= kMostReadBlindly && end <= last_prefetched) {
        // An early exit would be a branch that waits for memory.
        __builtin_prefetch(in.nodes + end + 3 * kAhead);
        __builtin_prefetch(in.nodes + end + 3 * kAhead + kLineEdges);
        __builtin_prefetch(next + node + 16, 1);
        for (; edge < end; ++edge) {
          __builtin_prefetch(frontier + (in.nodes[edge + kAhead] - begin));
          reached |= frontier[in.nodes[edge] - begin];
        }
      } else {
        reached = from_neighbours(node, edge, end);
      }
      next[node] = reached;
    }
  }

  // The same, once most nodes are finished. The next edges in memory are then not the next ones to be read. And
  // a node that is left mostly awaits a source or two, which its first neighbours have, so those are tried first.
  void read_for_stragglers(const Node* nodes, Node count) {
    constexpr Index kFirstTry = 2;
    Node waiting[kTurn];
    const Node left = read_some(nodes, count, kFirstTry, waiting);
    read_some(waiting, left, size_, waiting);
  }

  // Reads up to `most` neighbours of each node. Lists the nodes that need more in `waiting`, and counts them.
  Node read_some(const Node* nodes, Node count, Index most, Node* waiting) {
    constexpr Node kAhead = 8;
    const Bits* const frontier = frontier_;
    Node left = 0;
    for (Node i = -2 * kAhead; i < count; ++i) {
      if (i + 2 * kAhead < count) __builtin_prefetch(in_.nodes + in_.starts[nodes[i + 2 * kAhead]]);
      if (i + kAhead >= 0 && i + kAhead < count) {
        const Node node = nodes[i + kAhead];
        prefetch_neighbours(in_, node, most < kMostReadBlindly ? most : kMostReadBlindly, frontier);
        __builtin_prefetch(pending_ + node);
        __builtin_prefetch(next_ + node, 1);
      }
      if (i < 0) continue;
      const Node node = nodes[i];
      const Index first = in_.starts[node], end = in_.starts[node + 1];
      const Bits reached = next_[node] = from_neighbours(node, first, end - first < most ? end : first + most);
      waiting[left] = node;
      left += (end - first > most) & bool(pending_[node] & ~reached);
    }
    return left;
  }

  // The sources of the neighbours at these in-edges. The early exit is what keeps dense graphs cheap.
  __attribute__((always_inline)) Bits from_neighbours(Node node, Index edge, Index end) const {
    Bits reached{};
    for (const Bits pending = pending_[node]; end - edge >= 8 && pending & ~reached; edge += 8)
      for (int j = 0; j < 8; ++j) reached |= frontier_[in_.nodes[edge + j] - begin_];
    if (end - edge < 8)
      for (; edge < end; ++edge) reached |= frontier_[in_.nodes[edge] - begin_];
    return reached;
  }

  // Past the cap only reachability matters, and one depth-first pass over the in-edges settles it however
  // deep the graph is: the nodes of a strong component share their sources (DeRemer and Pennello, 1982).
  void reach_the_rest() {
    constexpr Node kClosed = INT32_MAX;
    Bits* const reached = frontier_;
    Node* const low = take_zeros<Node>(size_);  // the lowest place in `open` that a node leads to, from 1
    Node* const place = take<Node>(size_);
    Node* const edges_done = take_zeros<Node>(size_);
    Node* const open = active_;
    Node* const path = found_;
    Node open_count = 0, depth = 0;
    auto enter = [&](Node node) {
      path[depth++] = open[open_count++] = node;
      low[node] = place[node] = open_count;
    };
    for (Node root = 0; root < size_; ++root) {
      if (!low[root]) enter(root);
      while (depth > 0) {
        const Node node = path[depth - 1];
        const Index edge = in_.starts[node] + edges_done[node];
        if (edge < in_.starts[node + 1]) {
          const Node neighbour = in_.nodes[edge] - begin_;
          if (!low[neighbour]) {
            enter(neighbour);
            continue;
          }
          reached[node] |= reached[neighbour];
          if (low[neighbour] < low[node]) low[node] = low[neighbour];
          ++edges_done[node];
          continue;
        }
        --depth;
        if (low[node] != place[node]) continue;
        while (open_count >= place[node]) {
          const Node member = open[--open_count];
          reached[member] = reached[node];
          low[member] = kClosed;
        }
      }
    }
    Level level(*this, task_.cap);
    for (Node node = 0; node < size_; ++node) level.reach(node, reached[node]);
  }

  void write_bytes() const {
    using Part = typename Bits::Part;
    const int count = task_.group.count, cap = task_.cap, plane_count = plane_count_;
    const Index stride = task_.stride;
    Part in_cap[8], in_unreachable[8];
    for (int plane = 0; plane < 8; ++plane) {
      in_cap[plane] = cap >> plane & 1 ? ~Part{} : Part{};
      in_unreachable[plane] = (cap + 1) >> plane & 1 ? ~Part{} : Part{};
    }
    // Whole lines of a result that outgrows the cache: do not read them in first.
    const bool past_cache = size_ * stride >= kLargeResult && count % 64 == 0 && stride % 64 == 0 &&
                            reinterpret_cast<std::uintptr_t>(task_.out) % 64 == 0;
    for (Node node = 0; node < size_; ++node) {
      const Bits far = component_ ? pending_[node] : Bits{};
      const Bits unreachable = component_ ? ~candidates(node) : pending_[node];
      Part bytes[8 * Bits::kParts];
      const auto transpose = [&](auto plane_of) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int part = 0; part < Bits::kParts; ++part) {
          Part rows[8];
#pragma GCC unroll 8
          for (int plane = 0; plane < 8; ++plane) rows[plane] = plane_of(plane, part);
          transpose_bits(rows);
#pragma GCC unroll 8
          for (int i = 0; i < 8; ++i) bytes[i * Bits::kParts + part] = rows[i];
        }
      };
      const auto found = [&](int plane, int part) {
        return plane < plane_count ? planes_[plane][node].parts[part] : Part{};
      };
      if (plane_count <= 4 && !(far | unreachable)) {
        // Planes that the compiler knows to be zero halve the work.
        transpose([&](int plane, int part) { return plane < 4 ? found(plane, part) : Part{}; });
      } else {
        transpose([&](int plane, int part) {
          return found(plane, part) | (far.parts[part] & in_cap[plane]) |
                 (unreachable.parts[part] & in_unreachable[plane]);
        });
      }
      std::uint8_t* const out = task_.out + node * stride;
      if constexpr (sizeof(Part) > sizeof(Word)) {
        if (past_cache) {
          for (unsigned i = 0; i < count / sizeof(Part); ++i)
            store_past_cache(reinterpret_cast<Part*>(out) + i, bytes[i]);
          continue;
        }
      }
      // A call of memcpy would take a tenth of a small graph's time.
      const unsigned whole = count / sizeof(Part), rest = count % sizeof(Part);
#pragma GCC unroll 32
      for (unsigned i = 0; i < 8 * Bits::kParts; ++i)
        if (i < whole) std::memcpy(out + i * sizeof(Part), bytes + i, sizeof(Part));
      if (rest) std::memcpy(out + count - rest, bytes + whole, rest);
    }
    if (past_cache) store_fence();
  }

  const BitSearch task_;
  const Node begin_, size_;
  const Edges out_, in_;
  const Node* const component_;
  char* free_;

  Bits* pending_;  // the sources that may reach a node and have not yet
  // These two are never cleared: a source left from an earlier level has reached the node's neighbours since.
  Bits* frontier_;
  Bits* next_;
  Bits* planes_[8];
  int plane_count_ = 0;
  Node* active_;  // the nodes of the frontier
  Node* found_;
  Node* unfinished_;  // the nodes with a pending source, and those that a push has finished
  Node active_count_ = 0, unfinished_count_ = 0;
  Index active_edges_ = 0, pending_edges_ = 0;
  Word* touched_;
  std::uint16_t* slot_;  // a component's place in candidates_; 0 if it holds no source
  Bits candidates_[8 * Bits::kBytes + 1];
};

}  // namespace

bool bit_search(const Graph& graph, const BitSearch& task) {
  if (task.group.count <= 64) return Search<BitSet<Word, 64>>(graph, task).run();
  if (task.group.count <= 128) return Search<BitSet<Vector128, 128>>(graph, task).run();
  if (task.group.count <= 256) return Search<BitSet<UpTo256, 256>>(graph, task).run();
  return Search<BitSet<UpTo512, 512>>(graph, task).run();
}

}  // namespace sizegen::graph::SIZEGEN_ISA
