// Chooses between the bit-parallel search, which costs about one pass over the edges for each level, and
// a queue, which costs one for each source and so wins on paths, grids and roads.
#include "cpu/graph/hops.h"

namespace sizegen::graph {
namespace {

// The widest groups that still give each thread one.
int group_size(Index rows, int threads) {
  int size = kMaxBitSources;
  while (size > 64 && rows <= Index{size} * (threads - 1)) size /= 2;
  return size;
}

// The rows that do not fill a last round of the widest groups are shared out in narrower ones.
std::vector<Group> search_groups(const Job& job) {
  const int threads = job.pool.second;
  const Index rest = job.rows % (Index{kMaxBitSources} * threads), narrow = group_size(rest, threads);
  return job.groups(
      [&](Index row, const Group&) { return row % (row > job.rows - rest ? narrow : kMaxBitSources) == 0; });
}

int most_sources(const std::vector<Group>& groups) {
  int most = 0;
  for (const Group& group : groups) most = std::max(most, group.count);
  return most;
}

Poll poll_of(Interrupt& interrupt) {
  return {[](void* context) { return static_cast<Interrupt*>(context)->stopped(); }, &interrupt};
}

// Fills the segment's distances, -1 where unreachable, and returns the greatest.
std::int32_t queue_search(const Edges& out, const Group& group, Node source, std::int32_t* __restrict distances,
                          Node* __restrict queue) {
  const Node begin = group.begin, size = group.end - begin;
  std::fill_n(distances, size, -1);
  distances[source - begin] = 0;
  queue[0] = source;
  Node tail = 1;
  for (Node head = 0; head < tail && tail < size; ++head) {
    const Node node = queue[head];
    const std::int32_t distance = distances[node - begin] + 1;
    for (Index edge = out.starts[node], end = out.starts[node + 1]; edge < end; ++edge) {
      const Node target = out.nodes[edge];
      if (distances[target - begin] >= 0) continue;
      distances[target - begin] = distance;
      queue[tail++] = target;
    }
  }
  return distances[queue[tail - 1] - begin];
}

struct ByteWorker {
  const Job& job;
  int cap;
  std::uint8_t* out;
  Index stride;
  Scratch<char> scratch;

  void run(const Group& group, Interrupt& interrupt) {
    job.simd.bit_search(job.graph,
                        {group, cap, false, out + group.first_row, stride, scratch.get(), poll_of(interrupt)});
  }
};

class WideWorker {
 public:
  WideWorker(const Job& job, const WideHops& result, Index widest, int sources)
      : job_(job),
        result_(result),
        search_(job.memory, bit_search_scratch(widest, sources)),
        bytes_(job.memory, widest * sources),
        distances_(job.memory, widest * batch()),
        queue_(job.memory, widest) {}

  void run(const Group& group, Interrupt& interrupt) {
    const int depth = queue_search(job_.graph.out, group, group.sources[0], distances_.get(), queue_.get());
    // The other sources may lie deeper than the first, so leave a margin below what a byte holds.
    const bool shallow = group.count >= 4 && depth <= std::min(2 * group.count, 200);
    if (!shallow || !by_bits(group, interrupt)) by_queue(group, interrupt);
  }

 private:
  // Sources searched between writes: enough to write whole cache lines.
  int batch() const { return result_.column_stride == 1 ? 1 : 16; }

  bool by_bits(const Group& group, Interrupt& interrupt) {
    const BitSearch search{group, kMaxByteHops, true, bytes_.get(), group.count, search_.get(), poll_of(interrupt)};
    if (!job_.simd.bit_search(job_.graph, search)) return false;
    write(group.first_row, group.count, group.end - group.begin, [&](Index row, Index column) {
      const std::int32_t hops = search.out[column * search.stride + row];
      return hops | -(hops > kMaxByteHops);
    });
    return true;
  }

  // The first source's distances are already there.
  void by_queue(const Group& group, Interrupt& interrupt) {
    const Index size = group.end - group.begin;
    std::int32_t* const distances = distances_.get();
    for (int first = 0; first < group.count && !interrupt.stopped(); first += batch()) {
      const int count = std::min(batch(), group.count - first);
      for (int i = first == 0; i < count; ++i)
        queue_search(job_.graph.out, group, group.sources[first + i], distances + i * size, queue_.get());
      write(group.first_row + first, count, size,
            [=](Index row, Index column) { return distances[row * size + column]; });
    }
  }

  template <class Distance>
  void write(Index first_row, Index rows, Index columns, Distance distance) const {
    const WideHops result = result_;
    std::int32_t* const out = result.out + first_row * result.row_stride;
    auto value = [&](Index row, Index column) {
      const std::int32_t hops = distance(row, column);
      return hops < 0 ? result.unreachable : std::min(hops, result.cap);
    };
    if (result.column_stride != 1) {
      for (Index column = 0; column < columns; ++column)
        for (Index row = 0; row < rows; ++row)
          out[column * result.column_stride + row * result.row_stride] = value(row, column);
      return;
    }
    constexpr Index kTile = 64;  // columns whose bytes stay in the L1 cache
    for (Index first = 0; first < columns; first += kTile)
      for (Index row = 0; row < rows; ++row)
        for (Index column = first; column < std::min(first + kTile, columns); ++column)
          out[row * result.row_stride + column] = value(row, column);
  }

  const Job& job_;
  const WideHops result_;
  Scratch<char> search_;
  Scratch<std::uint8_t> bytes_;
  Scratch<std::int32_t> distances_;
  Scratch<Node> queue_;
};

}  // namespace

void byte_hops(const Job& job, int cap, std::uint8_t* out, Index stride) {
  const std::vector<Group> groups = search_groups(job);
  job.for_each_group(groups, [&](Node widest) {
    return ByteWorker{job, cap, out, stride,
                      Scratch<char>(job.memory, bit_search_scratch(widest, most_sources(groups)))};
  });
}

void wide_hops(const Job& job, const WideHops& result) {
  const std::vector<Group> groups = search_groups(job);
  job.for_each_group(groups, [&](Node widest) { return WideWorker(job, result, widest, most_sources(groups)); });
}

}  // namespace sizegen::graph
