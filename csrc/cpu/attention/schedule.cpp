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
  const Index rows = problem_.query.size[2];
  const Array& segments = problem_.segments;
  if (!segments.data) return cut_segment(0, 0, rows, 0, problem_.key.size[2]);
  const Index* bounds = reinterpret_cast<const Index*>(segments.data);
  for (Index segment = 0; segment + 1 < segments.size[3]; ++segment) {
    const Index start = bounds[segment * segments.stride[3]],
                end = bounds[(segment + 1) * segments.stride[3]];
    cut_segment(segment, std::max<Index>(start - problem_.first_row, 0),
                std::min(end - problem_.first_row, rows), start, end);
  }
}

void Schedule::cut_segment(Index segment, Index row, Index row_end, Index key, Index key_end) {
  for (; row < row_end; row += shape_.rows) {
    const Index rows = std::min(shape_.rows, row_end - row);
    const Index keys = (problem_.causal ? std::min(key_end, problem_.first_row + row + rows) : key_end) - key;
    strips_.push_back({segment, row, rows, key, keys, blocks_per_head_});
    blocks_per_head_ += (keys + shape_.keys - 1) / shape_.keys;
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
  block.group = problem_.segments.data ? strip.segment : block.batch;
  block.row = strip.row;
  block.rows = strip.rows;
  block.column = (in_head - strip.first_block) * shape_.keys;
  block.key = strip.key + block.column;
  block.keys = std::min(shape_.keys, strip.keys - block.column);
  block.opens = block.column == 0;
  block.closes = block.column + block.keys == strip.keys;
  return block;
}

}  // namespace sizegen::attention
