// Python bindings. sizegen/_graph/cpu.py checks the arguments and allocates the results.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "cpu/graph/hops.h"
#include "cpu/graph/tiled_walks.h"
#include "cpu/isa.h"

namespace py = pybind11;

namespace sizegen::graph {

#define SIZEGEN_DECLARE_KERNELS(isa)                                     \
  namespace isa {                                                        \
  bool bit_search(const Graph&, const BitSearch&);                       \
  Node step_sparse(const SparseStep&, StepResult);                       \
  void step_to_dense(const SparseStep&, float*);                         \
  void pull_lanes(const Edges&, Node, Node, Node, const float*, float*); \
  void rows_to_lanes(const float*, Index, Index, float*);                \
  void store_lanes(const float*, Index, int, float, float*, Index);      \
  }
SIZEGEN_FOR_EACH_ISA(SIZEGEN_DECLARE_KERNELS)

namespace {

SimdKernels kernels_for(const std::string& name) {
#define SIZEGEN_MATCH_KERNELS(isa)                                   \
  if (name == #isa)                                                  \
    return {isa::bit_search, isa::step_sparse,   isa::step_to_dense, \
            isa::pull_lanes, isa::rows_to_lanes, isa::store_lanes};
  SIZEGEN_FOR_EACH_ISA(SIZEGEN_MATCH_KERNELS)
  throw std::invalid_argument("unknown instruction set " + name);
}

template <class T>
using Packed = py::array_t<T, py::array::c_style>;
template <class T>
using Strided = py::array_t<T, 0>;
using EdgeArrays = std::tuple<Packed<Index>, Packed<Node>, Packed<float>>;

template <class T>
Index stride(const Strided<T>& array, int axis) {
  return array.strides(axis) / static_cast<Index>(sizeof(T));
}

Edges view_edges(const EdgeArrays& arrays) {
  const auto& [starts, nodes, probability] = arrays;
  return {starts.data(), nodes.data(), probability.data()};
}

// A job, with the objects that it points into kept alive.
struct BoundJob {
  Job job;
  py::tuple owners;
};

BoundJob make_job(EdgeArrays out, EdgeArrays in, Packed<Node> component, bool weighted, Packed<Node> sources,
                  Packed<Index> bounds, ThreadPool pool, const std::string& instruction_set,
                  std::shared_ptr<Memory> memory) {
  const Graph graph{static_cast<Node>(std::get<0>(out).size() - 1), view_edges(out), view_edges(in),
                    component.size() ? component.data() : nullptr, weighted};
  return {{graph, sources.data(), sources.size(), bounds.data(), bounds.size() - 1, pool, kernels_for(instruction_set),
           *memory},
          py::make_tuple(out, in, component, sources, bounds, memory)};
}

Packed<std::uint8_t> allocate(Memory& memory, Index bytes) {
  auto* const buffer = new Memory::Buffer(memory.allocate(bytes));
  const py::capsule owner(buffer, [](void* buffer) { delete static_cast<Memory::Buffer*>(buffer); });
  return Packed<std::uint8_t>(bytes, static_cast<std::uint8_t*>(buffer->get()), owner);
}

}  // namespace

PYBIND11_MODULE(_graph_cpu, module) {
  auto exact = [](const char* name) { return py::arg(name).noconvert(); };
  py::class_<Memory, std::shared_ptr<Memory>>(module, "Memory").def(py::init()).def("allocate", &allocate);
  py::class_<BoundJob>(module, "Job")
      .def(py::init(&make_job), exact("out_edges"), exact("in_edges"), exact("component"), py::arg("weighted"),
           exact("sources"), exact("bounds"), py::arg("pool"), py::arg("instruction_set"), py::arg("memory"))
      .def(
          "byte_hops",
          [](const BoundJob& self, int cap, Strided<std::uint8_t> out) {
            byte_hops(self.job, cap, out.mutable_data(), stride(out, 1));
          },
          py::arg("cap"), exact("out"))
      .def(
          "wide_hops",
          [](const BoundJob& self, std::int32_t cap, std::int32_t unreachable, Strided<std::int32_t> out) {
            wide_hops(self.job, {cap, unreachable, out.mutable_data(), stride(out, 0), stride(out, 1)});
          },
          py::arg("cap"), py::arg("unreachable"), exact("out"))
      .def(
          "count_walks",
          [](const BoundJob& self, Index k, Packed<Index> counts) {
            return count_walks(self.job, k, counts.mutable_data());
          },
          py::arg("k"), exact("counts"))
      .def(
          "sparse_walks",
          [](const BoundJob& self, Index k, Packed<Index> starts, Packed<Node> columns, Packed<float> values) {
            sparse_walks(self.job, k, starts.data(), columns.mutable_data(), values.mutable_data());
          },
          py::arg("k"), exact("starts"), exact("columns"), exact("values"))
      .def(
          "tiled_walks",
          [](const BoundJob& self, std::vector<Index> steps, Packed<Index> places, Packed<Index> starts,
             Packed<std::int32_t> entries) {
            return tiled_walks(
                self.job, {steps, true},
                {places.mutable_data(), starts.mutable_data(), starts.shape(1) * starts.shape(2), starts.shape(2),
                 reinterpret_cast<std::uint64_t*>(entries.mutable_data()), entries.shape(0)});
          },
          py::arg("steps"), exact("places"), exact("starts"), exact("entries"))
      .def(
          "dense_walks",
          [](const BoundJob& self, std::vector<Index> steps, bool scaled, Strided<float> out) {
            dense_walks(self.job, {steps, scaled}, out.mutable_data(), stride(out, 0), stride(out, 2));
          },
          py::arg("steps"), py::arg("scaled"), exact("out"));
}

}  // namespace sizegen::graph
