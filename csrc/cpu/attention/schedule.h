// Joins the plan's tiles into blocks, and runs of blocks into jobs. The cuts depend on the plan alone,
// never on the number of threads, so neither do the results.
#pragma once

#include <vector>

#include "problem.h"

namespace sizegen::attention {

struct BlockShape {
  Index rows, keys;
};

class Schedule {
 public:
  // Blocks shrink from `largest` towards `smallest` until there are enough for a large machine.
  Schedule(const Problem& problem, BlockShape largest, BlockShape smallest);

  Index jobs() const { return (blocks() + blocks_per_job_ - 1) / blocks_per_job_; }

  // Blocks with the same rows follow each other, in the order of their keys.
  template <class Visit>
  void for_each_block(Index job, Visit&& visit) const {
    const Index first = job * blocks_per_job_;
    for (Index index = first; index < first + blocks_per_job_ && index < blocks(); ++index)
      visit(block(index));
  }

 private:
  // Consecutive tiles of one segment, and all the keys that they visit.
  struct Strip {
    const PlannedTile* tiles;
    Index rows, keys;
    Index first_block;
  };

  void cut();
  Index blocks() const { return problem_.query.size[0] * problem_.query.size[1] * blocks_per_head_; }
  Block block(Index index) const;

  const Problem& problem_;
  BlockShape shape_;
  std::vector<Strip> strips_;  // of one head
  Index blocks_per_head_ = 0;
  Index blocks_per_job_ = 1;
};

}  // namespace sizegen::attention
