// Large buffers. Fresh pages, which the system must fault in and clear, would double a panel's cost.
#pragma once

#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>

#include "cpu/graph/graph.h"

namespace sizegen::graph {

// Reaches Python as a MemoryError. The message is held in place, since the heap may have no room for it.
class OutOfMemory : public std::bad_alloc {
 public:
  explicit OutOfMemory(std::size_t bytes) {
    std::snprintf(message_, sizeof message_,
                  "the graph kernels ran out of memory, asking for %.3g GB; use fewer rows at a time or fewer threads",
                  bytes / 1e9);
  }

  const char* what() const noexcept override { return message_; }

 private:
  char message_[128];
};

// For as long as it lives, the large buffers that are freed serve the next ones. A buffer may outlive it.
class Memory : public std::enable_shared_from_this<Memory> {
 public:
  struct Release {
    void operator()(void* data) const {
      const std::shared_ptr<Memory> memory = owner.lock();
      if (!memory) return std::free(data);
      const std::lock_guard lock(memory->mutex_);
      memory->freed_.emplace(bytes, data);
    }

    std::weak_ptr<Memory> owner;
    std::size_t bytes;
  };
  using Buffer = std::unique_ptr<void, Release>;

  ~Memory() {
    for (const auto& [bytes, data] : freed_) std::free(data);
  }

  // Uninitialised, and aligned to a cache line. Pages that are never touched cost nothing.
  Buffer allocate(std::size_t wanted) {
    if (wanted < kHugePage) return {fresh((wanted / kCacheLine + 1) * kCacheLine, kCacheLine), {}};
    const std::lock_guard lock(mutex_);
    if (const auto fit = freed_.lower_bound(wanted); fit != freed_.end()) {
      const auto node = freed_.extract(fit);
      return {node.mapped(), {weak_from_this(), node.key()}};
    }
    // The new buffer replaces a smaller one, so that no more are kept than were once in use together.
    if (!freed_.empty()) std::free(freed_.extract(std::prev(freed_.end())).mapped());
    const std::size_t bytes = (wanted / kHugePage + 1) * kHugePage;
    Buffer buffer(fresh(bytes, kHugePage), {weak_from_this(), bytes});
#if defined(MADV_HUGEPAGE)
    // Faults and TLB misses on small pages would cost as much as the kernels do.
    madvise(buffer.get(), bytes, MADV_HUGEPAGE);
#endif
    return buffer;
  }

 private:
  static constexpr std::size_t kCacheLine = 64, kHugePage = 2 << 20;

  static void* fresh(std::size_t bytes, std::size_t alignment) {
    if (void* data = std::aligned_alloc(alignment, bytes)) return data;
    throw OutOfMemory(bytes);
  }

  std::mutex mutex_;
  std::multimap<std::size_t, void*> freed_;  // by size
};

// An uninitialised array.
template <class T>
class Scratch {
 public:
  Scratch(Memory& memory, Index count) : data_(memory.allocate(count * sizeof(T))) {}

  static Scratch zeros(Memory& memory, Index count) {
    Scratch array(memory, count);
    std::memset(array.get(), 0, count * sizeof(T));
    return array;
  }

  T* get() const { return static_cast<T*>(data_.get()); }
  T& operator[](Index index) const { return get()[index]; }

 private:
  Memory::Buffer data_;
};

}  // namespace sizegen::graph
