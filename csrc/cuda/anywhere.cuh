// What kernels are written with, so that one source runs on a device and on the host.
#pragma once

#include <algorithm>
#include <cstdint>

#ifdef __CUDACC__
#define SIZEGEN_ANYWHERE __host__ __device__ __forceinline__
#else
#define SIZEGEN_ANYWHERE inline
#endif
#ifdef __CUDA_ARCH__
#define SIZEGEN_UNROLL _Pragma("unroll")
#else
#define SIZEGEN_UNROLL
#endif

namespace sizegen::cuda {

using Index = std::int64_t;

template <class T>
SIZEGEN_ANYWHERE T fetch_add(T* address, T value) {
#ifdef __CUDA_ARCH__
  return atomicAdd(address, value);
#else
  return (*address += value) - value;
#endif
}

SIZEGEN_ANYWHERE void set_bits(unsigned* address, unsigned bits) {
#ifdef __CUDA_ARCH__
  atomicOr(address, bits);
#else
  *address |= bits;
#endif
}

// For a place that many threads set to one value, where plain stores would be a data race.
template <class T>
SIZEGEN_ANYWHERE void store_relaxed(T* address, T value) {
  static_assert(sizeof(T) == 1 || sizeof(T) == 4);
#ifdef __CUDA_ARCH__
  const size_t global = __cvta_generic_to_global(address);
  if constexpr (sizeof(T) == 1) {
    asm volatile("st.relaxed.gpu.global.b8 [%0], %1;" ::"l"(global), "r"(int{value}));
  } else {
    asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(global), "r"(value));
  }
#else
  *address = value;
#endif
}

template <class T>
SIZEGEN_ANYWHERE T smaller(T a, T b) {
  return a < b ? a : b;
}

// A thread block. each(phase) calls phase(thread) for every thread and then waits for them all. Code outside
// a phase is run by every thread alike: it may read shared memory that the next phase does not write.
struct Team {
  int index, count;  // of this team, and of all
  int size;
  void* shared;

  template <class Phase>
  SIZEGEN_ANYWHERE void each(Phase phase) const {
#ifdef __CUDA_ARCH__
    phase(static_cast<int>(threadIdx.x));
    __syncthreads();
#else
    for (int thread = size - 1; thread >= 0; --thread) phase(thread);
#endif
  }
};

}  // namespace sizegen::cuda
