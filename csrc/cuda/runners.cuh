// Kernels are function objects, run by a Device or, to test the same source without a GPU, by the Host.
//
//   runner.threads(width, height, kernel)          calls kernel(x, y) for independent threads
//   runner.teams(count, size, bytes, kernel)       calls kernel(team) for thread blocks with shared memory
#pragma once

#include <cuda_runtime.h>

#include <cstring>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/anywhere.cuh"

namespace sizegen::cuda {

constexpr int kBlockSize = 256;
constexpr int kMaxTeamSize = 512;

template <class Kernel>
__global__ void __launch_bounds__(kBlockSize) run_threads(Index width, Index first_y, const Kernel kernel) {
  const Index x = Index{blockIdx.x} * kBlockSize + threadIdx.x;
  if (x < width) kernel(x, first_y + blockIdx.y);
}

template <class Kernel>
__global__ void __launch_bounds__(kMaxTeamSize, 2) run_teams(const Kernel kernel) {
  extern __shared__ uint4 shared[];
  kernel(Team{int(blockIdx.x), int(gridDim.x), int(blockDim.x), shared});
}

inline void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA failed to ") + action + ": " + cudaGetErrorString(status));
}

// The caller has made `device` current in torch, and restores the previous one.
class Device {
 public:
  Device(int device, std::uintptr_t stream) : stream_(reinterpret_cast<cudaStream_t>(stream)) {
    check(cudaSetDevice(device), "select the device");
  }

  template <class Kernel>
  void threads(Index width, Index height, const Kernel& kernel) const {
    constexpr Index kMaxGridHeight = 65535;
    for (Index y = 0; y < height; y += kMaxGridHeight) {
      const dim3 grid((width + kBlockSize - 1) / kBlockSize, std::min(height - y, kMaxGridHeight));
      run_threads<<<grid, kBlockSize, 0, stream_>>>(width, y, kernel);
      check(cudaGetLastError(), "launch a graph kernel");
    }
  }

  template <class Kernel>
  void teams(int count, int size, int bytes, const Kernel& kernel) const {
    check(cudaFuncSetAttribute(run_teams<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize, Kernel::kMaxSharedBytes),
          "reserve shared memory");
    run_teams<<<count, size, bytes, stream_>>>(kernel);
    check(cudaGetLastError(), "launch a graph kernel");
  }

  void zero(void* address, Index bytes) const { check(cudaMemsetAsync(address, 0, bytes, stream_), "clear memory"); }

  // Waits for the stream.
  int read(const int* address) const {
    int value;
    check(cudaMemcpyAsync(&value, address, sizeof value, cudaMemcpyDeviceToHost, stream_), "read a result");
    check(cudaStreamSynchronize(stream_), "finish a graph kernel");
    return value;
  }

 private:
  cudaStream_t stream_;
};

struct Host {
  template <class Kernel>
  void threads(Index width, Index height, const Kernel& kernel) const {
    for (Index y = 0; y < height; ++y)
      for (Index x = 0; x < width; ++x) kernel(x, y);
  }

  template <class Kernel>
  void teams(int count, int size, int bytes, const Kernel& kernel) const {
    for (int index = 0; index < count; ++index) {
      std::vector<uint4> shared(bytes / sizeof(uint4) + 1, uint4{~0u, ~0u, ~0u, ~0u});  // undefined on a device
      kernel(Team{index, count, size, shared.data()});
    }
  }

  void zero(void* address, Index bytes) const { std::memset(address, 0, bytes); }
  int read(const int* address) const { return *address; }
};

}  // namespace sizegen::cuda
