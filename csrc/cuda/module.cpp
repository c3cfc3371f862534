// Python bindings. Tensors arrive as addresses; sizegen/_graph/cuda.py checks and allocates them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>

#include "cuda/kernels.cuh"

namespace py = pybind11;

namespace sizegen::cuda {

using EdgeAddresses = std::array<Address, 3>;

static Job make_job(EdgeAddresses out, EdgeAddresses in, Address component, Address sources, Address groups,
                    int group_count, Node width) {
  auto edges = [](EdgeAddresses parts) { return Edges{at<Index>(parts[0]), at<Node>(parts[1]), at<float>(parts[2])}; };
  return {{edges(out), edges(in), at<Node>(component)}, at<Node>(sources), at<Group>(groups), group_count, width};
}

void poll_interrupt() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

PYBIND11_MODULE(_graph_cuda, module) {
  using namespace py::literals;
  module.attr("CUDA_VERSION") = cuda_version();
  module.attr("GROUP_ROWS") = kGroupRows;
  module.attr("LIST_WORDS") = PushWalks::kListWords;

  // Local, so that the build for the simulator loads beside this one.
  py::class_<Job>(module, "Job", py::module_local())
      .def(py::init(&make_job), "out_edges"_a, "in_edges"_a, "component"_a, "sources"_a, "groups"_a, "group_count"_a,
           "width"_a);
  py::class_<Search>(module, "Search", py::module_local())
      .def(py::init([](Node begin, Node nodes, Node width, int sources, int cap, Address scratch) {
             return Search(begin, nodes, width, sources, cap, at<char>(scratch));
           }),
           "begin"_a, "nodes"_a, "width"_a, "sources"_a, "cap"_a, "scratch"_a = 0)
      .def_readonly("bytes", &Search::bytes);
  py::class_<WalkPanel>(module, "WalkPanel", py::module_local())
      .def(py::init([] { return WalkPanel{}; }))
      .def(py::init([](Address steps, int slots, bool scaled, Address out, Index slot_stride, Index row_stride) {
             return WalkPanel{at<int>(steps), slots, scaled, at<float>(out), slot_stride, row_stride};
           }),
           "steps"_a, "slots"_a, "scaled"_a, "out"_a, "slot_stride"_a, "row_stride"_a);

  const py::call_guard<py::gil_scoped_release> no_gil{};
  module.def("probe", &probe, no_gil, "device"_a);
  module.def("hops", &hops, no_gil, "stream"_a, "job"_a, "search"_a, "unreachable"_a, "out"_a, "item_size"_a,
             "stride"_a);
  module.def("push", &push, no_gil, "stream"_a, "job"_a, "panel"_a, "steps"_a, "teams"_a, "mean_degree"_a, "scratch"_a,
             "last_rows"_a = 0, "short_rows"_a = 0, "short_size"_a = 0);
  module.def("pull", &pull, no_gil, "stream"_a, "job"_a, "panel"_a, "first_step"_a, "last_step"_a, "rows"_a, "spare"_a);
}

}  // namespace sizegen::cuda
