// A few rows are bound by the reading of the weight, and memory serves several streams faster than one.
// On Zen 3, prefetching only slows them. Zen 5 is the other way round: see `prefetches_far`.
#pragma once

#include "matmul.h"

namespace tercet {
namespace {

// Takes the arguments of FewRows' `multiply`, and multiply(the weight's panels, how many of them count, their sums).
// The other panels are the first again, and their sums are dropped.
template <int kRows, typename Body>
TERCET_INLINE void MultiplyStreams(const MatmulJob& job, int64_t first_panel, int64_t stride, Body multiply) {
  const int64_t width = job.OutWidth();
  int64_t panels[kStreams];
  int count = 0;
  for (int64_t panel = first_panel; panel * kPanelWidth < width; panel += stride) {
    panels[count++] = panel;
    if (job.fusion.is_gated) panels[count++] = panel + width / kPanelWidth;
  }
  for (int i = count; i < kStreams; ++i) panels[i] = first_panel;
  PanelRow sums[kStreams][kRows] = {};
  multiply(panels, count, sums);
  count = 0;
  for (int64_t column = first_panel * kPanelWidth; column < width; column += stride * kPanelWidth) {
    if (job.fusion.is_gated) StoreResults(job, column, kRows, width - column, sums[count++], Activate{});
    if (job.fusion.HasBiasOrGelu()) AddBiasAndGelu(job, column, kRows, sums[count]);
    StoreResults(job, column, kRows, width - column, sums[count++], Complete{job.fusion, job.out});
  }
}

}  // namespace
}  // namespace tercet
