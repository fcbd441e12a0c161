// A matmul's task on a quantized weight: its panels, and what is fused with them.
#pragma once

#include "integers.h"
#include "widening.h"

namespace tercet {
namespace {

constexpr int64_t kMaxTilesAtOnce = 12;  // Their sums are on the stack.

void MultiplyQuantized(const MatmulJob& job, const float* tiles, int64_t first_tile, int64_t end_tile,
                       int64_t first_column, int64_t end_column) {
  const Fusion fusion = job.fusion;
  const int64_t width = job.OutWidth();
  for (int64_t tile = first_tile; tile < end_tile; tile += kMaxTilesAtOnce) {
    const int64_t num_tiles = Least(kMaxTilesAtOnce, end_tile - tile);
    int64_t first_rows[kMaxTilesAtOnce + 1];
    for (int64_t i = 0; i <= num_tiles; ++i) first_rows[i] = job.FirstRow(tile + i);
    const auto multiply = [&](int64_t weight_column, PanelRow* sums) {
      const CodePanel panel(job.weight, weight_column);
      if (job.weight.rounds_input) return MultiplyRounded(job, tiles, first_rows, num_tiles, panel, sums);
      MultiplyWidened(job, tiles, first_rows, num_tiles, panel, sums);
    };
    for (int64_t column = first_column; column < end_column; column += kPanelWidth) {
      const int64_t num_rows = first_rows[num_tiles] - first_rows[0], start = first_rows[0] * width + column;
      PrefetchResults(job, start, num_rows);
      PanelRow sums[kMaxTilesAtOnce * kMaxTileRows];
      multiply(column, sums);
      if (fusion.is_gated) {  // The gates wait in the result until their other halves are ready.
        StoreResults(job, start, num_rows, width - column, sums, Activate{});
        multiply(column + width, sums);
      }
      StoreResults(job, start, num_rows, width - column, sums, Complete{fusion, job.out});
    }
  }
}

}  // namespace
}  // namespace tercet
