#include "passes.h"

#include <algorithm>
#include <deque>
#include <vector>

#include "ordered.h"
#include "schedule.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace sizegen::attention {
namespace {

// Rows share the cost of converting a block's keys, and keys share that of converting its rows. The
// backward pass also commits a gradient for each row and key, so it avoids narrow blocks.
constexpr Cutting kForward{{1024, 1024}, {kTileRows, 512}, 2048, 0.15};
constexpr Cutting kBackward{{1024, 1024}, {128, 256}, 0, 0.75};

// Whole rows take 256 bytes a key on each thread, up to 32 MB. Passing that through the slower caches pays
// only as far as the product that it saves is wide.
constexpr Index kMostKeysInWholeRows = 1 << 17, kWholeRowKeysPerFeature = 1 << 11;
constexpr Cutting kWholeRows{{512, kMostKeysInWholeRows}, {256, kMostKeysInWholeRows}};
constexpr Index kFewestWholeRows = 4096;
constexpr Index kFewestFeaturesToSkip = 8;

constexpr Cutting kSifting{{kTileRows, 2048}, {kTileRows, 2048}};

constexpr Index kBlocksPerRun = 16;

// Weights far below a row's largest are denormal, and arithmetic on those can be 100 times slower.
class FlushDenormals {
 public:
  FlushDenormals() : saved_(read()) { write(saved_ | kFlushBits); }
  ~FlushDenormals() { write(saved_); }

 private:
#if defined(__x86_64__)
  static constexpr std::uint64_t kFlushBits = 0x8040;
  static std::uint64_t read() { return _mm_getcsr(); }
  static void write(std::uint64_t bits) { _mm_setcsr(static_cast<unsigned>(bits)); }
#elif defined(__aarch64__)
  static constexpr std::uint64_t kFlushBits = 1 << 24;
  static std::uint64_t read() {
    std::uint64_t bits;
    asm volatile("mrs %0, fpcr" : "=r"(bits));
    return bits;
  }
  static void write(std::uint64_t bits) { asm volatile("msr fpcr, %0" : : "r"(bits)); }
#else
  static constexpr std::uint64_t kFlushBits = 0;
  static std::uint64_t read() { return 0; }
  static void write(std::uint64_t) {}
#endif
  const std::uint64_t saved_;
};

// Stands in, in double precision, for a small float32 array that very many pairs add into.
class DoubleTotals {
 public:
  explicit DoubleTotals(Array& array, const TermKind& kind = {}) : original_(array), kind_(kind) {
    if (!array.data) return;
    array.size[3] *= kind.sums_per_parameter;
    Index count = 1;
    for (int axis = 3; axis >= 0; --axis) {
      array.stride[axis] = array.size[axis] == 1 ? 0 : count;
      count *= array.size[axis];
    }
    totals_.resize(count);
    array.data = reinterpret_cast<char*>(totals_.data());
    array.dtype = Dtype::kFloat64;
    array.element_bytes = sizeof(double);
  }

  void add_to_original() const {
    const Index width = kind_.sums_per_parameter * original_.size[3];
    for (std::size_t first = 0; first < totals_.size(); first += width) {
      float* row = reinterpret_cast<float*>(original_.data);
      Index rest = first / width;
      for (int axis = 2; axis >= 0; rest /= original_.size[axis--])
        row += rest % original_.size[axis] * original_.stride[axis];
      for (Index column = 0; column < original_.size[3]; ++column) {
        const double* sums = &totals_[first + column * kind_.sums_per_parameter];
        row[column * original_.stride[3]] += kind_.total ? kind_.total(sums) : *sums;
      }
    }
  }

 private:
  const Array original_;
  const TermKind kind_;
  std::vector<double> totals_;
};

Index partial_size(const Problem& problem, const Block& block) {
  const Index tiles = (block.rows + kTileRows - 1) / kTileRows;
  return tiles * (kPartialStatistics + problem.value.size[3]) * kTileRows;
}

// One thread's.
struct Scratch {
  Arena arena;
  Memo memo;

  Workspace for_next_block(Deferred& deferred) {
    arena.reset();
    memo.rewind();
    return {arena, deferred, memo};
  }
};

struct ForwardResults {
  Deferred deferred;
  Arena partials;
  std::vector<std::pair<Block, const float*>> unmerged;
};

// For kernels whose only results are deferred sums.
void sum_blocks(const Problem& problem, const Schedule& schedule, AddSums* kernel, ThreadPool pool) {
  const auto compute = [&](Index job, Scratch& scratch, Deferred& deferred) {
    const FlushDenormals flush;
    schedule.for_each_block(
        job, deferred, [&](const Block& block) { kernel(problem, block, scratch.for_next_block(deferred)); });
  };
  const auto commit = [](Scratch&, Deferred& deferred) { deferred.commit(); };
  ordered_parallel_for<Scratch, Deferred>(pool, schedule.jobs(), compute, commit);
}

bool rows_start_at_their_origins(const Plan& plan) {
  const auto* const tiles = reinterpret_cast<const PlannedTile*>(plan.tiles.data);
  const auto starts_there = [](const PlannedTile& tile) {
    return tile.key == tile.origin && tile.key_stop > tile.key;
  };
  return !plan.key_order.data && !plan.visits.data &&
         std::all_of(tiles, tiles + plan.tiles.size[2], starts_there);
}

// Blocks of whole rows are large, so there must be enough rows to occupy the threads.
bool pools_by_key_weights(const Problem& problem) {
  const Index* shape = problem.query.size;
  const Index features = problem.value.size[3];
  return !problem.output.data && features >= kFewestFeaturesToSkip &&
         shape[0] * shape[1] * shape[2] >= kFewestWholeRows &&
         problem.key.size[2] <= std::min(kMostKeysInWholeRows, features * kWholeRowKeysPerFeature) &&
         rows_start_at_their_origins(problem.plan);
}

void attend_and_merge(const Problem& problem, const Kernels& kernels, ThreadPool pool) {
  const Schedule schedule(problem, kForward);

  const auto compute = [&](Index job, Scratch& scratch, ForwardResults& results) {
    const FlushDenormals flush;
    // Each head's partial goes on through the job's blocks of the same rows.
    std::pair<Block, float*> open[Schedule::kMostTurns] = {};
    schedule.for_each_block(job, results.deferred, [&](const Block& block) {
      const Workspace workspace = scratch.for_next_block(results.deferred);
      auto& [joined, partial] = open[block.turn];
      const bool is_new = !partial;
      if (is_new) {
        joined = block;
        partial = (block.opens && block.closes ? scratch.arena : results.partials)
                      .floats(partial_size(problem, block));
      }
      kernels.attend(problem, block, workspace, partial, is_new);
      if (!(joined.closes = block.closes)) return;
      joined.opens ? kernels.finish(problem, block, workspace, partial)
                   : results.unmerged.push_back(open[block.turn]);
      partial = nullptr;
    });
    for (const auto& unfinished : open)
      if (unfinished.second) results.unmerged.push_back(unfinished);
  };

  // Blocks are merged in runs, and then the runs, so that rounding grows more slowly with their number.
  struct Merging {
    std::vector<float> run, merged;
    Index place = 0;
  };
  Merging heads[Schedule::kMostTurns];
  const auto commit = [&](Scratch& scratch, ForwardResults& results) {
    const FlushDenormals flush;
    for (const auto& [block, partial] : results.unmerged) {
      auto& [run, merged, place] = heads[block.turn];
      place = block.opens ? 0 : place + 1;
      if (place % kBlocksPerRun == 0) {
        run.assign(partial, partial + partial_size(problem, block));
      } else {
        kernels.merge(problem, block, run.data(), partial);
      }
      if (block.closes || (place + 1) % kBlocksPerRun == 0)
        place < kBlocksPerRun ? merged.swap(run) : kernels.merge(problem, block, merged.data(), run.data());
      if (block.closes)
        kernels.finish(problem, block, scratch.for_next_block(results.deferred), merged.data());
    }
    results.deferred.commit();
    results.unmerged.clear();
    results.partials.reset();
  };

  ordered_parallel_for<Scratch, ForwardResults>(pool, schedule.jobs(), compute, commit);
}

}  // namespace

void run_forward(Problem problem, const Kernels& kernels, ThreadPool pool) {
  const DoubleTotals pooled(problem.pooled);
  if (pools_by_key_weights(problem)) {
    const Schedule schedule(problem, kWholeRows);
    sum_blocks(problem, schedule, kernels.pool_by_key_weights, pool);
  } else {
    attend_and_merge(problem, kernels, pool);
  }
  pooled.add_to_original();
}

void run_backward(Problem problem, const Kernels& kernels, ThreadPool pool) {
  std::deque<DoubleTotals> parameters;
  for (TermInputs* term = problem.terms; term != problem.terms + problem.term_count; ++term)
    for (Operand* operand = term->operands; operand != term->operands + term->operand_count; ++operand)
      if (operand->per_head) parameters.emplace_back(operand->gradient, *term->kind);
  sum_blocks(problem, Schedule(problem, kBackward), kernels.differentiate, pool);
  for (const DoubleTotals& totals : parameters) totals.add_to_original();
}

Sifted run_sift(const Problem& problem, const Kernels& kernels, ThreadPool pool) {
  struct Results {
    Deferred deferred;
    Sifted sifted;
  };
  const Schedule schedule(problem, kSifting);
  const auto compute = [&](Index job, Scratch& scratch, Results& results) {
    const FlushDenormals flush;
    auto& [keys, stops] = results.sifted;
    schedule.for_each_block(job, results.deferred, [&](const Block& block) {
      const Index before = keys.size();
      keys.resize(before + block.keys);
      if (block.keys)
        keys.resize(before +
                    kernels.sift(problem, block, scratch.for_next_block(results.deferred), &keys[before]));
      if (block.closes) stops.push_back(keys.size());
    });
  };
  Sifted all;
  const auto commit = [&](Scratch&, Results& results) {
    auto& [keys, stops] = results.sifted;
    for (const Index stop : stops) all.stops.push_back(all.keys.size() + stop);
    all.keys.insert(all.keys.end(), keys.begin(), keys.end());
    keys.clear();
    stops.clear();
    results.deferred.commit();
  };
  ordered_parallel_for<Scratch, Results>(pool, schedule.jobs(), compute, commit);
  return all;
}

}  // namespace sizegen::attention
