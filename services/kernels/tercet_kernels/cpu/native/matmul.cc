// Cuts a matmul into tasks: a band of row tiles times a few panels of the weight.
#include <algorithm>
#include <atomic>
#include <utility>

#include "operations.h"
#include "scratch.h"

namespace tercet {
namespace {

// A band of activations stays in the second-level cache while the weight streams past it.
constexpr int64_t kBandBytes = 256 << 10;
// However deep the rows, a band has enough tiles to hide the reading of the weight.
constexpr int64_t kMinBandTiles = 4;
constexpr int64_t kTaskColumns = 32;
// Up to so many rows, each thread packs its own copy of the input, and none waits for another to.
constexpr int64_t kMaxPrivateRows = 32;

// Packs them once for each thread and `job_number`.
const float* PrivateTiles(const Kernels& kernels, const MatmulJob& job, uint64_t job_number) {
  thread_local Scratch scratch;
  thread_local uint64_t packed_number = 0;
  float* tiles = scratch.Floats(job.num_rows * job.PackedRowSize());
  if (std::exchange(packed_number, job_number) != job_number) {
    for (int64_t tile = 0; tile < job.num_tiles; ++tile) kernels.pack_tile(job, tile, tiles);
  }
  return tiles;
}

const float* SharedTiles(const Backend& backend, const MatmulJob& job) {
  thread_local Scratch scratch;
  float* tiles = scratch.Floats(job.num_rows * job.PackedRowSize());
  ForEachRow(backend.pool, job.num_tiles, backend.kernels.max_tile_rows * job.PackedRowSize(),
             [&](int64_t tile) { backend.kernels.pack_tile(job, tile, tiles); });
  return tiles;
}

FewRows FewRowsFor(const Kernels& kernels, const Weight& weight) {
  if (weight.panel_starts) return kernels.compact.few;
  return weight.code == Code::kInt8 ? kernels.few_int8 : FewRows{};
}

}  // namespace

void Matmul(const Backend& backend, const float* x, int64_t num_rows, const Weight& weight,
            const Fusion& fusion, float* out) {
  if (num_rows == 0) return;
  const Kernels& kernels = backend.kernels;
  const MatmulJob job{weight, fusion, x, num_rows, CeilDiv(num_rows, kernels.max_tile_rows), out};
  static std::atomic<uint64_t> num_jobs = 0;
  const uint64_t job_number = ++num_jobs;
  if (const FewRows few = FewRowsFor(kernels, weight); num_rows <= few.max_rows) {
    // A task's panels lie far apart, so that the next task goes on from where each of them ends.
    const int64_t num_panels = CeilDiv(job.OutWidth(), kernels.panel_width);
    const int64_t num_tasks = CeilDiv(num_panels, kStreams / (fusion.is_gated ? 2 : 1));
    return backend.pool.ForEach(num_tasks, [=, &kernels](int64_t task) {
      few.multiply(job, PrivateTiles(kernels, job, job_number), task, num_tasks);
    });
  }
  const float* shared = num_rows > kMaxPrivateRows ? SharedTiles(backend, job) : nullptr;

  const int64_t tile_bytes = kernels.max_tile_rows * job.PackedRowSize() * SizeOf(Dtype::kFloat32);
  const int64_t num_bands = CeilDiv(job.num_tiles, std::max(kMinBandTiles, kBandBytes / tile_bytes));
  const int64_t band_tasks = CeilDiv(job.OutWidth(), kTaskColumns);
  // Captured by value, so that a helper finds it all in neighbouring lines.
  backend.pool.ForEach(num_bands * band_tasks, [=, &kernels](int64_t task) {
    const int64_t band = task / band_tasks, column = task % band_tasks * kTaskColumns;
    const float* tiles = shared ? shared : PrivateTiles(kernels, job, job_number);
    const int64_t first_tile = band * job.num_tiles / num_bands, end_tile = (band + 1) * job.num_tiles / num_bands;
    const int64_t end_column = std::min(column + kTaskColumns, job.OutWidth());
    if (!job.weight.panel_starts) return kernels.multiply(job, tiles, first_tile, end_tile, column, end_column);
    thread_local Scratch scratch;
    float* plain = scratch.Floats(job.weight.depth * kernels.panel_width / 2);
    kernels.compact.multiply(job, tiles, first_tile, end_tile, column, end_column, plain);
  });
}

}  // namespace tercet
