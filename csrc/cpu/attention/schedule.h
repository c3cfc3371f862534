// Joins the plan's tiles into blocks, and runs of blocks into jobs. The cuts depend on the plan alone,
// never on the number of threads, so neither do the results.
#pragma once

#include <vector>

#include "problem.h"
#include "workspace.h"

namespace sizegen::attention {

struct BlockShape {
  Index rows, keys;
};

class Schedule {
 public:
  // Blocks shrink from `largest` towards `smallest` until there are enough for a large machine.
  Schedule(const Problem& problem, BlockShape largest, BlockShape smallest);

  Index jobs() const { return (blocks() + blocks_per_job_ - 1) / blocks_per_job_; }

  // Blocks with the same rows follow each other, in the order of their keys. Their lists of keys are
  // `owner`'s.
  template <class Visit>
  void for_each_block(Index job, Deferred& owner, Visit&& visit) const {
    const Index first = job * blocks_per_job_;
    for (Index index = first; index < first + blocks_per_job_ && index < blocks(); ++index)
      visit(block(index, owner));
  }

 private:
  // Consecutive tiles of one segment, and all the keys that they visit.
  struct Strip {
    const PlannedTile* tiles;
    Index rows, keys;
    Index first_block;  // among those of its head
  };

  void cut();
  Index blocks() const { return first_blocks_.back(); }
  Index plan_of(Index batch, Index head) const;
  Block block(Index index, Deferred& owner) const;
  void find_keys(Block& block, Deferred& owner) const;

  const Problem& problem_;
  BlockShape shape_;
  std::vector<Strip> strips_;        // of each batch and head that has a plan of its own
  std::vector<Index> first_strips_;  // of each of those, and the end
  std::vector<Index> first_blocks_;  // of every batch and head, and the end
  Index blocks_per_job_ = 1;
};

}  // namespace sizegen::attention
