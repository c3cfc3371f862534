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

// How one kernel likes its blocks.
struct Cutting {
  BlockShape largest, smallest;
  Index keys_per_job = 0;  // that a row should meet, if the kernel gains from that
  // Blocks that shrink for the sake of shared tiles move their features more often. This is the measured cost
  // of that, in vector instructions for each feature.
  double shrinking_cost = 0;
};

class Schedule {
 public:
  // Blocks shrink from `largest` towards `smallest` until there are enough for a large machine.
  // Where terms have tiles that heads can share, blocks also shrink until those fit the cache, if they can.
  Schedule(const Problem& problem, const Cutting& cutting);

  // More heads would save little, and their deferred sums wait together.
  static constexpr int kMostTurns = 8;

  Index jobs() const { return (blocks() + blocks_per_job_ - 1) / blocks_per_job_; }

  // Blocks with the same rows follow each other, in the order of their keys, and for each of those in the
  // order of the heads that take turns. Their lists of keys are `owner`'s.
  template <class Visit>
  void for_each_block(Index job, Deferred& owner, Visit&& visit) const {
    const Index first = job * blocks_per_job_;
    for (Index index = first; index < first + blocks_per_job_ && index < blocks(); ++index) {
      for (Block own = block(index, owner); own.turn < own.turns; ++own.turn, ++own.head) {
        own.key_head = own.head / (problem_.query.size[1] / problem_.key.size[1]);
        visit(own);
      }
    }
  }

 private:
  // Consecutive tiles of one segment, and all the keys that they visit.
  struct Strip {
    const PlannedTile* tiles;
    Index rows, keys;
    Index first_block;  // among those of its head
  };

  bool shrink(BlockShape smallest);
  void share_among_heads(const Cutting& cutting);
  void cut();
  Index blocks() const { return first_blocks_.back(); }
  Index plan_of(Index batch, Index head) const;
  Block block(Index index, Deferred& owner) const;
  void find_keys(Block& block, Deferred& owner) const;

  const Problem& problem_;
  BlockShape shape_;
  int turns_ = 1;                    // the heads of a team, which count as one in what follows
  std::vector<Strip> strips_;        // of each batch and head that has a plan of its own
  std::vector<Index> first_strips_;  // of each of those, and the end
  std::vector<Index> first_blocks_;  // of every batch and team, and the end
  Index blocks_per_job_ = 1;
};

}  // namespace sizegen::attention
