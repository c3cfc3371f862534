// The Python module. sizegen/_ops/cpu.py is its only caller, and passes NumPy views of checked tensors.

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <string>
#include <vector>

#include "cpu/isa.h"
#include "passes.h"

namespace py = pybind11;

namespace sizegen::attention {

#define SIZEGEN_DECLARE_KERNELS(isa)          \
  namespace isa {                             \
  Attend attend;                              \
  Merge merge;                                \
  Finish finish;                              \
  AddSums pool_by_key_weights, differentiate; \
  }
SIZEGEN_FOR_EACH_ISA(SIZEGEN_DECLARE_KERNELS)

namespace {

Kernels kernels_for(const std::string& name) {
#define SIZEGEN_MATCH_KERNELS(isa) \
  if (name == #isa)                \
    return {isa::attend, isa::merge, isa::finish, isa::pool_by_key_weights, isa::differentiate};
  SIZEGEN_FOR_EACH_ISA(SIZEGEN_MATCH_KERNELS)
  throw py::value_error("no kernels for the instruction set " + name);
}

Dtype dtype_of(const py::array& array) {
  const char kind = array.dtype().kind();
  const auto bytes = array.itemsize();
  if (kind == 'f' && bytes == 4) return Dtype::kFloat32;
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

void view_all(const py::list& objects, Array (&arrays)[kMaxTermTensors]) {
  if (objects.size() > kMaxTermTensors) throw py::value_error("too many tensors for a term");
  for (std::size_t index = 0; index < objects.size(); ++index) arrays[index] = view(objects[index]);
}

// The fields of sizegen._ops.call.Call, in order. `terms` must outlive the result.
Problem read_call(const py::tuple& call, std::vector<TermInputs>& terms) {
  for (py::handle item : call[3].cast<py::list>()) {
    const auto fields = item.cast<py::tuple>();
    TermInputs& term = terms.emplace_back();
    term.kind = static_cast<Kind>(fields[0].cast<int>());
    view_all(fields[1].cast<py::list>(), term.tensors);
    term.number = fields[2].cast<double>();
  }
  Problem problem{};
  problem.query = view(call[0]);
  problem.key = view(call[1]);
  problem.value = view(call[2]);
  problem.terms = terms.data();
  problem.term_count = static_cast<int>(terms.size());
  problem.scale = call[4].cast<float>();
  problem.causal = call[5].cast<bool>();
  problem.first_row = call[6].cast<Index>();
  problem.log_mass = view(call[7]);
  problem.row_weight = view(call[8]);
  problem.segments = view(call[9]);
  problem.dropout = call[10].cast<double>();
  problem.seed = static_cast<std::uint64_t>(call[11].cast<std::int64_t>());
  return problem;
}

void forward(const py::tuple& call, py::handle output, py::handle statistics, py::handle pooled,
             const std::string& instruction_set, ThreadPool pool) {
  std::vector<TermInputs> terms;
  Problem problem = read_call(call, terms);
  problem.output = view(output);
  problem.statistics = view(statistics);
  problem.pooled = view(pooled);
  run_forward(problem, kernels_for(instruction_set), pool);
}

void backward(const py::tuple& call, py::handle output, py::handle statistics, const py::array& upstream,
              py::handle query_gradient, py::handle key_gradient, py::handle value_gradient,
              const std::vector<py::list>& term_gradients, const std::string& instruction_set,
              ThreadPool pool) {
  std::vector<TermInputs> terms;
  Problem problem = read_call(call, terms);
  problem.output = view(output);
  problem.statistics = view(statistics);
  problem.upstream = view(upstream);
  problem.upstream_is_pooled = upstream.ndim() == 3;
  problem.query_gradient = view(query_gradient);
  problem.key_gradient = view(key_gradient);
  problem.value_gradient = view(value_gradient);
  for (std::size_t index = 0; index < terms.size(); ++index)
    view_all(term_gradients.at(index), terms[index].gradients);
  run_backward(problem, kernels_for(instruction_set), pool);
}

}  // namespace
}  // namespace sizegen::attention

PYBIND11_MODULE(_attention_cpu, module) {
  module.def("supported_instruction_sets", &sizegen::supported_instruction_sets);
  module.def("forward", &sizegen::attention::forward);
  module.def("backward", &sizegen::attention::backward);
}
