// The Python module. sizegen/_attention/cpu.py is its only caller, and passes NumPy views of checked tensors.

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <deque>
#include <string>
#include <vector>

#include "cpu/isa.h"
#include "instruction.h"
#include "ordering.h"
#include "passes.h"

namespace py = pybind11;

namespace sizegen::attention {

// The build defines SIZEGEN_FOR_EACH_TERM from the names of the files in terms/.
#define SIZEGEN_DECLARE_TERM(isa, name) extern const TermKind name##_term;
#define SIZEGEN_DECLARE_KERNELS(isa)               \
  namespace isa {                                  \
  Attend attend;                                   \
  Merge merge;                                     \
  Finish finish;                                   \
  AddSums pool_by_key_weights, differentiate;      \
  Sift sift;                                       \
  SIZEGEN_FOR_EACH_TERM(SIZEGEN_DECLARE_TERM, isa) \
  }
SIZEGEN_FOR_EACH_ISA(SIZEGEN_DECLARE_KERNELS)

namespace {

Kernels kernels_for(const std::string& name) {
#define SIZEGEN_MATCH_KERNELS(isa) \
  if (name == #isa)                \
    return {isa::attend, isa::merge, isa::finish, isa::pool_by_key_weights, isa::differentiate, isa::sift};
  SIZEGEN_FOR_EACH_ISA(SIZEGEN_MATCH_KERNELS)
  throw py::value_error("no kernels for the instruction set " + name);
}

const TermKind* kind_called(const std::string& name, const std::string& instruction_set) {
#define SIZEGEN_MATCH_TERM(isa, term) \
  if (name == #term && instruction_set == #isa) return &isa::term##_term;
#define SIZEGEN_MATCH_TERMS(isa) SIZEGEN_FOR_EACH_TERM(SIZEGEN_MATCH_TERM, isa)
  SIZEGEN_FOR_EACH_ISA(SIZEGEN_MATCH_TERMS)
  throw py::value_error("no kernel for the term " + name);
}

Dtype dtype_of(const py::array& array) {
  const char kind = array.dtype().kind();
  const auto bytes = array.itemsize();
  if (kind == 'f' && bytes == 4) return Dtype::kFloat32;
  if (kind == 'f' && bytes == 8) return Dtype::kFloat64;
  if (kind == 'f' && bytes == 2) return Dtype::kFloat16;
  if (kind == 'i' && bytes == 2) return Dtype::kBfloat16;  // NumPy has no bfloat16
  if (kind == 'i' && bytes == 4) return Dtype::kInt32;
  if (kind == 'i' && bytes == 8) return Dtype::kInt64;
  if (kind == 'u' && bytes == 1) return Dtype::kUint8;
  if (kind == 'b') return Dtype::kBool;
  throw py::type_error("the CPU kernels do not take " + py::str(array.dtype()).cast<std::string>());
}

// Borrows the memory of a NumPy array; nothing is ever converted or copied.
Array view(py::handle object) {
  Array result{};
  if (object.is_none()) return result;
  if (!py::isinstance<py::array>(object)) throw py::type_error("expected a NumPy array or None");
  const auto array = py::reinterpret_borrow<py::array>(object);
  const int added = 4 - static_cast<int>(array.ndim());
  if (added < 0) throw py::value_error("expected at most four dimensions");
  result.data = static_cast<char*>(const_cast<void*>(array.data()));
  result.dtype = dtype_of(array);
  result.element_bytes = static_cast<int>(array.itemsize());
  for (int axis = 0; axis < 4; ++axis) {
    result.size[axis] = axis < added ? 1 : array.shape(axis - added);
    result.stride[axis] = result.size[axis] == 1 ? 0 : array.strides(axis - added) / result.element_bytes;
  }
  return result;
}

// Valid for as long as the Python string lives.
const char* text(py::handle string) {
  const char* characters = PyUnicode_AsUTF8(string.ptr());
  if (!characters) throw py::error_already_set();
  return characters;
}

// The dictionary that `_described` makes, in cpu.py, which must outlive this.
class Call {
 public:
  Call(const py::dict& call, const std::string& instruction_set) {
    for (py::handle term : call["terms"]) read_term(term.cast<py::dict>(), instruction_set);
    problem.terms = terms_.data();
    problem.term_count = static_cast<int>(terms_.size());
    problem.scale = call["scale"].cast<float>();
    problem.causal = call["causal"].cast<bool>();
    problem.first_row = call["first_row"].cast<Index>();
    problem.dropout = call["dropout"].cast<double>();
    problem.seed = static_cast<std::uint64_t>(call["seed"].cast<std::int64_t>());
    problem.upstream_is_pooled = call["pool"].cast<bool>();

    const auto plan = call["plan"].cast<py::tuple>();
    problem.plan = {view(plan[0]), view(plan[1]), view(plan[2]), view(plan[3]), plan[4].cast<Index>()};
    for (const auto& [name, array] : call["arrays"].cast<py::dict>()) array_called(text(name)) = view(array);
  }

  Problem problem{};

 private:
  void read_term(const py::dict& term, const std::string& instruction_set) {
    auto& operands = operands_.emplace_back();
    for (py::handle entry : term["operands"]) {
      const auto [name, values, gradient, per_head] =
          entry.cast<std::tuple<py::handle, py::handle, py::handle, bool>>();
      operands.push_back({text(name), view(values), view(gradient), per_head});
    }
    auto& numbers = numbers_.emplace_back();
    for (const auto& [name, value] : term["numbers"].cast<py::dict>())
      numbers.push_back({text(name), value.cast<double>()});
    terms_.push_back({kind_called(text(term["name"]), instruction_set), operands.data(),
                      static_cast<int>(operands.size()), numbers.data(), static_cast<int>(numbers.size())});
  }

  Array& array_called(std::string_view name) {
    static constexpr std::pair<std::string_view, Array Problem::*> kArrays[] = {
        {"query", &Problem::query},
        {"key", &Problem::key},
        {"value", &Problem::value},
        {"log_mass", &Problem::log_mass},
        {"row_weight", &Problem::row_weight},
        {"output", &Problem::output},
        {"statistics", &Problem::statistics},
        {"pooled", &Problem::pooled},
        {"upstream", &Problem::upstream},
        {"lse_upstream", &Problem::lse_upstream},
        {"query_gradient", &Problem::query_gradient},
        {"key_gradient", &Problem::key_gradient},
        {"value_gradient", &Problem::value_gradient},
    };
    for (const auto& [own, member] : kArrays)
      if (own == name) return problem.*member;
    throw py::value_error("the CPU kernels take no array called " + std::string(name));
  }

  std::vector<TermInputs> terms_;
  std::deque<std::vector<Operand>> operands_;
  std::deque<std::vector<Number>> numbers_;
};

template <auto kPass>
void run(const py::dict& call, const std::string& instruction_set, ThreadPool pool) {
  kPass(Call(call, instruction_set).problem, kernels_for(instruction_set), pool);
}

py::tuple sift(const py::dict& call, const std::string& instruction_set, ThreadPool pool) {
  const Sifted sifted = run_sift(Call(call, instruction_set).problem, kernels_for(instruction_set), pool);
  return py::make_tuple(py::array(sifted.keys.size(), sifted.keys.data()),
                        py::array(sifted.stops.size(), sifted.stops.data()));
}

void order(py::handle points, const std::vector<Index>& bounds, py::handle order, ThreadPool pool) {
  order_points(view(points), bounds, reinterpret_cast<Id*>(view(order).data), pool);
}

}  // namespace
}  // namespace sizegen::attention

PYBIND11_MODULE(_attention_cpu, module) {
  using namespace sizegen::attention;
#define SIZEGEN_NAME_TERM(unused, name) #name,
  module.attr("TERMS") = std::vector<std::string>{SIZEGEN_FOR_EACH_TERM(SIZEGEN_NAME_TERM, )};
  module.attr("TILE_ROWS") = kTileRows;
#define SIZEGEN_NAME(name) #name,
  module.attr("OPERATIONS") = std::vector<std::string>{SIZEGEN_FOR_EACH_OPERATION(SIZEGEN_NAME)};
  module.attr("TYPES") = std::vector<std::string>{SIZEGEN_FOR_EACH_TYPE(SIZEGEN_NAME)};
  module.attr("STORES") = std::vector<std::string>{SIZEGEN_FOR_EACH_STORE(SIZEGEN_NAME)};
  module.attr("TILE_KEYS") = kTileKeys;
  module.attr("STRIP_KEYS") = kStripKeys;
  module.def("supported_instruction_sets", &sizegen::supported_instruction_sets);
  module.def("forward", &run<run_forward>);
  module.def("backward", &run<run_backward>);
  module.def("sift", &sift);
  module.def("order_points", &order);
}
