// Each output is one chain of multiply-adds along the depth, in a lane of its own. So its bits are
// the same in a tile of any shape.
#pragma once

#include "gelu.h"
#include "pairs.h"
#include "rowwise.h"

namespace tercet {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kMaxTileRows = kAccumulators / 2;

// How far a tile that is bound by memory reads ahead of itself.
constexpr int64_t kStreamAheadBytes = 8192;
// Reads from memory stop at the second-level cache, which can wait for more lines at once than the first.
// They go on to the first when they are so many of a panel's rows away.
constexpr int64_t kNearRows = 16;
// With `prefetches_far`, a lone tile has no stop at the second level, and reads so much further ahead into the first.
constexpr int64_t kFarBytes = 5120;

struct PanelRow {
  Vec left, right;
};

template <typename T>
TERCET_INLINE PanelRow LoadPanelRow(const T* from) {
  return {Load(from), Load(from + kLanes)};
}

TERCET_INLINE PanelRow Widened(Words bfloat16s) { return {Vec(bfloat16s << 16), Vec(bfloat16s & 0xffff0000)}; }
TERCET_INLINE PanelRow LoadPanelRow(const Bfloat16* from) { return Widened(LoadBits<Words>(from)); }

// Through memory, since GCC 12 can miscompile a vector subscript that is not constant.
TERCET_INLINE float ColumnOf(PanelRow row, int64_t column) {
  float values[kPanelWidth];
  Store(values, row.left);
  Store(values + kLanes, row.right);
  return values[column];
}

int64_t PackedRowSize(int64_t depth) { return RoundUp(depth, kLineFloats); }

void PackTile(const MatmulJob& job, int64_t tile, float* tiles) {
  const int64_t first_row = job.FirstRow(tile), num_rows = job.FirstRow(tile + 1) - first_row;
  const float* const norm_weight = job.fusion.norm_weight;
  WithElement(job.weight.dtype, job.weight.is_paired, [&]<typename T>(T) {
    constexpr uint64_t kLineValues = kLineFloats * kValuesIn<T>;
    const int64_t size = job.weight.depth * kValuesIn<T>;
    for (int64_t row = 0; row < num_rows; ++row) {
      const float* x = job.x + (first_row + row) * size;
      float* lines = tiles + first_row * job.packed_row_size + row * kLineFloats;
      const float scale = norm_weight ? InverseRms(x, size, job.fusion.norm_eps) : 1;
      for (int64_t i = 0; i < size; i += kLanes) {
        Vec values = LoadUpTo(x + i, size - i);
        if (norm_weight) values = values * scale * LoadUpTo(norm_weight + i, size - i);
        StoreFactors<T>(lines + i / kLineValues * num_rows * kLineFloats, i % kLineValues, values);
      }
    }
  });
}

// Weights that a tile asks the cache for while it works, `stride` bytes further at each depth.
struct Prefetch {
  uintptr_t address;
  int64_t stride;
  int64_t lead = 0;  // Bytes by which it reads further ahead into the first-level cache.
};

struct Ready {
  TERCET_INLINE void operator()(int64_t) const {}
};

// Before it reads each kLineFloats rows of the panel, it calls prepare(how many values of the depth they hold).
template <int kRows, typename T, typename Prepare = Ready>
__attribute__((noinline)) void MultiplyTile(const float* x, const T* panel, int64_t depth, Prefetch prefetch,
                                            PanelRow* sums, Prepare prepare = {}) {
  Vec left[kRows], right[kRows];
  TERCET_UNROLL for (int r = 0; r < kRows; ++r) left[r] = right[r] = Vec{};
  for (int64_t line = 0; line < depth; line += kLineFloats, x += kRows * kLineFloats) {
    const int64_t count = Least(kLineFloats, depth - line);
    prepare(count * kValuesIn<T>);
    for (int64_t k = 0; k < count; ++k, panel += kPanelWidth, prefetch.address += prefetch.stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address), 0, kToSecondLevel);
      const T* const near = panel + kNearRows * kPanelWidth + uint64_t(prefetch.lead) / sizeof(T);
      __builtin_prefetch(near);
      if constexpr (kPanelWidth * sizeof(T) > kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address + prefetch.stride / 2), 0,
                           kToSecondLevel);
        __builtin_prefetch(near + kLanes);
      }
      const PanelRow weights = LoadPanelRow(panel);
      TERCET_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec input = Splat(x[r * kLineFloats + k]);
        left[r] = Accumulate<T>(input, weights.left, left[r]);
        right[r] = Accumulate<T>(input, weights.right, right[r]);
      }
    }
  }
  TERCET_UNROLL for (int r = 0; r < kRows; ++r) sums[r] = {left[r], right[r]};
}

// Only the first tile would miss the cache, so the tiles share the fetching of the next panel.
// A tile that prefetches far asks the second level only for a line that it has, which spares its loop a branch.
TERCET_INLINE Prefetch PlanPrefetch(const MatmulJob& job, const void* panel, int64_t bytes, int64_t depth, int64_t tile,
                                    int64_t num_tiles) {
  const auto address = reinterpret_cast<uintptr_t>(panel);
  if (num_tiles == 1 && job.prefetches_far) return {reinterpret_cast<uintptr_t>(&job), 0, kFarBytes};
  const int64_t stride = CeilDiv(bytes, depth * num_tiles);
  return {address + (num_tiles == 1 ? kStreamAheadBytes : bytes + tile * depth * stride), stride};
}

// A panel's results for some rows begin at index `start`. These lines are often in another core's cache.
TERCET_INLINE void PrefetchResults(const MatmulJob& job, int64_t start, int64_t num_rows) {
  const int64_t width = job.OutWidth();
  for (int64_t row = 0; row < num_rows; ++row) {
    for (int64_t i = 0; i < kPanelWidth; i += kLineFloats) {
      __builtin_prefetch(job.out + start + row * width + i, /*for writing*/ 1);
      if (job.fusion.addend) __builtin_prefetch(job.fusion.addend + start + row * width + i);
    }
  }
}

// What lands at an index of the result is finish(sums, that index, how many columns are left).
template <typename Finish>
TERCET_INLINE void StoreResults(const MatmulJob& job, int64_t start, int64_t num_rows, int64_t left,
                                const PanelRow* sums, Finish finish) {
  const int64_t width = job.OutWidth();
  for (int64_t row = 0, index = start; row < num_rows; ++row, index += width) {
    StoreUpTo(job.out + index, finish(sums[row].left, index, left), left);
    if (left <= kLanes) continue;
    StoreUpTo(job.out + index + kLanes, finish(sums[row].right, index + kLanes, left - kLanes), left - kLanes);
  }
}

// Gives the sums of the panel that begins at `column` their bias and GELU, two rows at a time.
__attribute__((noinline)) void AddBiasAndGelu(const MatmulJob& job, int64_t column, int64_t num_rows, PanelRow* sums) {
  const Fusion fusion = job.fusion;
  const int64_t left = job.OutWidth() - column;
  PanelRow bias = {-Vec{}, -Vec{}};  // Adding negative zero changes no bit.
  if (fusion.bias) bias.left = LoadUpTo(fusion.bias + column, left);
  if (fusion.bias && left > kLanes) bias.right = LoadUpTo(fusion.bias + column + kLanes, left - kLanes);
  for (int64_t row = 0; row < num_rows; row += 2) {
    PanelRow &first = sums[row], &second = sums[Least(row + 1, num_rows - 1)];
    Vec x[] = {first.left + bias.left, first.right + bias.right, second.left + bias.left, second.right + bias.right};
    ApplyGelu(fusion.gelu, x);
    first = {x[0], x[1]}, second = {x[2], x[3]};
  }
}

struct Activate {
  TERCET_INLINE Vec operator()(Vec sums, int64_t, int64_t) const { return Silu(sums); }
};

struct Complete {
  Fusion fusion;
  const float* gates;

  TERCET_INLINE Vec operator()(Vec sums, int64_t index, int64_t count) const {
    if (fusion.is_gated) sums *= Load(gates + index);
    return fusion.addend ? sums + LoadUpTo(fusion.addend + index, count) : sums;
  }
};

// Runs a task through multiply_tile(the weight's column at which a panel begins, a tile's place in the task, its
// number of rows, its activations, where to write its sums).
template <int kMaxRows = kMaxTileRows, typename TileBody>
void MultiplyPanels(const MatmulJob& job, const MatmulTask& task, TileBody multiply_tile) {
  const Fusion fusion = job.fusion;
  const int64_t width = job.OutWidth();
  for (int64_t column = task.first_column; column < task.end_column; column += kPanelWidth) {
    const auto multiply_panel = [&](int64_t weight_column, auto finish) {
      for (int64_t tile = task.first_tile; tile < task.end_tile; ++tile) {
        const int64_t first_row = job.FirstRow(tile), num_rows = job.FirstRow(tile + 1) - first_row;
        const int64_t start = first_row * width + column;
        PrefetchResults(job, start, num_rows);
        PanelRow sums[kMaxRows];
        const float* x = task.tiles + first_row * job.packed_row_size;
        multiply_tile(weight_column, tile - task.first_tile, num_rows, x, sums);
        if (fusion.HasBiasOrGelu()) AddBiasAndGelu(job, column, num_rows, sums);
        StoreResults(job, start, num_rows, width - column, sums, finish);
      }
    };
    // The gates wait in the result until their other halves are ready.
    if (fusion.is_gated) multiply_panel(column, Activate{});
    multiply_panel(column + (fusion.is_gated ? width : 0), Complete{fusion, job.out});
  }
}

void Multiply(const MatmulJob& job, const MatmulTask& task) {
  const int64_t depth = job.weight.depth, num_tiles = task.end_tile - task.first_tile;
  WithElement(job.weight.dtype, job.weight.is_paired, [&]<typename T>(T) {
    const auto multiply_tile = [&](int64_t column, int64_t tile, int64_t num_rows, const float* x, PanelRow* sums) {
      const T* panel = static_cast<const T*>(job.weight.panels) + column * depth;
      const Prefetch prefetch = PlanPrefetch(job, panel, depth * kPanelWidth * sizeof(T), depth, tile, num_tiles);
      WithCount<kMaxTileRows>(num_rows, [&](auto rows) { MultiplyTile<rows()>(x, panel, depth, prefetch, sums); });
    };
    MultiplyPanels(job, task, multiply_tile);
  });
}

void UnpackRow(const Weight& weight, int64_t row, float* out) {
  const int64_t column = row % kPanelWidth;
  if (weight.is_paired) {
    const auto* panel = static_cast<const uint32_t*>(weight.panels) + (row - column) * weight.depth;
    for (int64_t k = 0; k < weight.depth; ++k) {
      const uint32_t pair = panel[k * kPanelWidth + column], widened[] = {pair << 16, pair & 0xffff0000};
      std::memcpy(out + 2 * k, widened, sizeof widened);
    }
    return;
  }
  WithType(weight.dtype, [&](auto type) {
    const auto* panel = static_cast<const decltype(type)*>(weight.panels) + (row - column) * weight.depth;
    for (int64_t k = 0; k < weight.depth; ++k) out[k] = ColumnOf(LoadPanelRow(panel + k * kPanelWidth), column);
  });
}

}  // namespace
}  // namespace tercet
