// What kernels.cu offers to the bindings. They are apart because nvcc takes long to read pybind11.
#pragma once

#include <optional>
#include <string>
#include <utility>

#include "cuda/bit_search.cuh"
#include "cuda/push_walks.cuh"

namespace sizegen::cuda {

using Address = std::uintptr_t;
using Stream = std::optional<std::pair<int, Address>>;  // a device and a stream on it, or none for the host

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

void poll_interrupt();  // throws after Ctrl-C; the bindings define it

std::pair<int, int> cuda_version();

// CUDA's name and words for what keeps the kernels off this device.
std::optional<std::pair<std::string, std::string>> probe(int device);

void hops(Stream stream, const Job& job, const Search& search, int unreachable, Address out, int item_size,
          Index stride);
void push(Stream stream, const Job& job, const WalkPanel& panel, int steps, int teams, double mean_degree,
          Address scratch, Address last_rows, Address short_rows, Node short_size);
void pull(Stream stream, const Job& job, const WalkPanel& panel, int first_step, int last_step, Address rows,
          Address spare);

}  // namespace sizegen::cuda
