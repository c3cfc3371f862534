// Sparse walks in the order in which attention reads them: one list for each tile of 64 rows and 64 columns.
#pragma once

#include "cpu/graph/walks.h"

namespace sizegen::graph {

// The layout is that of `_TiledWalks` in sizegen/rpe/_random_walk.py.
struct TiledWalks {
  Index* places;
  Index* starts;
  Index bands, band_stride;  // starts is (steps, bands, band_stride)
  std::uint64_t* entries;    // a cell in the low half, and a float32 in the high one
  Index capacity;
};

// Returns the number of entries, or -1, early, if they do not fit or dense_walks would be faster.
Index tiled_walks(const Job& job, const Powers& powers, const TiledWalks& result);

}  // namespace sizegen::graph
