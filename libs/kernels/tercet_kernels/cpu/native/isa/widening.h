// Multiplies by a quantized weight in float32. The bits are those of a matmul by the weight's values.
#pragma once

#include "codes.h"
#include "streams.h"

namespace tercet {
namespace {

// Up to so many rows, weights go from their codes to the products without leaving the registers.
constexpr int kMaxDirectRows = kMaxTileRows / 3;
// For more, this much of a panel's depth is widened at a time, into the first-level cache.
constexpr int64_t kSliceDepth = 4096 / kPanelWidth;

template <int kCount, int kRows, Code kCode>
__attribute__((noinline)) void MultiplyDirectly(const float* x, const CodePanel* panels, int64_t depth,
                                                PanelRow (*sums)[kRows]) {
  Vec left[kCount][kRows] = {}, right[kCount][kRows] = {};
  const auto add_row = [&](int i, uint64_t k, int j, PanelRow weights) __attribute__((always_inline)) {
    const float* run = x + k / kLineFloats * kRows * kLineFloats + k % kLineFloats;
    TERCET_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec input = Splat(run[r * kLineFloats + j]);
      left[i][r] = Fma(input, weights.left, left[i][r]);
      right[i][r] = Fma(input, weights.right, right[i][r]);
    }
  };
  CodePanel::ForEachRow<kCode, kCount, kCount == 1>(panels, 0, depth, add_row);
  TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
    TERCET_UNROLL for (int r = 0; r < kRows; ++r) sums[i][r] = {left[i][r], right[i][r]};
  }
}

// With more rows, or with codes that take longer to widen, arithmetic is the bound and streams gain nothing.
void MultiplyRowByInt8(const MatmulJob& job, const float* tile, int64_t first_panel, int64_t stride) {
  MultiplyStreams<1>(job, first_panel, stride, [&](const int64_t* panels, int, auto* sums) {
    CodePanel streams[kStreams];
    for (int i = 0; i < kStreams; ++i) streams[i] = CodePanel(job.weight, panels[i] * kPanelWidth);
    MultiplyDirectly<kStreams, 1, Code::kInt8>(tile, streams, job.weight.depth, sums);
  });
}

__attribute__((noinline)) void Widen(const CodePanel panel, Code code, int64_t first, int64_t end,
                                     PanelRow* slice) {
  WithCode(code, [&](auto known) {
    CodePanel::ForEachRow<known(), 1, false>(&panel, first, end, [&](int, int64_t k, int j, PanelRow weights) {
      slice[k - first + j] = weights;
    });
  });
}

// Carries on the chains in `sums`.
template <int kRows>
__attribute__((noinline)) void MultiplySlice(const float* x, const PanelRow* slice, int64_t depth,
                                             Prefetch prefetch, PanelRow* sums) {
  Vec left[kRows], right[kRows];
  TERCET_UNROLL for (int r = 0; r < kRows; ++r) left[r] = sums[r].left, right[r] = sums[r].right;
  for (int64_t line = 0; line < depth; line += kLineFloats, x += kRows * kLineFloats) {
    const int64_t count = Least(kLineFloats, depth - line);
    for (int64_t k = 0; k < count; ++k, ++slice, prefetch.address += prefetch.stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address), 0, kToSecondLevel);
      __builtin_prefetch(x + (kRows + k) * kLineFloats);
      const Vec left_weights = slice->left, right_weights = slice->right;
      TERCET_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec input = Splat(x[r * kLineFloats + k]);
        left[r] = Fma(input, left_weights, left[r]);
        right[r] = Fma(input, right_weights, right[r]);
      }
    }
  }
  TERCET_UNROLL for (int r = 0; r < kRows; ++r) sums[r] = {left[r], right[r]};
}

// Writes the sums of each row of a range of tiles. `first_rows` has one more entry than there are tiles.
void MultiplyWidened(const MatmulJob& job, const float* tiles, const int64_t* first_rows, int64_t num_tiles,
                     const CodePanel& panel, PanelRow* sums) {
  const int64_t depth = job.weight.depth, num_rows = first_rows[num_tiles] - first_rows[0];
  if (num_tiles == 1 && num_rows <= kMaxDirectRows) {
    return WithCode(job.weight.code, [&](auto code) {
      WithCount<kMaxDirectRows>(num_rows, [&](auto rows) {
        PanelRow own[1][rows()];
        MultiplyDirectly<1, rows(), code()>(tiles + first_rows[0] * job.packed_row_size, &panel, depth, own);
        std::memcpy(sums, own, sizeof own);
      });
    });
  }
  for (int64_t row = 0; row < num_rows; ++row) sums[row] = {Vec{}, Vec{}};
  const int64_t stride = CeilDiv(panel.row_bytes(), num_tiles);
  for (int64_t first = 0; first < depth; first += kSliceDepth) {
    const int64_t count = Least(kSliceDepth, depth - first);
    PanelRow slice[kSliceDepth];
    Widen(panel, job.weight.code, first, first + count, slice);
    // The tiles share the fetching of a later slice.
    const auto later = reinterpret_cast<uintptr_t>(panel.codes()) + first * panel.row_bytes() + kStreamAheadBytes;
    for (int64_t tile = 0; tile < num_tiles; ++tile) {
      WithCount<kMaxTileRows>(first_rows[tile + 1] - first_rows[tile], [&](auto rows) {
        MultiplySlice<rows()>(tiles + first_rows[tile] * job.packed_row_size + first * rows(), slice, count,
                              {later + tile * count * stride, stride}, sums + first_rows[tile] - first_rows[0]);
      });
    }
  }
}

void MultiplyQuantized(const MatmulJob& job, const MatmulTask& task) {
  constexpr int64_t kMaxTilesAtOnce = 12;  // Their sums are on the stack.
  const Fusion fusion = job.fusion;
  const int64_t width = job.OutWidth();
  for (int64_t tile = task.first_tile; tile < task.end_tile; tile += kMaxTilesAtOnce) {
    const int64_t num_tiles = Least(kMaxTilesAtOnce, task.end_tile - tile);
    int64_t first_rows[kMaxTilesAtOnce + 1];
    for (int64_t i = 0; i <= num_tiles; ++i) first_rows[i] = job.FirstRow(tile + i);
    const auto multiply = [&](int64_t weight_column, PanelRow* sums) {
      MultiplyWidened(job, task.tiles, first_rows, num_tiles, CodePanel(job.weight, weight_column), sums);
    };
    for (int64_t column = task.first_column; column < task.end_column; column += kPanelWidth) {
      const int64_t num_rows = first_rows[num_tiles] - first_rows[0], start = first_rows[0] * width + column;
      PrefetchResults(job, start, num_rows);
      PanelRow sums[kMaxTilesAtOnce * kMaxTileRows];
      multiply(column, sums);
      if (fusion.is_gated) {  // The gates wait in the result until their other halves are ready.
        StoreResults(job, start, num_rows, width - column, sums, Activate{});
        multiply(column + width, sums);
      }
      if (fusion.HasBiasOrGelu()) AddBiasAndGelu(job, column, num_rows, sums);
      StoreResults(job, start, num_rows, width - column, sums, Complete{fusion, job.out});
    }
  }
}

void UnpackQuantizedRow(const Weight& weight, int64_t row, float* out) {
  const int64_t column = row % kPanelWidth;
  const CodePanel panel(weight, row - column);
  for (int64_t first = 0; first < weight.depth; first += kSliceDepth) {
    const int64_t count = Least(kSliceDepth, weight.depth - first);
    PanelRow slice[kSliceDepth];
    Widen(panel, weight.code, first, first + count, slice);
    for (int64_t k = 0; k < count; ++k) {
      out[first + k] = LoadBits<float>(reinterpret_cast<const char*>(slice + k) + column * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace tercet
