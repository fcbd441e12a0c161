// Cuts a matmul into tasks: a band of row tiles times a few panels of the weight.
#include <algorithm>
#include <cstring>
#include <vector>

#include "operations.h"
#include "scratch.h"

namespace tercet {
namespace {

// A band of activations stays in the second-level cache while the weight streams past it.
constexpr int64_t kBandBytes = 256 << 10;
// However deep the rows, a band has enough tiles to hide the reading of the weight.
constexpr int64_t kMinBandTiles = 4;
constexpr int64_t kTaskColumns = 32;

void PackTile(const float* x, int64_t num_rows, int64_t depth, float* tile) {
  const int64_t whole = depth - depth % kLineFloats;
  for (int64_t row = 0; row < num_rows; ++row, x += depth, tile += kLineFloats) {
    for (int64_t k = 0; k < whole; k += kLineFloats) std::memcpy(tile + k * num_rows, x + k, kLineBytes);
    std::copy(x + whole, x + depth, tile + whole * num_rows);
  }
}

}  // namespace

void Matmul(const Backend& backend, const float* x, int64_t num_rows, const Weight& weight, float* out) {
  if (num_rows == 0) return;
  const Kernels& kernels = backend.kernels;
  const int64_t num_tiles = CeilDiv(num_rows, kernels.max_tile_rows);
  std::vector<int64_t> starts(num_tiles + 1);
  for (int64_t tile = 0; tile <= num_tiles; ++tile) starts[tile] = tile * num_rows / num_tiles;

  thread_local Scratch scratch;
  const int64_t row_size = RoundUp(weight.depth, kLineFloats), tile_size = kernels.max_tile_rows * row_size;
  float* tiles = scratch.Floats(num_rows * row_size);
  ForEachRow(backend.pool, num_tiles, tile_size, [&](int64_t tile) {
    const int64_t row = starts[tile], count = starts[tile + 1] - row;
    float* packed = tiles + row * row_size;
    if (!weight.is_paired) return PackTile(x + row * weight.depth, count, weight.depth, packed);
    for (int64_t i = 0; i < count; ++i) {
      const float* values = x + (row + i) * 2 * weight.depth;
      kernels.round_to_pairs(values, weight.depth, packed + i * kLineFloats, count * kLineFloats);
    }
  });

  const MatmulJob job{tiles, starts.data(), weight, out};
  const int64_t band_tiles = std::max(kMinBandTiles, kBandBytes / (tile_size * SizeOf(Dtype::kFloat32)));
  const int64_t num_bands = CeilDiv(num_tiles, band_tiles);
  const int64_t num_panels = CeilDiv(weight.num_outputs, kernels.panel_width);
  const int64_t task_panels = kTaskColumns / kernels.panel_width;
  const int64_t band_tasks = CeilDiv(num_panels, task_panels);
  backend.pool.ForEach(num_bands * band_tasks, [&](int64_t task) {
    const int64_t band = task / band_tasks, panel = task % band_tasks * task_panels;
    kernels.multiply(job, band * num_tiles / num_bands, (band + 1) * num_tiles / num_bands, panel,
                     std::min(panel + task_panels, num_panels));
  });
}

}  // namespace tercet
