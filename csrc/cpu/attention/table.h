// Looking up a table in every lane at once, and the reverse: summing gradients into its entries.
#pragma once

#include "tile.h"

namespace sizegen::attention::SIZEGEN_ISA {

// A gather takes about a cycle a lane, so a table of up to this many vectors is permuted instead.
constexpr int kMostPermutedVectors = kHasDoublePermute ? 8 : kHasPermute ? 4 : 0;

// Zeroed room for a table, with the padding that look_up reads.
inline float* allocate_table(Arena& arena, Index size) {
  return arena.zeros(size + kMostPermutedVectors * kLanes);
}

// table[index], where the table fits in kVectors vectors; 0 stands for any size.
template <int kVectors>
SIZEGEN_INLINE Floats look_up(const float* table, Ints index) {
  if constexpr (kVectors == 0) {
    return gather(table, index);
  } else if constexpr (kVectors == 1) {
    return permute(table, index);
  } else if constexpr (kVectors == 2 && kHasDoublePermute) {
    return permute_two(table, index);
  } else {
    constexpr int kHalf = kVectors / 2 * kLanes, kToSignBit = __builtin_clz(kHalf);
    const Floats low = look_up<kVectors / 2>(table, index),
                 high = look_up<kVectors / 2>(table + kHalf, index);
    return Ints(Words(index) << kToSignBit) < 0 ? high : low;
  }
}

// Calls visit(Constant<kVectors>) with the fewest vectors that hold the table, or 0 if kMost do not.
template <int kMost, int kVectors = 1, class Visit>
SIZEGEN_INLINE void with_table_vectors(Index size, Visit visit) {
  if constexpr (kVectors > kMost) {
    visit(Constant<0>{});
  } else if (size <= kVectors * kLanes) {
    visit(Constant<kVectors>{});
  } else {
    with_table_vectors<kMost, 2 * kVectors>(size, visit);
  }
}

// Keeps any index, even one made from a NaN, inside the table.
SIZEGEN_INLINE Ints limit(Ints index, int last) {
  const Words bound = Words{} + static_cast<std::uint32_t>(last);
  return Ints(Words(index) < bound ? Words(index) : bound);
}

// Sums by table entry. Neighbouring rows tend to share an entry, and each addition to one sum waits for
// the one before, so a small table has several copies that the rows take in turn.
template <class Sum>
class Histogram {
 public:
  Histogram() = default;
  Histogram(Arena& arena, Index size)
      : copy_bits_(size <= kLargestCopied ? kCopyBits : 0),
        sums_(reinterpret_cast<Sum*>(arena.zeros((size << copy_bits_) * (sizeof(Sum) / sizeof(float))))) {}

  // Adds addend(first, lane) to the entry that `indices` holds for cell first + lane, where `first` starts a
  // vector. Destroys `indices`.
  template <class Addend>
  void add(const Tile tile, float* indices, Addend addend) const {
    const int bits = copy_bits_;
    Sum* const sums = sums_;
    for_each_vector(tile, [=](int, int lane, int cell) {
      const Ints copy = (lane_indices() + lane) & ((1 << bits) - 1);
      store(indices + cell, Floats(Ints(load(indices + cell)) << bits | copy));
    });
    for_each_vector(tile, [=](int, int, int first) {
      SIZEGEN_UNROLL
      for (int lane = 0; lane < kLanes; ++lane)
        sums[load_as<std::uint32_t>(indices + first + lane)] += addend(first, lane);
    });
  }

  Sum total(Index entry) const {
    Sum sum = {};
    for (Index copy = 0; copy < 1 << copy_bits_; ++copy) sum += sums_[(entry << copy_bits_) + copy];
    return sum;
  }

 private:
  static constexpr int kCopyBits = 3;
  static constexpr Index kLargestCopied = 128;
  int copy_bits_ = 0;
  Sum* sums_ = nullptr;
};

}  // namespace sizegen::attention::SIZEGEN_ISA
