// Python bindings. sizegen/_graph/cpu.py allocates the results.
#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include "cpu/graph/arguments.h"
#include "cpu/graph/hops.h"
#include "cpu/graph/near.h"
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

// The stride of a single element is never used, and may be anything.
template <class T>
Index stride(const Strided<T>& array, int axis) {
  return array.shape(axis) > 1 ? array.strides(axis) / static_cast<Index>(sizeof(T)) : 0;
}

Edges view_edges(const EdgeArrays& arrays, Index size) {
  const auto& [starts, nodes, probability] = arrays;
  require_array("starts", starts, {size + 1});
  require_array("nodes", nodes, {starts.data()[size]});
  require_array("probability", probability, {starts.data()[size]});
  return {starts.data(), nodes.data(), probability.data()};
}

// A job, with the objects that it points into kept alive.
struct BoundJob : Job {
  py::tuple owners;
};

BoundJob make_job(EdgeArrays out, EdgeArrays in, Packed<Node> component, bool weighted, Packed<Node> sources,
                  Packed<Index> bounds, ThreadPool pool, const std::string& instruction_set,
                  std::shared_ptr<Memory> memory) {
  const Index size = std::get<0>(out).size() - 1;
  require(size >= 0 && size <= kMaxNodes && std::get<0>(in).size() == size + 1, "the number of nodes is invalid");
  require_array("component", component, {component.size() ? size : 0});
  require_array("sources", sources, {1});
  require_array("bounds", bounds, {2});
  const Graph graph{Node(size), view_edges(out, size), view_edges(in, size),
                    component.size() ? component.data() : nullptr, weighted};
  BoundJob job{{graph, sources.data(), sources.size(), bounds.data(), bounds.size() - 1, pool,
                kernels_for(instruction_set), *memory},
               py::make_tuple(out, in, component, sources, bounds, memory)};
  require_valid(job);
  return job;
}

Packed<std::uint8_t> allocate(Memory& memory, Index bytes) {
  require(bytes >= 0, "bytes must not be negative");
  auto* const buffer = new Memory::Buffer(memory.allocate(bytes));
  const py::capsule owner(buffer, [](void* buffer) { delete static_cast<Memory::Buffer*>(buffer); });
  return Packed<std::uint8_t>(bytes, static_cast<std::uint8_t*>(buffer->get()), owner);
}

void run_byte_hops(const BoundJob& job, int cap, Strided<std::uint8_t> out) {
  require(cap >= 0 && cap <= kMaxByteHops, "cap does not fit a byte");
  require_array("out", out, {job.rows, job.width()}, 0);
  byte_hops(job, cap, out.mutable_data(), stride(out, 1));
}

void run_wide_hops(const BoundJob& job, std::int32_t cap, std::int32_t unreachable, Strided<std::int32_t> out) {
  require_array("out", out, {job.rows, job.width()});
  wide_hops(job, {cap, unreachable, out.mutable_data(), stride(out, 0), stride(out, 1)});
}

bool run_count_walks(const BoundJob& job, Index k, double effort, Index most_skipped, Packed<Index> counts) {
  require_array("counts", counts, {job.rows});
  return count_walks(job, k, effort, most_skipped, counts.mutable_data());
}

void run_sparse_walks(const BoundJob& job, Index k, Packed<Index> starts, Packed<Node> columns, Packed<float> values) {
  require_array("starts", starts, {job.rows + 1});
  const Index *const first = starts.data(), *const last = first + job.rows;
  require(*first == 0 && std::is_sorted(first, last + 1), "starts must rise from 0");
  require_array("columns", columns, {*last});
  require_array("values", values, {*last});
  sparse_walks(job, k, first, columns.mutable_data(), values.mutable_data());
}

Index run_tiled_walks(const BoundJob& job, const std::vector<Index>& steps, Packed<Index> places, Packed<Index> starts,
                      Packed<std::uint64_t> entries) {
  require_array("places", places, {job.rows});
  require_array("starts", starts, {Index(steps.size()), 1, 1});
  require_array("entries", entries, {0});
  return tiled_walks(job, checked_powers(steps, true),
                     {places.mutable_data(), starts.mutable_data(), starts.shape(1), starts.shape(2),
                      entries.mutable_data(), entries.size()});
}

void run_dense_walks(const BoundJob& job, const std::vector<Index>& steps, bool scaled, Strided<float> out) {
  require_array("out", out, {Index(steps.size()), job.rows, job.width()}, 1);
  dense_walks(job, checked_powers(steps, scaled), out.mutable_data(), stride(out, 0), stride(out, 2));
}

void require_all_nodes(const Job& job) {
  require(job.rows == job.graph.size && job.bounds[0] == 0 && job.bounds[job.segments] == job.rows,
          "the job must cover every node");
}

Packed<Node> run_cluster_order(const BoundJob& job) {
  require_all_nodes(job);
  Packed<Node> order(job.rows);
  cluster_order(job, order.mutable_data());
  return order;
}

py::tuple run_near_nodes(const BoundJob& job, const std::vector<Index>& first_rows, int reach, Index most_nodes) {
  require_all_nodes(job);
  require(reach >= 0 && reach <= kMaxByteHops, "reach does not fit a byte");
  for (const Index row : first_rows) require(row >= 0 && row < job.rows, "a tile starts outside the rows");
  std::vector<NearNodes> tiles = near_nodes(job, first_rows, reach, most_nodes);
  Packed<Index> starts(tiles.size() + 1);
  Index* start = starts.mutable_data();
  for (std::size_t tile = start[0] = 0; tile < tiles.size(); ++tile) start[tile + 1] = start[tile] + tiles[tile].nodes.size();
  Packed<Node> nodes(start[tiles.size()]);
  Packed<std::uint8_t> hops({start[tiles.size()], Index{kTileSources}});
  for (NearNodes& tile : tiles) {
    std::copy(tile.nodes.begin(), tile.nodes.end(), nodes.mutable_data() + *start);
    std::copy(tile.hops.begin(), tile.hops.end(), hops.mutable_data() + *start++ * kTileSources);
    tile = {};
  }
  return py::make_tuple(starts, nodes, hops);
}

// Small allocations fail with the standard library's own error, whose message is only its name.
void name_lack_of_memory(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const OutOfMemory& named) {
    PyErr_SetString(PyExc_MemoryError, named.what());
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, "the graph kernels ran out of memory; use fewer rows at a time");
  }
}

}  // namespace

PYBIND11_MODULE(_graph_cpu, module) {
  py::register_local_exception_translator(name_lack_of_memory);
  auto exact = [](const char* name) { return py::arg(name).noconvert(); };
  py::class_<Memory, std::shared_ptr<Memory>>(module, "Memory")
      .def(py::init())
      .def("allocate", &allocate, py::arg("bytes"));
  py::class_<BoundJob>(module, "Job")
      .def(py::init(&make_job), exact("out_edges"), exact("in_edges"), exact("component"), py::arg("weighted"),
           exact("sources"), exact("bounds"), py::arg("pool"), py::arg("instruction_set"),
           py::arg("memory").none(false))
      .def("byte_hops", &run_byte_hops, py::arg("cap"), exact("out"))
      .def("wide_hops", &run_wide_hops, py::arg("cap"), py::arg("unreachable"), exact("out"))
      .def("cluster_order", &run_cluster_order)
      .def("near_nodes", &run_near_nodes, py::arg("first_rows"), py::arg("reach"), py::arg("most_nodes"))
      .def("count_walks", &run_count_walks, py::arg("k"), py::arg("effort"), py::arg("most_skipped"), exact("counts"))
      .def("sparse_walks", &run_sparse_walks, py::arg("k"), exact("starts"), exact("columns"), exact("values"))
      .def("tiled_walks", &run_tiled_walks, py::arg("steps"), exact("places"), exact("starts"), exact("entries"))
      .def("dense_walks", &run_dense_walks, py::arg("steps"), py::arg("scaled"), exact("out"));
}

}  // namespace sizegen::graph
