// Launches the graph kernels.
#include "cuda/kernels.cuh"

#include "cuda/pull_walks.cuh"
#include "cuda/runners.cuh"

namespace sizegen::cuda {

template <class Work>
static void run_on(Stream stream, Work work) {
  stream ? work(Device(stream->first, stream->second)) : work(Host{});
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

std::pair<int, int> cuda_version() { return {CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10}; }

// Asking about a kernel makes the driver load its code.
std::optional<std::pair<std::string, std::string>> probe(int device) {
  cudaFuncAttributes attributes;
  cudaError_t status = cudaSetDevice(device);
  if (status == cudaSuccess) status = cudaFuncGetAttributes(&attributes, run_teams<PushWalks>);
  if (status == cudaSuccess) return std::nullopt;
  cudaGetLastError();  // or a launch on another device would report it
  return {{cudaGetErrorName(status), cudaGetErrorString(status)}};
}

}  // namespace sizegen::cuda
