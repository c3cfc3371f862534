// Python bindings. Tensors arrive as addresses; sizegen/_graph/cuda.py checks and allocates them.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <array>
#include <optional>

#include "cuda/bit_search.cuh"
#include "cuda/pull_walks.cuh"
#include "cuda/push_walks.cuh"

namespace py = pybind11;

namespace sizegen::cuda {
namespace {

using Address = std::uintptr_t;
using EdgeAddresses = std::array<Address, 3>;
using Stream = std::optional<std::pair<int, Address>>;  // a device and a stream on it, or none for the host

template <class T>
T* at(Address address) {
  return reinterpret_cast<T*>(address);
}

Job make_job(EdgeAddresses out, EdgeAddresses in, Address component, Address sources, Address groups, int group_count,
             Node width) {
  auto edges = [](EdgeAddresses parts) { return Edges{at<Index>(parts[0]), at<Node>(parts[1]), at<float>(parts[2])}; };
  return {{edges(out), edges(in), at<Node>(component)}, at<Node>(sources), at<Group>(groups), group_count, width};
}

template <class Work>
void run_on(Stream stream, Work work) {
  py::gil_scoped_release no_gil;
  stream ? work(Device(stream->first, stream->second)) : work(Host{});
}

void poll_interrupt() {
  py::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

void hops(Stream stream, const Job& job, const Search& search, int unreachable, Address out, int item_size,
          Index stride) {
  run_on(stream, [&](const auto& runner) {
    if (item_size == 1) {
      find_hops(runner, job, search, unreachable, at<std::uint8_t>(out), stride, poll_interrupt);
    } else {
      find_hops(runner, job, search, unreachable, at<std::int32_t>(out), stride, poll_interrupt);
    }
  });
}

void push(Stream stream, const Job& job, const WalkPanel& panel, int steps, int teams, double mean_degree,
          Address scratch, Address last_rows, Address short_rows, Node short_size) {
  const double edges_in_a_tile = mean_degree * std::min(1.0, double(PushWalks::kTile) / job.width);
  int threads_an_entry = 1;
  while (threads_an_entry < 32 && 6 * threads_an_entry < edges_in_a_tile) threads_an_entry *= 2;
  const PushWalks kernel{
      job, panel, steps, threads_an_entry, at<int>(scratch), at<float>(last_rows), at<int>(short_rows), short_size};
  const int team_size = job.width > 4096 ? kMaxTeamSize : job.width > 256 ? 128 : 32;
  run_on(stream, [&](const auto& runner) { runner.teams(teams, team_size, kernel.shared_bytes(), kernel); });
}

void pull(Stream stream, const Job& job, const WalkPanel& panel, int first_step, int last_step, Address rows,
          Address spare) {
  run_on(stream, [&](const auto& runner) {
    pull_walks(runner, job, panel, first_step, last_step, at<float>(rows), at<float>(spare), poll_interrupt);
  });
}

}  // namespace

PYBIND11_MODULE(_graph_cuda, module) {
  using namespace py::literals;
  module.attr("GROUP_ROWS") = kGroupRows;
  module.attr("LIST_WORDS") = PushWalks::kListWords;

  py::class_<Job>(module, "Job")
      .def(py::init(&make_job), "out_edges"_a, "in_edges"_a, "component"_a, "sources"_a, "groups"_a, "group_count"_a,
           "width"_a);
  py::class_<Search>(module, "Search")
      .def(py::init([](Node begin, Node nodes, Node width, int sources, int cap, Address scratch) {
             return Search(begin, nodes, width, sources, cap, at<char>(scratch));
           }),
           "begin"_a, "nodes"_a, "width"_a, "sources"_a, "cap"_a, "scratch"_a = 0)
      .def_readonly("bytes", &Search::bytes);
  py::class_<WalkPanel>(module, "WalkPanel")
      .def(py::init([] { return WalkPanel{}; }))
      .def(py::init([](Address steps, int slots, bool scaled, Address out, Index slot_stride, Index row_stride) {
             return WalkPanel{at<int>(steps), slots, scaled, at<float>(out), slot_stride, row_stride};
           }),
           "steps"_a, "slots"_a, "scaled"_a, "out"_a, "slot_stride"_a, "row_stride"_a);

  module.def("hops", &hops, "stream"_a, "job"_a, "search"_a, "unreachable"_a, "out"_a, "item_size"_a, "stride"_a);
  module.def("push", &push, "stream"_a, "job"_a, "panel"_a, "steps"_a, "teams"_a, "mean_degree"_a, "scratch"_a,
             "last_rows"_a = 0, "short_rows"_a = 0, "short_size"_a = 0);
  module.def("pull", &pull, "stream"_a, "job"_a, "panel"_a, "first_step"_a, "last_step"_a, "rows"_a, "spare"_a);
}

}  // namespace sizegen::cuda
