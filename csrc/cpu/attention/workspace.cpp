#include "workspace.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

namespace sizegen::attention {
namespace {

// The address sanitizer sees an overrun only when each request is an allocation of its own.
#ifdef SIZEGEN_SEPARATE_ALLOCATIONS
constexpr bool kShareChunks = false;
#else
constexpr bool kShareChunks = true;
#endif
constexpr Index kSmallestChunk = kShareChunks ? 96 << 10 : 0;

class Chunk {
 public:
  explicit Chunk(Index size) : data_(static_cast<char*>(operator new(size, kAlignment))), size_(size) {}
  char* data() const { return data_.get(); }
  Index size() const { return size_; }

 private:
  static constexpr std::align_val_t kAlignment{kCacheLine};
  struct Free {
    void operator()(char* data) const { operator delete(data, kAlignment); }
  };
  std::unique_ptr<char, Free> data_;
  Index size_;
};

struct Addend {
  const void* source;
  Index row_stride;
  Matrix destination;
};

template <class Number>
void add(const Addend& addend) {
  const Matrix to = addend.destination;
  Number* const first = reinterpret_cast<Number*>(to.data);
  // Listed rows may lie anywhere in memory, where the processor cannot foresee them.
  const Index listed = to.row_ids ? to.rows : 0, ahead = std::min<Index>(24, listed);
  const auto prefetch = [&](Index row) { __builtin_prefetch(first + to.row_ids[row] * to.row_stride, 1, 2); };
  for (Index row = 0; row < ahead; ++row) prefetch(row);
  for (Index row = 0; row < to.rows; ++row) {
    const Number* __restrict source = static_cast<const Number*>(addend.source) + row * addend.row_stride;
    Number* __restrict destination = first + (to.row_ids ? to.row_ids[row] : row) * to.row_stride;
    if (row + ahead < listed) prefetch(row + ahead);
    if (to.column_stride == 1 && !to.column_ids) {
      for (Index column = 0; column < to.columns; ++column) destination[column] += source[column];
    } else {
      for (Index column = 0; column < to.columns; ++column)
        destination[(to.column_ids ? to.column_ids[column] : column) * to.column_stride] += source[column];
    }
  }
}

}  // namespace

struct Arena::State {
  std::vector<Chunk> chunks;
  Index used = 0;  // of the last chunk
};

Arena::Arena() : state_(new State) {}
Arena::~Arena() { delete state_; }

void* Arena::bytes(Index count) {
  auto& [chunks, used] = *state_;
  if (chunks.empty() || used + count > chunks.back().size()) {
    chunks.emplace_back(std::max(count, kSmallestChunk));
    used = 0;
  }
  char* start = chunks.back().data() + used;
  used += (count + kCacheLine - 1) / kCacheLine * kCacheLine;
  return start;
}

float* Arena::floats(Index count) { return static_cast<float*>(bytes(count * sizeof(float))); }

float* Arena::zeros(Index count) {
  return static_cast<float*>(std::memset(floats(count), 0, count * sizeof(float)));
}

void Arena::reset() {
  auto& [chunks, used] = *state_;
  used = 0;
  if (kShareChunks && chunks.size() <= 1) return;
  // The next block is likely to ask for the same again, and then fits in one chunk.
  Index total = 0;
  for (const Chunk& chunk : chunks) total += chunk.size() + kCacheLine;
  chunks.clear();
  if (kShareChunks) chunks.emplace_back(total);
}

struct Memo::State {
  std::vector<Chunk> buffers;
  std::size_t used = 0;
};

Memo::Memo() : state_(new State) {}
Memo::~Memo() { delete state_; }

float* Memo::floats(Index count) {
  auto& [buffers, used] = *state_;
  const Index size = count * sizeof(float);
  if (used == buffers.size()) buffers.emplace_back(size);
  if (kShareChunks ? buffers[used].size() < size : buffers[used].size() != size) buffers[used] = Chunk(size);
  return reinterpret_cast<float*>(buffers[used++].data());
}

void Memo::rewind() { state_->used = 0; }

struct Deferred::State {
  Arena arena;
  std::vector<Addend> addends;
};

Deferred::Deferred() : state_(new State) {}
Deferred::~Deferred() { delete state_; }

float* Deferred::floats(const Matrix& destination, Index row_stride) {
  float* buffer = state_->arena.zeros(destination.rows * row_stride);
  state_->addends.push_back({buffer, row_stride, destination});
  return buffer;
}

double* Deferred::doubles(const Matrix& destination) {
  const Index size = destination.columns * sizeof(double);
  void* buffer = std::memset(state_->arena.bytes(size), 0, size);
  state_->addends.push_back({buffer, 0, destination});
  return static_cast<double*>(buffer);
}

Id* Deferred::ids(Index count) { return static_cast<Id*>(state_->arena.bytes(count * sizeof(Id))); }

void Deferred::commit() {
  for (const Addend& addend : state_->addends)
    addend.destination.dtype == Dtype::kFloat64 ? add<double>(addend) : add<float>(addend);
  state_->addends.clear();
  state_->arena.reset();
}

}  // namespace sizegen::attention
