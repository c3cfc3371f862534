// What each instruction set provides: the work on one block.
#pragma once

#include "problem.h"
#include "workspace.h"

namespace sizegen::attention {

// A partial is the softmax of a block's rows over some of their keys. For each tile of rows it holds
// kPartialStatistics + Ev lines of kTileRows floats: the shift (see softmax.h), the sum of the weights
// relative to it, and the sum of the values under those weights.
constexpr int kPartialStatistics = 2;

// Takes the block's keys into a partial, which it clears first if it `is_new`.
using Attend = void(const Problem&, const Block&, Workspace, float* partial, bool is_new);
using Merge = void(const Problem&, const Block&, float* partial, const float* more_keys);
// Turns a partial over all keys into the problem's outputs, and destroys it.
using Finish = void(const Problem&, const Block&, Workspace, float* partial);
using AddSums = void(const Problem&, const Block&, Workspace);
// Writes the block's keys that are visible to one of its rows, in order, and returns their number.
using Sift = Index(const Problem&, const Block&, Workspace, Id* kept);

struct Kernels {
  Attend* attend;
  Merge* merge;
  Finish* finish;
  AddSums* pool_by_key_weights;  // needs a block with all the keys of its rows
  AddSums* differentiate;
  Sift* sift;  // needs a block of one tile of rows
};

}  // namespace sizegen::attention
