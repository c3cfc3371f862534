// Walks that have filled in. A group's 32 rows move together as lanes, [group][column][row], so an edge
// costs one cache line and no scatter. A thread owns four rows of one column and sums them in a fixed order.
#pragma once

#include <utility>

#include "cuda/push_walks.cuh"

namespace sizegen::cuda {

struct alignas(16) Quad {
  float rows[4];
};

constexpr int kQuads = kGroupRows / 4;

struct RowsToLanes {
  Job job;
  const float* rows;  // [group][row][column]
  Quad* lanes;

  SIZEGEN_ANYWHERE void operator()(Index x, Index index) const {
    const Group group = job.groups[index];
    const Index column = x / kQuads;
    if (column >= group.size) return;
    Quad quad;
    for (int i = 0; i < 4; ++i) {
      const int row = x % kQuads * 4 + i;
      quad.rows[i] = row < group.count ? rows[(index * kGroupRows + row) * job.width + column] : 0;
    }
    lanes[index * job.width * kQuads + x] = quad;
  }
};

struct PullLanes {
  static constexpr Index kRun = 64;  // summing in runs keeps a hub's rounding error small

  Job job;
  WalkPanel panel;
  int step;
  const Quad* from;
  Quad* to;  // null in the last step

  SIZEGEN_ANYWHERE void operator()(Index x, Index index) const {
    const Group group = job.groups[index];
    const Index column = x / kQuads;
    const int first_row = x % kQuads * 4;
    if (column >= group.size || first_row >= group.count) return;

    const Edges& in = job.graph.in;
    const Quad* const lanes = from + index * job.width * kQuads + x % kQuads;
    const Index end = in.starts[group.begin + column + 1];
    Quad total{};
    for (Index edge = in.starts[group.begin + column]; edge < end;) {
      Quad run{};
      for (const Index run_end = smaller(edge + kRun, end); edge < run_end; edge += 4) {
        Quad masses[4];
        float probability[4];
        for (int i = 0; i < 4; ++i) {
          const Index clamped = smaller(edge + i, end - 1);
          const Node neighbour = in.nodes[clamped] - group.begin;
          masses[i] = lanes[Index{is_within(neighbour, group.size) ? neighbour : 0} * kQuads];
          probability[i] = edge + i < end ? in.probability[clamped] : 0;
        }
        for (int i = 0; i < 4; ++i)
          for (int row = 0; row < 4; ++row) run.rows[row] += masses[i].rows[row] * probability[i];
      }
      for (int row = 0; row < 4; ++row) total.rows[row] += run.rows[row];
    }

    if (to) to[index * job.width * kQuads + x] = total;
    if (float* const out = panel.rows(step, group))
      for (int i = 0; i < 4; ++i)
        if (first_row + i < group.count)
          out[(first_row + i) * panel.row_stride + column] = total.rows[i] * panel.scale(group);
  }
};

// Takes the steps after `first_step`, whose result is in `rows`. That and `spare` hold 32 rows a group.
template <class Runner, class Poll>
void pull_walks(const Runner& runner, const Job& job, const WalkPanel& panel, int first_step, int last_step,
                float* rows, float* spare, Poll poll) {
  Quad *from = reinterpret_cast<Quad*>(spare), *to = reinterpret_cast<Quad*>(rows);
  const Index threads = Index{job.width} * kQuads;
  runner.threads(threads, job.group_count, RowsToLanes{job, rows, from});
  for (int step = first_step; step < last_step; std::swap(from, to)) {
    ++step;
    runner.threads(threads, job.group_count, PullLanes{job, panel, step, from, step < last_step ? to : nullptr});
    if (step % 64 == 0) poll();
  }
}

}  // namespace sizegen::cuda
