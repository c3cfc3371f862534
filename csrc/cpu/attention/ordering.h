// The k-d order of points, as sizegen/_attention/skipping/orders.py defines it.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "problem.h"

namespace sizegen::attention {

// `points` is float32 (samples, n, c), with c at most 7, and `order` is contiguous (samples, n). Each run of
// points between two `bounds` is ordered by itself. Call it with the GIL held.
void order_points(const Array& points, const std::vector<Index>& bounds, Id* order, ThreadPool pool);

}  // namespace sizegen::attention
