#include "schedule.h"

#include <unistd.h>

#include <algorithm>
#include <numeric>

namespace sizegen::attention {
namespace {

constexpr Index kEnoughBlocks = 64;
// About 20 us of multiply-adds, beside which handing a job out and committing it cost little. The rest of a
// pair's work counts as so many features.
constexpr double kWorkPerJob = 1 << 20, kPairFeatures = 32;
// What a block costs to set up, and the fewest rows that it pays for.
constexpr Index kSetupPairs = 512;
constexpr Index kFewestRows = 16;

constexpr Index kSharedTileCost = 3;  // of reading one, in vector instructions

constexpr Index kScatteredCost = 64;  // of losing the pages of reordered tokens to other heads
constexpr Index kScatteredJobs = 16;  // how many jobs of reordered tokens are joined

// What the shared tiles of a block may take.
Index memo_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index cache = sysconf(_SC_LEVEL2_CACHE_SIZE);
  if (cache > 0) return cache / 2;
#endif
  return 512 << 10;
}

const Id* ids_of(const Array& order, Index batch) {
  return order.data ? reinterpret_cast<const Id*>(order.data) + batch * order.stride[2] : nullptr;
}

// Consecutive tokens are read in place, and take the terms' faster ways.
void set_tokens(const Id* ids, Index count, Index& first, const Id*& list) {
  const bool consecutive =
      std::adjacent_find(ids, ids + count, [](Id a, Id b) { return b != a + 1; }) == ids + count;
  first = consecutive && count > 0 ? ids[0] : 0;
  list = consecutive ? nullptr : ids;
}

}  // namespace

Schedule::Schedule(const Problem& problem, const Cutting& cutting)
    : problem_(problem), shape_(cutting.largest) {
  share_among_heads(cutting);
  // A team of four has most of the gain, and short blocks lose more than that.
  for (cut(); blocks() < kEnoughBlocks; cut()) {
    if (turns_ <= 4 && shrink(cutting.smallest)) continue;
    if (turns_ == 1) break;
    turns_ = (turns_ + 1) / 2;
  }
  double pairs = static_cast<double>(kSetupPairs * blocks());
  const double uses = static_cast<double>(first_blocks_.size() - 1) / (first_strips_.size() - 1);
  for (const Strip& strip : strips_) pairs += uses * std::max(strip.rows, kFewestRows) * strip.keys;
  const double work = pairs * turns_ * (problem.query.size[3] + problem.value.size[3] + kPairFeatures);
  if (work > 0) blocks_per_job_ = std::max<Index>(1, kWorkPerJob * blocks() / work);
  // Longer jobs, while there are enough. Neighbouring tiles of reordered tokens read mostly the same keys.
  const Index wanted = problem.plan.row_order.data ? kScatteredJobs * blocks_per_job_
                       : turns_ > 1                ? cutting.keys_per_job / shape_.keys
                                                   : 0;
  blocks_per_job_ = std::max(blocks_per_job_, std::min(wanted, blocks() / kEnoughBlocks));
}

bool Schedule::shrink(BlockShape smallest) {
  const bool fewer_rows = shape_.rows > smallest.rows, fewer_keys = shape_.keys > smallest.keys;
  if (fewer_rows && (!fewer_keys || shape_.rows * smallest.keys >= shape_.keys * smallest.rows)) {
    shape_.rows /= 2;
  } else if (fewer_keys) {
    shape_.keys /= 2;
  }
  return fewer_rows || fewer_keys;
}

void Schedule::share_among_heads(const Cutting& cutting) {
  const BlockShape smallest = cutting.smallest;
  const Index heads = problem_.query.size[1];
  if (heads <= 1 || problem_.plan.tiles.size[1] > 1) return;
  Index tiles = 0, saving = 0;
  for (const TermInputs* term = problem_.terms; term != problem_.terms + problem_.term_count; ++term) {
    const Sharing own = term->kind->sharing ? term->kind->sharing(*term) : Sharing{};
    tiles += own.tiles, saving += own.instructions - kSharedTileCost * own.tiles;
  }
  if (tiles == 0) return;
  // Reordered tokens lie on a page each, and the next tile of the same head reads most of them again.
  if (problem_.plan.row_order.data && saving < kScatteredCost) return;

  cut();
  BlockShape largest{};
  for (const Strip& strip : strips_)
    largest = {std::max(largest.rows, strip.rows), std::max(largest.keys, strip.keys)};
  const auto overflows = [&](BlockShape shape, Index caches) {
    const Index pairs = std::min(shape.rows, largest.rows) * std::min(shape.keys, largest.keys);
    return tiles * pairs * Index{sizeof(float)} > caches * memo_bytes();
  };
  const Index features = problem_.query.size[3] + problem_.value.size[3];
  if (overflows(smallest, 4) || (overflows(shape_, 1) && saving < cutting.shrinking_cost * features)) return;

  const Index teams = (heads + kMostTurns - 1) / kMostTurns;
  turns_ = static_cast<int>((heads + teams - 1) / teams);
  while (overflows(shape_, 1)) {
    if (shape_.keys > std::max(smallest.keys, shape_.rows)) {
      shape_.keys /= 2;
    } else if (!shrink(smallest)) {
      break;
    }
  }
}

void Schedule::cut() {
  const Plan& plan = problem_.plan;
  // Tiles can share a block if their places mean the same keys. Those of a list are each tile's own.
  const auto joins = [&](const PlannedTile& first, const PlannedTile& next) {
    if (next.segment != first.segment) return false;
    if (!plan.key_order.data && !plan.visits.data) return true;
    return plan.visits.data && next.first_visit == first.first_visit && next.key_stop == first.key_stop;
  };
  const auto blocks_of = [&](const Strip& strip) {
    return std::max<Index>(1,
                           (strip.keys + shape_.keys - 1) / shape_.keys);  // rows with no key are written too
  };

  strips_.clear();
  first_strips_.assign(1, 0);
  const auto* first = reinterpret_cast<const PlannedTile*>(plan.tiles.data);
  for (Index own = 0; own < plan.tiles.size[0] * plan.tiles.size[1]; ++own) {
    Index blocks = 0;
    for (const PlannedTile *const end = first + plan.tiles.size[2], *next = first; first != end;
         first = next) {
      Strip strip{first, 0, 0, blocks};
      do {
        strip.rows = next->row_stop - first->row;
        strip.keys = std::max(strip.keys, next->key_stop - first->key);
      } while (++next != end && joins(*first, *next) && strip.rows < shape_.rows);
      strips_.push_back(strip);
      blocks += blocks_of(strip);
    }
    first_strips_.push_back(strips_.size());
  }

  first_blocks_.assign(1, 0);
  for (Index batch = 0; batch < problem_.query.size[0] && !strips_.empty(); ++batch) {
    for (Index head = 0; head < problem_.query.size[1]; head += turns_) {
      const Strip& last = strips_[first_strips_[plan_of(batch, head) + 1] - 1];
      first_blocks_.push_back(first_blocks_.back() + last.first_block + blocks_of(last));
    }
  }
}

Index Schedule::plan_of(Index batch, Index head) const {
  const Index* const size = problem_.plan.tiles.size;
  return (size[0] == 1 ? 0 : batch) * size[1] + (size[1] == 1 ? 0 : head);
}

Block Schedule::block(Index index, Deferred& owner) const {
  const Index heads = problem_.query.size[1], teams = (heads + turns_ - 1) / turns_;
  const auto first_block = std::prev(std::upper_bound(first_blocks_.begin(), first_blocks_.end(), index));
  const Index batch_and_team = first_block - first_blocks_.begin(), in_head = index - *first_block;

  Block block{};
  block.batch = batch_and_team / teams;
  block.head = batch_and_team % teams * turns_;
  block.turns = static_cast<int>(std::min<Index>(turns_, heads - block.head));
  const Index* const own = &first_strips_[plan_of(block.batch, block.head)];
  const auto starts_later = [](Index block, const Strip& strip) { return block < strip.first_block; };
  const Strip& strip =
      std::upper_bound(strips_.data() + own[0], strips_.data() + own[1], in_head, starts_later)[-1];

  block.group = block.batch + strip.tiles->segment;  // one of them is 0
  block.tiles = strip.tiles;
  block.row = strip.tiles->row;
  block.rows = strip.rows;
  if (const Id* order = ids_of(problem_.plan.row_order, block.batch))
    set_tokens(order + block.row, block.rows, block.row, block.row_ids);
  const Index earlier_keys = (in_head - strip.first_block) * shape_.keys;
  block.place = strip.tiles->key + earlier_keys;
  block.keys = std::min(shape_.keys, strip.keys - earlier_keys);
  find_keys(block, owner);
  block.column = block.key - strip.tiles->origin;
  block.opens = earlier_keys == 0;
  block.closes = earlier_keys + block.keys == strip.keys;
  return block;
}

void Schedule::find_keys(Block& block, Deferred& owner) const {
  const Plan& plan = problem_.plan;
  const Id* const order = ids_of(plan.key_order, block.batch);
  block.key = block.place;
  if (!plan.visits.data) {
    if (order) set_tokens(order + block.place, block.keys, block.key, block.key_ids);
    return;
  }
  const Id* const visits = ids_of(plan.visits, 0) + block.tiles->first_visit;
  Id* const ids = owner.ids(block.keys);
  for (Index done = 0, count; done < block.keys; done += count) {
    const Index place = block.place + done, first = visits[place / plan.width] + place % plan.width;
    count = std::min(block.keys - done, plan.width - place % plan.width);
    order ? void(std::copy_n(order + first, count, ids + done))
          : std::iota(ids + done, ids + done + count, first);
  }
  set_tokens(ids, block.keys, block.key, block.key_ids);
}

}  // namespace sizegen::attention
