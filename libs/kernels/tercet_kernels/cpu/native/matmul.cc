// Cuts a matmul into tasks: a band of row tiles times a few panels of the weight.
#include <algorithm>

#include "epilogue.h"
#include "input_tiles.h"
#include "operations.h"
#include "scratch.h"

namespace tercet {
namespace {

// A band of activations stays in the second-level cache while the weight streams past it.
constexpr int64_t kBandBytes = 256 << 10;
// Each band restores a compact weight again. Processors that prefetch far read a larger band fast enough from their
// third-level cache.
constexpr int64_t kFarBandBytes = 2 << 20;
constexpr int64_t kTaskColumns = 32;

}  // namespace

void ApplyToRows(const Backend& backend, const Fusion& fusion, const float* x, int64_t num_rows, int64_t width,
                 float* out) {
  const auto apply = EpilogueKernels::InUse(backend.kernels).apply;
  ForEachRow(backend.pool, num_rows, width, [&](int64_t row) { apply(fusion, row, width, x, out); });
}

void Matmul(const Backend& backend, const float* x, int64_t num_rows, const Weight& weight,
            const Fusion& fusion, float* out) {
  if (num_rows == 0) return;
  if (weight.uses_amx && fusion.HasBiasOrGelu()) {  // AMX's loops have no place for them.
    AmxMatmul(backend, x, num_rows, weight, {.norm_weight = fusion.norm_weight, .norm_eps = fusion.norm_eps}, out);
    return ApplyToRows(backend, fusion, out, num_rows, weight.num_outputs, out);
  }
  if (weight.uses_amx) return AmxMatmul(backend, x, num_rows, weight, fusion, out);
  const MatmulKernels& kernels = backend.For(weight);
  const int64_t panel_width = backend.kernels.panel_width;
  const int64_t num_tiles = CeilDiv(num_rows, kernels.max_tile_rows);
  const MatmulJob job{weight, fusion, x, num_rows, num_tiles, kernels.packed_row_size(weight.depth), out,
                      backend.prefetches_far};
  const InputTiles tiles(backend.pool, job, kernels.pack_tile);
  if (num_rows <= kernels.few.max_rows && !job.prefetches_far) {
    // A task's panels lie far apart, so that the next task goes on from where each of them ends.
    const int64_t num_panels = CeilDiv(job.OutWidth(), panel_width);
    const int64_t num_tasks = CeilDiv(num_panels, kStreams / (fusion.is_gated ? 2 : 1));
    return backend.pool.ForEach(num_tasks, [=, &kernels](int64_t task) {
      kernels.few.multiply(job, tiles.For(job), task, num_tasks);
    });
  }

  const int64_t band_bytes = job.prefetches_far && weight.panel_starts ? kFarBandBytes : kBandBytes;
  const int64_t rows_that_fit = band_bytes / (job.packed_row_size * SizeOf(Dtype::kFloat32));
  // However deep the rows, a band has enough to hide the reading of the weight. Wider vectors need more.
  const int64_t band_rows = std::max(rows_that_fit, 3 * panel_width / 2);
  const int64_t num_bands = CeilDiv(job.num_tiles, std::max<int64_t>(band_rows / kernels.max_tile_rows, 1));
  const int64_t band_tasks = CeilDiv(job.OutWidth(), kTaskColumns);
  // Captured by value, so that a helper finds it all in neighbouring lines.
  backend.pool.ForEach(num_bands * band_tasks, [=, &kernels](int64_t task) {
    const int64_t band = task / band_tasks, column = task % band_tasks * kTaskColumns;
    const int64_t first_tile = band * job.num_tiles / num_bands, end_tile = (band + 1) * job.num_tiles / num_bands;
    const int64_t end_column = std::min(column + kTaskColumns, job.OutWidth());
    thread_local Scratch scratch;
    float* plain = job.weight.panel_starts ? scratch.Floats(job.weight.InputSize() * panel_width / 2) : nullptr;
    kernels.multiply(job, {tiles.For(job), first_tile, end_tile, column, end_column, plain});
  });
}

}  // namespace tercet
