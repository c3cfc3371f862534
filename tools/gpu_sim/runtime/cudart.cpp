// As much of the CUDA runtime as launches a kernel. It is linked into the module under test with hidden
// symbols, so it never meets the runtime that torch loads. cuda_runtime.py calls those named cudart_*.
#include <cuda_runtime_api.h>

#include <cstdint>
#include <cstring>
#include <map>
#include <mutex>
#include <string>
#include <utility>

extern "C" {  // in native/libcuda.cpp
void sim_add_region(uint64_t begin, uint64_t end, int grain);
void sim_clear_regions();
void* sim_load(const char* ptx, const char* entry);
const char* sim_launch(const unsigned* config, void* kernel, void** arguments, int max_shared,
                       int reverse_order);
}

namespace {

struct Function {
  std::string entry;
  void* kernel = nullptr;
  int max_shared = 48 << 10;  // until the host asks for more
  int launches = 0;
};

struct Allocation {
  uint64_t end;
  int grain;
};

struct Configuration {
  dim3 grid, block;
  size_t shared_bytes;
};

// By the address of the host's stub. nvcc registers them before this file's globals are made.
std::map<const void*, Function>& functions() {
  static std::map<const void*, Function> all;
  return all;
}

std::mutex busy;
std::map<uint64_t, Allocation> allocations;  // by their first byte
std::string ptx;
bool reverse_order = false;
cudaError_t load_error = cudaSuccess;

thread_local Configuration pushed;
thread_local cudaError_t last_error = cudaSuccess;
thread_local std::string launch_failure;

cudaError_t fail(cudaError_t error) { return last_error = error; }

bool is_allocated(const void* address, size_t bytes) {
  std::lock_guard lock(busy);
  auto after = allocations.upper_bound(uint64_t(address));
  return after != allocations.begin() && uint64_t(address) + bytes <= std::prev(after)->second.end;
}

}  // namespace

extern "C" {

#pragma GCC visibility push(default)

void cudart_configure(const char* new_ptx, int new_reverse_order, int new_load_error) {
  std::lock_guard lock(busy);
  for (auto& [stub, function] : functions()) {
    if (ptx != new_ptx) function.kernel = nullptr;
    function.launches = 0;
  }
  ptx = new_ptx, reverse_order = new_reverse_order, load_error = cudaError_t(new_load_error);
}

void cudart_allocate(uint64_t begin, uint64_t end, int grain) {
  std::lock_guard lock(busy);
  allocations[begin] = {end, grain};
}

void cudart_free(uint64_t begin) {
  std::lock_guard lock(busy);
  allocations.erase(begin);
}

int cudart_launches(const char* entry) {
  for (auto& [stub, function] : functions())
    if (function.entry == entry) return function.launches;
  return 0;
}

#pragma GCC visibility pop

void** __cudaRegisterFatBinary(void* binary) { return static_cast<void**>(binary); }
void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return 1; }
void __cudaRegisterFunction(void**, const char* stub, char*, const char* entry) {
  functions()[stub].entry = entry;
}

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes, void*) {
  pushed = {grid, block, shared_bytes};
  return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes, void** stream) {
  *grid = pushed.grid, *block = pushed.block, *shared_bytes = pushed.shared_bytes, *stream = nullptr;
  return cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* stub, dim3 grid, dim3 block, void** arguments, size_t shared_bytes,
                             cudaStream_t) {
  const unsigned config[] = {grid.x, grid.y, grid.z, block.x, block.y, block.z, unsigned(shared_bytes)};
  if (!grid.x || !grid.y || !grid.z || !block.x) return fail(cudaErrorInvalidConfiguration);
  if (load_error) return fail(load_error);
  std::lock_guard lock(busy);
  Function& function = functions().at(stub);
  if (!function.kernel) function.kernel = sim_load(ptx.c_str(), function.entry.c_str());
  function.launches++;
  for (auto [begin, allocation] : allocations) sim_add_region(begin, allocation.end, allocation.grain);
  const char* failure = sim_launch(config, function.kernel, arguments, function.max_shared, reverse_order);
  sim_clear_regions();
  if (!failure) return cudaSuccess;
  launch_failure = failure;
  return fail(cudaErrorLaunchFailure);
}

// From CUDA 13 on, nvcc launches through these two.
cudaError_t __cudaGetKernel(const void** kernel, const void* stub) {
  *kernel = stub;
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                               size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

cudaError_t cudaFuncSetAttribute(const void* stub, cudaFuncAttribute attribute, int value) {
  constexpr int kLeastOfAnyChip = 99 << 10;  // from sm_80 on
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > kLeastOfAnyChip)
    return fail(cudaErrorInvalidValue);
  functions().at(stub).max_shared = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {};
  return load_error ? fail(load_error) : cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t) {
  if (!is_allocated(address, bytes)) return fail(cudaErrorInvalidValue);
  std::memset(address, value, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  if (kind != cudaMemcpyDeviceToHost || !is_allocated(from, bytes)) return fail(cudaErrorInvalidValue);
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) { return device ? fail(cudaErrorInvalidDevice) : cudaSuccess; }
cudaError_t cudaStreamSynchronize(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorName(cudaError_t status) {
#define NAME(error) \
  if (status == error) return #error
  NAME(cudaErrorInvalidValue);
  NAME(cudaErrorInvalidConfiguration);
  NAME(cudaErrorInvalidDevice);
  NAME(cudaErrorInsufficientDriver);
  NAME(cudaErrorNoKernelImageForDevice);
  NAME(cudaErrorUnsupportedPtxVersion);
  NAME(cudaErrorLaunchFailure);
  return "cudaErrorUnknown";
}

const char* cudaGetErrorString(cudaError_t status) {
  return status == cudaErrorLaunchFailure ? launch_failure.c_str() : cudaGetErrorName(status);
}

}  // extern "C"
