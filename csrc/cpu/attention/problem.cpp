#include "problem.h"

#include <cstring>
#include <stdexcept>
#include <string>

namespace sizegen::attention {

const Operand& TermInputs::operand(const char* name) const {
  static const Operand absent{};
  for (int index = 0; index < operand_count; ++index)
    if (std::strcmp(operands[index].name, name) == 0) return operands[index];
  return absent;
}

double TermInputs::number(const char* name) const {
  for (int index = 0; index < number_count; ++index)
    if (std::strcmp(numbers[index].name, name) == 0) return numbers[index].value;
  throw std::invalid_argument(std::string("the term has no number called ") + name);
}

}  // namespace sizegen::attention
