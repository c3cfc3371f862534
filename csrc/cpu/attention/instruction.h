// The code that terms/formula.simd.cpp interprets. sizegen/_attention/assembly.py writes it, with the names
// below, and sizegen/_formula/listing.py says what they mean.
#pragma once

#include <cstdint>

// clang-format off
#define SIZEGEN_FOR_EACH_OPERATION(X)                                                                  \
  X(constant) X(query) X(key) X(head) X(look_up) X(cast) X(where)                                      \
  X(add) X(sub) X(mul) X(div) X(fma) X(neg) X(abs) X(minimum) X(maximum) X(floor) X(round)             \
  X(floor_divide) X(lt) X(le) X(eq) X(ne) X(bit_and) X(bit_or) X(bit_xor) X(shift_left) X(shift_right) \
  X(sqrt) X(exp) X(log) X(sin) X(cos) X(erf) X(query_less_key) X(key_less_query)                       \
  X(add_to_logits) X(set_logits) X(hide) X(to_query) X(to_key) X(to_head) X(to_table) X(to_score)
#define SIZEGEN_FOR_EACH_TYPE(X) X(int32) X(int64) X(float32) X(float64)
// A line holds a value for each row; a strip, one for each pair of a few keys; and a tile outlives the strips.
// A shared tile outlives the head, too.
#define SIZEGEN_FOR_EACH_STORE(X) X(line) X(strip) X(tile) X(shared) X(logits) X(gradients)
// clang-format on

namespace sizegen::attention {

#define SIZEGEN_ENUMERATOR(name) name,
enum class Operation : std::int32_t { SIZEGEN_FOR_EACH_OPERATION(SIZEGEN_ENUMERATOR) };
enum class Type : std::int32_t { SIZEGEN_FOR_EACH_TYPE(SIZEGEN_ENUMERATOR) };  // a bool is an int32, 0 or 1
enum class Store : std::int32_t { SIZEGEN_FOR_EACH_STORE(SIZEGEN_ENUMERATOR) };
#undef SIZEGEN_ENUMERATOR

// Few enough that a program's strips stay in the L1 cache, and enough to repay the choice of a loop.
constexpr int kStripKeys = 8;

struct Register {
  Store store;
  std::int32_t offset, lines_per_key;  // in lines of kTileRows floats. Only tiles move on with the keys.
};

struct Instruction {
  Operation operation;
  Type type, input_type;
  Register result, inputs[3];
  std::int32_t operand, column;  // for a constant, the column is its place among them
  std::int32_t sign;
};

}  // namespace sizegen::attention
