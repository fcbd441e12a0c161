// Each output is one chain of multiply-adds along the depth, in a lane of its own. So its bits are
// the same in a tile of any shape.
#pragma once

#include "elements.h"

namespace tercet {
namespace {

constexpr int kPanelWidth = 2 * kLanes;
constexpr int kMaxTileRows = kAccumulators / 2;

// How far a tile that is bound by memory reads ahead of itself.
constexpr int64_t kStreamAheadBytes = 4096;

struct PanelRow {
  Vec left, right;
};

template <typename T>
TERCET_INLINE PanelRow LoadPanelRow(const T* from) {
  return {Load(from), Load(from + kLanes)};
}

TERCET_INLINE PanelRow LoadPanelRow(const Bfloat16* from) {
  const Words pairs = LoadBits<Words>(from);
  return {Vec(pairs << 16), Vec(pairs & 0xffff0000)};
}

template <typename T>
TERCET_INLINE Vec Accumulate(const T*, Vec input, Vec weights, Vec sum) {
  return Fma(input, weights, sum);
}

#if defined(TERCET_ISA_avx512)
enum class Pair : uint32_t {};

TERCET_INLINE PanelRow LoadPanelRow(const Pair* from) { return {LoadBits<Vec>(from), LoadBits<Vec>(from + kLanes)}; }
TERCET_INLINE Vec Accumulate(const Pair*, Vec input, Vec weights, Vec sum) { return FmaPairs(input, weights, sum); }
#endif

// Calls `body` with a value of the type of the weight's elements.
template <typename Body>
TERCET_INLINE void WithElement(const Weight& weight, Body body) {
#if defined(TERCET_ISA_avx512)
  if (weight.is_paired) return body(Pair{});
#endif
  WithType(weight.dtype, body);
}

void RoundToPairs(const float* x, int64_t depth, float* lines, int64_t line_stride) {
  constexpr int64_t kLineValues = 2 * kLineFloats;
  for (int64_t i = 0; i < 2 * depth; i += kLanes) {
    auto* line = reinterpret_cast<Bfloat16*>(lines + i / kLineValues * line_stride);
    Store(line + i % kLineValues, LoadUpTo(x + i, 2 * depth - i));
  }
}

// Weights that a tile asks the cache for while it works, `stride` bytes further at each depth.
struct Prefetch {
  uintptr_t address;
  int64_t stride;
};

template <int kRows, typename T>
__attribute__((noinline)) void MultiplyTile(const float* x, const T* panel, int64_t depth, Prefetch prefetch,
                                            float* out, int64_t out_stride, int64_t num_columns) {
  Vec left[kRows], right[kRows];
  TERCET_UNROLL for (int r = 0; r < kRows; ++r) left[r] = right[r] = Vec{};
  for (int64_t line = 0; line < depth; line += kLineFloats, x += kRows * kLineFloats) {
    const int64_t count = Least(kLineFloats, depth - line);
    for (int64_t k = 0; k < count; ++k, panel += kPanelWidth, prefetch.address += prefetch.stride) {
      __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address));
      if constexpr (kPanelWidth * sizeof(T) > kLineBytes) {
        __builtin_prefetch(reinterpret_cast<const void*>(prefetch.address + prefetch.stride / 2));
      }
      const PanelRow weights = LoadPanelRow(panel);
      TERCET_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec input = Splat(x[r * kLineFloats + k]);
        left[r] = Accumulate(panel, input, weights.left, left[r]);
        right[r] = Accumulate(panel, input, weights.right, right[r]);
      }
    }
  }
  TERCET_UNROLL for (int r = 0; r < kRows; ++r) {
    StoreUpTo(out + r * out_stride, left[r], num_columns);
    StoreUpTo(out + r * out_stride + kLanes, right[r], num_columns - kLanes);
  }
}

// Only the first tile would miss the cache, so the tiles share the fetching of the next panel.
template <typename T>
Prefetch PlanPrefetch(const T* panel, int64_t depth, int64_t tile, int64_t num_tiles) {
  constexpr int64_t kRowBytes = kPanelWidth * sizeof(T);
  const auto address = reinterpret_cast<uintptr_t>(panel);
  if (num_tiles == 1) return {address + kStreamAheadBytes, kRowBytes};
  const int64_t stride = CeilDiv(kRowBytes, num_tiles);
  return {address + depth * (kRowBytes + tile * stride), stride};
}

void Multiply(const MatmulJob& job, int64_t first_tile, int64_t end_tile, int64_t first_panel,
              int64_t end_panel) {
  const int64_t depth = job.weight.depth, width = job.weight.num_outputs;
  WithElement(job.weight, [&](auto type) {
    for (int64_t column = first_panel * kPanelWidth; column < end_panel * kPanelWidth;
         column += kPanelWidth) {
      const auto* panel = static_cast<const decltype(type)*>(job.weight.panels) + column * depth;
      for (int64_t tile = first_tile; tile < end_tile; ++tile) {
        const int64_t row = job.tile_starts[tile];
        const Prefetch prefetch = PlanPrefetch(panel, depth, tile - first_tile, end_tile - first_tile);
        WithCount<kMaxTileRows>(job.tile_starts[tile + 1] - row, [&](auto rows) {
          MultiplyTile<rows()>(job.tiles + row * RoundUp(depth, kLineFloats), panel, depth, prefetch,
                               job.out + row * width + column, width, width - column);
        });
      }
    }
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
    for (int64_t k = 0; k < weight.depth; ++k) {
      const PanelRow weights = LoadPanelRow(panel + k * kPanelWidth);
      // Through memory, since GCC 12 can miscompile a vector subscript that is not constant.
      float widened[kPanelWidth];
      Store(widened, weights.left);
      Store(widened + kLanes, weights.right);
      out[k] = widened[column];
    }
  });
}

}  // namespace
}  // namespace tercet
