// Each tile runs one breadth-first search for all its sources, with a bit for each. The search touches only
// the nodes that it reaches, so its time does not depend on the graph's size.

#include "cpu/graph/near.h"

#include <mutex>

namespace sizegen::graph {
namespace {

// Grows each cluster breadth first. The next seed borders on the earliest nodes, so few gaps are left behind.
class Clusters {
 public:
  Clusters(const Graph& graph, Node* order) : graph_(graph), order_(order), placed_(graph.size) {}

  void order_segment(Index begin, Index end) {
    Cursor for_seeds{begin, 0};
    Node next_unplaced = static_cast<Node>(begin);
    for (end_ = begin; end_ < end;) {
      const Index full = std::min(end, end_ + kTileSources);
      for (Cursor growing{end_, 0}; end_ < full;) {
        if (place_a_neighbour(growing) || place_a_neighbour(for_seeds)) continue;
        while (placed_[next_unplaced]) ++next_unplaced;
        place(next_unplaced);
      }
    }
  }

 private:
  struct Cursor {
    Index place, edge;  // of a placed node, and among its edges out and then in
  };

  void place(Node node) { placed_[order_[end_++] = node] = true; }

  bool place_a_neighbour(Cursor& cursor) {
    for (; cursor.place < end_; ++cursor.place, cursor.edge = 0) {
      const Node node = order_[cursor.place];
      const Index *const out = graph_.out.starts + node, *const in = graph_.in.starts + node;
      const Index outgoing = out[1] - out[0], edges = outgoing + (graph_.component ? 0 : in[1] - in[0]);
      for (Index& edge = cursor.edge; edge < edges; ++edge) {
        const Node other = edge < outgoing ? graph_.out.nodes[out[0] + edge] : graph_.in.nodes[in[0] + edge - outgoing];
        if (!placed_[other]) return place(other), true;
      }
    }
    return false;
  }

  const Graph& graph_;
  Node* const order_;
  std::vector<bool> placed_;
  Index end_ = 0;
};

class Search {
 public:
  explicit Search(const Graph& graph) : edges_(graph.out), slots_(graph.size, kUnlisted) {}

  NearNodes run(const Node* sources, int count, int reach) {
    NearNodes near;
    const auto arrive = [&](Node node, Bits from) {
      if (slots_[node] == kUnlisted) {
        slots_[node] = static_cast<Node>(near.nodes.size());
        near.nodes.push_back(node);
        marks_.push_back({});
      }
      Marks& marks = marks_[slots_[node]];
      if (!marks.fresh && (from & ~marks.seen)) arrivals_.push_back(slots_[node]);
      marks.fresh |= from & ~marks.seen;
      marks.seen |= from;
    };
    for (int source = 0; source < count; ++source) arrive(sources[source], Bits{1} << source);
    for (int hop = 0; !arrivals_.empty(); ++hop) {
      near.hops.resize(near.nodes.size() * kTileSources, static_cast<std::uint8_t>(reach + 1));
      frontier_.clear();
      for (const Node slot : arrivals_) {
        frontier_.emplace_back(near.nodes[slot], marks_[slot].fresh);
        for (Bits& bits = marks_[slot].fresh; bits; bits &= bits - 1)
          near.hops[Index{slot} * kTileSources + __builtin_ctzll(bits)] = static_cast<std::uint8_t>(hop);
      }
      arrivals_.clear();
      if (hop == reach) break;
      for (const auto& [node, bits] : frontier_)
        for (Index edge = edges_.starts[node]; edge < edges_.starts[node + 1]; ++edge) arrive(edges_.nodes[edge], bits);
    }
    for (const Node node : near.nodes) slots_[node] = kUnlisted;
    marks_.clear();
    return near;
  }

 private:
  using Bits = std::uint64_t;
  struct Marks {
    Bits seen, fresh;
  };
  static constexpr Node kUnlisted = -1;

  const Edges edges_;
  std::vector<Node> slots_;  // of each node, in the tile's list
  std::vector<Marks> marks_;
  std::vector<Node> arrivals_;
  std::vector<std::pair<Node, Bits>> frontier_;
};

}  // namespace

void cluster_order(const Job& job, Node* order) {
  Clusters clusters(job.graph, order);
  for (Index segment = 0; segment < job.segments; ++segment)
    clusters.order_segment(job.bounds[segment], job.bounds[segment + 1]);
}

std::vector<NearNodes> near_nodes(const Job& job, const std::vector<Index>& first_rows, int reach, Index most_nodes) {
  std::vector<NearNodes> tiles(first_rows.size());
  std::vector<std::unique_ptr<Search>> searches(job.pool.second);
  std::mutex mutex;
  Index listed = 0, last_started = 0;
  parallel_for(job.pool, first_rows.size(), [&](Index tile, int thread, Interrupt&) {
    {
      const std::lock_guard lock(mutex);
      if (listed > most_nodes && tile > last_started) return;
      last_started = std::max(last_started, tile);
    }
    if (!searches[thread]) searches[thread] = std::make_unique<Search>(job.graph);
    const Index row = first_rows[tile], end = *std::upper_bound(job.bounds, job.bounds + job.segments, row);
    tiles[tile] = searches[thread]->run(job.sources + row, static_cast<int>(std::min<Index>(kTileSources, end - row)), reach);
    const std::lock_guard lock(mutex);
    listed += tiles[tile].nodes.size();
  });
  // The threads may have gone further, but the cut must not depend on their timing.
  std::size_t count = 0;
  for (listed = 0; count < tiles.size() && listed <= most_nodes; ++count) listed += tiles[count].nodes.size();
  tiles.resize(count);
  return tiles;
}

}  // namespace sizegen::graph
