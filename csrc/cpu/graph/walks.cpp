// A walk starts as a sparse row. For a dense result, 16 of them switch together to lanes, in which a step
// costs one pass over the segment's edges, as soon as that is cheaper than following their own edges.
#include "cpu/graph/walks.h"

#include "cpu/graph/sparse_row.h"

namespace sizegen::graph {
namespace {

constexpr int kSparseGroup = 8;

// Polling reads the clock, which takes longer than a step of a short row.
class RarePolls {
 public:
  bool stopped(const SparseRow& row, Interrupt& interrupt) {
    if ((entries_ += row.size) < kEntriesBetweenPolls) return false;
    entries_ = 0;
    return interrupt.stopped();
  }

 private:
  static constexpr Index kEntriesBetweenPolls = 256;
  Index entries_ = 0;
};

struct CountWorker {
  const Job& job;
  Index k;
  double effort;
  Index* counts;
  std::atomic<Index>& skips_left;
  RowStepper stepper;
  SparseRow row;
  RarePolls polls{};

  void run(const Group& group, Interrupt& interrupt) {
    for (int i = 0; i < group.count && skips_left >= 0; ++i) {
      row.start_at(group.sources[i] - group.begin);
      const bool counted = walk(group, interrupt);
      counts[group.first_row + i] = counted ? row.size : -1;
      if (!counted) --skips_left;
    }
  }

  bool walk(const Group& group, Interrupt& interrupt) {
    const double most_work = effort * most_sparse_work(job.graph, group);
    for (Index left = k; left > 0 && row.size; --left) {
      if (stepper.work(row, group) > most_work || skips_left < 0 || polls.stopped(row, interrupt)) return false;
      stepper.step(row, group, left == 1 ? StepResult::kCount : StepResult::kColumns);
    }
    return true;
  }
};

struct SparseWorker {
  Index k;
  const Index* starts;
  Node* columns;
  float* values;
  RowStepper stepper;
  SparseRow row;
  RarePolls polls{};

  void run(const Group& group, Interrupt& interrupt) {
    for (int i = 0; i < group.count; ++i) {
      row.start_at(group.sources[i] - group.begin);
      for (Index left = k; left > 0 && row.size; --left) {
        if (polls.stopped(row, interrupt)) return;
        stepper.step(row, group, StepResult::kValues);
      }
      const Index* const start = starts + group.first_row + i;
      require(start[1] - start[0] == row.size, "starts must follow the counts of the rows");
      std::copy_n(row.columns.get(), row.size, columns + *start);
      std::copy_n(row.values.get(), row.size, values + *start);
    }
  }
};

class DenseWorker {
 public:
  DenseWorker(const Job& job, const Powers& powers, float* out, Index slot_stride, Index column_stride, Index widest)
      : job_(job),
        powers_(powers),
        out_(out),
        slot_stride_(slot_stride),
        column_stride_(column_stride),
        stepper_(job, widest),
        lanes_(job.memory, row_stride(widest) * kWalkLanes),
        spare_(job.memory, row_stride(widest) * kWalkLanes) {
    for (int i = 0; i < kWalkLanes; ++i) rows_.emplace_back(job.memory, most_listed(widest) + 1);
  }

  void run(const Group& group, Interrupt& interrupt) {
    for (int i = 0; i < group.count; ++i) rows_[i].start_at(group.sources[i] - group.begin);
    bool listed = true;
    for (Index step = 0, last = powers_.last(); !interrupt.stopped(); ++step) {
      if (listed && powers_.wants(step)) scatter_rows(group);
      powers_.for_each_slot(step, [&](Index slot) {
        job_.simd.store_lanes(lanes_.get(), group.end - group.begin, group.count, powers_.scale(group),
                              out_ + slot * slot_stride_ + group.first_row, column_stride_);
      });
      if (step == last) break;
      if (listed) {
        listed = step_rows(group, step + 1 == last, interrupt);
      } else {
        step_lanes(group, interrupt);
      }
    }
  }

 private:
  // An odd number of cache lines, so that the 16 rows fall in different cache sets.
  static Index row_stride(Index columns) { return ((columns + 15) / 16 | 1) * 16; }
  static Index most_listed(Index columns) { return columns / 4; }

  // Returns whether the walks are still lists; if not, they are in lanes_.
  bool step_rows(const Group& group, bool is_last, Interrupt& interrupt) {
    const Index size = group.end - group.begin, stride = row_stride(size);
    Index work = 0, most_work = 0;
    for (int i = 0; i < group.count; ++i) {
      const Index edges = stepper_.work(rows_[i], group);
      work += edges;
      most_work = std::max(most_work, edges);
    }
    if (most_work <= most_listed(size) && (!is_last || work < size)) {
      for (int i = 0; i < group.count; ++i) stepper_.step(rows_[i], group, StepResult::kValues);
      return true;
    }
    if (work + group.count * size / 2 < lane_step_cost(job_.graph, group)) {
      for (int i = 0; i < kWalkLanes; ++i) {
        float* const dense = spare_.get() + i * stride;
        if (i < group.count) stepper_.step_to_dense(rows_[i], group, dense);
        std::fill(dense + (i < group.count ? size : 0), dense + stride, 0.0f);
      }
      job_.simd.rows_to_lanes(spare_.get(), stride, size, lanes_.get());
    } else {
      scatter_rows(group);
      step_lanes(group, interrupt);
    }
    return false;
  }

  void scatter_rows(const Group& group) {
    std::fill_n(lanes_.get(), Index{group.end - group.begin} * kWalkLanes, 0.0f);
    for (int i = 0; i < group.count; ++i)
      for (Node j = 0; j < rows_[i].size; ++j) lanes_[Index{rows_[i].columns[j]} * kWalkLanes + i] = rows_[i].values[j];
  }

  void step_lanes(const Group& group, Interrupt& interrupt) {
    constexpr Index kNodesBetweenPolls = 4096;
    for (Index first = group.begin; first < group.end; first += kNodesBetweenPolls) {
      if (first > group.begin && interrupt.stopped()) return;
      const Index last = std::min<Index>(first + kNodesBetweenPolls, group.end);
      job_.simd.pull_lanes(job_.graph.in, group.begin, first, last, lanes_.get(), spare_.get());
    }
    std::swap(lanes_, spare_);
  }

  const Job& job_;
  const Powers& powers_;
  float* const out_;
  const Index slot_stride_, column_stride_;
  RowStepper stepper_;
  std::vector<SparseRow> rows_;
  Scratch<float> lanes_, spare_;
};

}  // namespace

bool count_walks(const Job& job, Index k, double effort, Index most_skipped, Index* counts) {
  std::atomic<Index> skips_left{most_skipped};
  job.for_each_group(kSparseGroup, [&](Node widest) {
    return CountWorker{job, k, effort, counts, skips_left, RowStepper(job, widest), SparseRow(job.memory, widest)};
  });
  return skips_left >= 0;
}

void sparse_walks(const Job& job, Index k, const Index* starts, Node* columns, float* values) {
  job.for_each_group(kSparseGroup, [&](Node widest) {
    return SparseWorker{k, starts, columns, values, RowStepper(job, widest), SparseRow(job.memory, widest)};
  });
}

void dense_walks(const Job& job, const Powers& powers, float* out, Index slot_stride, Index column_stride) {
  job.for_each_group(kWalkLanes,
                     [&](Node widest) { return DenseWorker(job, powers, out, slot_stride, column_stride, widest); });
}

}  // namespace sizegen::graph
