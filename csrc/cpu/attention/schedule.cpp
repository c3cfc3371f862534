#include "schedule.h"

#include <algorithm>

namespace sizegen::attention {
namespace {

constexpr Index kEnoughBlocks = 64;
// About 50 us of work, beside which handing a job out and committing it cost little.
constexpr double kPairsPerJob = 1 << 15;
// What a block costs to set up, and the fewest rows that it pays for.
constexpr Index kSetupPairs = 512;
constexpr Index kFewestRows = 16;

}  // namespace

Schedule::Schedule(const Problem& problem, BlockShape largest, BlockShape smallest)
    : problem_(problem), shape_(largest) {
  for (cut(); blocks() < kEnoughBlocks; cut()) {
    const bool fewer_rows = shape_.rows > smallest.rows, fewer_keys = shape_.keys > smallest.keys;
    if (!fewer_rows && !fewer_keys) break;
    if (fewer_rows && shape_.rows * smallest.keys >= shape_.keys * smallest.rows) {
      shape_.rows /= 2;
    } else {
      shape_.keys /= 2;
    }
  }
  double pairs = static_cast<double>(kSetupPairs * blocks_per_head_);
  for (const Strip& strip : strips_)
    pairs += static_cast<double>(std::max(strip.rows, kFewestRows) * strip.keys);
  if (pairs > 0) blocks_per_job_ = std::max<Index>(1, kPairsPerJob * blocks_per_head_ / pairs);
}

void Schedule::cut() {
  strips_.clear();
  blocks_per_head_ = 0;
  const PlannedTile* const end = problem_.plan + problem_.planned_tiles;
  for (const PlannedTile *first = problem_.plan, *next = first; first != end; first = next) {
    Strip strip{first, 0, 0, blocks_per_head_};
    for (; next != end && next->segment == first->segment && strip.rows < shape_.rows; ++next) {
      strip.rows = next->row_stop - first->row;
      strip.keys = std::max(strip.keys, next->key_stop - first->key);
    }
    strips_.push_back(strip);
    blocks_per_head_ += (strip.keys + shape_.keys - 1) / shape_.keys;
  }
}

Block Schedule::block(Index index) const {
  const Index heads = problem_.query.size[1];
  const Index batch_and_head = index / blocks_per_head_, in_head = index % blocks_per_head_;
  const auto starts_later = [](Index block, const Strip& strip) { return block < strip.first_block; };
  const Strip& strip = *std::prev(std::upper_bound(strips_.begin(), strips_.end(), in_head, starts_later));

  Block block;
  block.batch = batch_and_head / heads;
  block.head = batch_and_head % heads;
  block.key_head = block.head / (heads / problem_.key.size[1]);
  block.group = block.batch + strip.tiles->segment;  // one of them is 0
  block.tiles = strip.tiles;
  block.row = strip.tiles->row;
  block.rows = strip.rows;
  const Index earlier_keys = (in_head - strip.first_block) * shape_.keys;
  block.key = strip.tiles->key + earlier_keys;
  block.keys = std::min(shape_.keys, strip.keys - earlier_keys);
  block.column = block.key - strip.tiles->origin;
  block.opens = earlier_keys == 0;
  block.closes = earlier_keys + block.keys == strip.keys;
  return block;
}

}  // namespace sizegen::attention
