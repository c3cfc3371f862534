// The forward and backward passes: each runs a kernel on every block, in parallel, and combines the
// results in a fixed order. Call them with the GIL held.
#pragma once

#include <vector>

#include "cpu/parallel.h"
#include "kernels.h"

namespace sizegen::attention {

void run_forward(Problem problem, const Kernels& kernels, ThreadPool pool);
void run_backward(Problem problem, const Kernels& kernels, ThreadPool pool);

// The keys that each tile of rows can see, among those that it visits. Tiles follow the plan's order.
struct Sifted {
  std::vector<Id> keys;
  std::vector<Index> stops;
};
Sifted run_sift(const Problem& problem, const Kernels& kernels, ThreadPool pool);

}  // namespace sizegen::attention
