// Multiplies 4-bit integer weights by inputs that are rounded to 8 bits, each block of a row to its own scale.
// A block's sum is an exact integer, and an output adds its blocks in order, in a lane of its own.
#pragma once

#include "codes.h"

namespace tercet {
namespace {

// A tile is stored as [depth / kRoundedBlock, its rows] of these.
struct RoundedBlock {
  int8_t codes[kRoundedBlock];
  float scale;
  float total;  // Of the values that the codes stand for.
};
static_assert(sizeof(RoundedBlock) <= kRoundedBlock * sizeof(float), "a tile has the room of its floats");
static_assert(kRoundedBlock / 2 * 15 * 127 <= INT16_MAX, "half of a block's products are summed in 16 bits");

constexpr int kBlockVectors = kRoundedBlock / kLanes;

TERCET_INLINE void Round(const Vec (&values)[kBlockVectors], RoundedBlock& block) {
  constexpr float kToInteger = 0x1.8p23f, kLeastPeak = 0x1p-100f;
  Vec peaks = Splat(kLeastPeak), totals = {};
  TERCET_UNROLL for (Vec each : values) peaks = Max(peaks, Max(each, -each));
  const float peak = MaxOfLanes(peaks), steps = 127 / peak;
  TERCET_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
    const Vec shifted = values[v] * steps + kToInteger;
    const Bytes codes = __builtin_convertvector(Words(shifted), Bytes);
    std::memcpy(block.codes + v * kLanes, &codes, sizeof codes);
    totals += shifted - kToInteger;  // It carries a NaN on to the result.
  }
  block.scale = peak * (1.0f / 127);
  block.total = SumOfLanes(totals) * block.scale;
}

void PackRoundedTile(const MatmulJob& job, int64_t tile, float* tiles) {
  const int64_t first_row = job.FirstRow(tile), num_rows = job.FirstRow(tile + 1) - first_row;
  const int64_t depth = job.weight.depth;
  const float* const norm_weight = job.fusion.norm_weight;
  auto* blocks = reinterpret_cast<RoundedBlock*>(tiles + first_row * job.PackedRowSize());
  for (int64_t row = 0; row < num_rows; ++row) {
    const float* x = job.x + (first_row + row) * depth;
    const float scale = norm_weight ? InverseRms(x, depth, job.fusion.norm_eps) : 1;
    for (int64_t k = 0; k < depth; k += kRoundedBlock) {
      Vec values[kBlockVectors];
      TERCET_UNROLL for (int v = 0; v < kBlockVectors; ++v) {
        values[v] = Load(x + k + v * kLanes);
        if (norm_weight) values[v] = values[v] * scale * Load(norm_weight + k + v * kLanes);
      }
      Round(values, blocks[k / kRoundedBlock * num_rows + row]);
    }
  }
}

// Adds one block's products to each row's sums, for kVectors of a panel's two vectors.
template <int kVectors>
TERCET_INLINE void AddBlock(const RoundedBlock* blocks, int64_t num_rows, const uint8_t* codes, const Vec* scales,
                            const Vec* offsets, Vec* sums) {
  constexpr int kQuads = kRoundedBlock / 4;
  Words weights[kVectors][kQuads];  // A lane has four neighbours in the depth, a byte each.
  TERCET_UNROLL for (int v = 0; v < kVectors; ++v) {
    TERCET_UNROLL for (int quad = 0; quad < kQuads; quad += 2) {
      const Words run = LoadBits<Words>(codes + (quad + v) * sizeof(Words));
      weights[v][quad] = run & 0x0f0f0f0f;
      weights[v][quad + 1] = run >> 4 & 0x0f0f0f0f;
    }
  }
  for (int64_t row = 0; row < num_rows; ++row, sums += 2) {
    const RoundedBlock& block = blocks[row];
    Shorts pairs[kVectors] = {};
    TERCET_UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      const Words inputs = LoadBits<uint32_t>(block.codes + 4 * quad) + Words{};
      TERCET_UNROLL for (int v = 0; v < kVectors; ++v) pairs[v] += MultiplyBytes(weights[v][quad], inputs);
    }
    TERCET_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Vec product = __builtin_convertvector(AddPairs(pairs[v]), Vec) * block.scale;
      sums[v] = Fma(Fma(-offsets[v], Splat(block.total), product), scales[v], sums[v]);
    }
  }
}

// Takes the arguments of MultiplyWidened.
__attribute__((noinline)) void MultiplyRounded(const MatmulJob& job, const float* tiles, const int64_t* first_rows,
                                               int64_t num_tiles, const CodePanel panel, PanelRow* all_sums) {
  constexpr int64_t kBlockBytes = kRoundedBlock * kPanelWidth / 2;
  const int64_t num_groups = job.weight.groups.count, group_blocks = panel.group_size() / kRoundedBlock;
  for (int64_t tile = 0; tile < num_tiles; ++tile) {
    const int64_t num_rows = first_rows[tile + 1] - first_rows[tile];
    const auto* blocks = reinterpret_cast<const RoundedBlock*>(tiles + first_rows[tile] * job.PackedRowSize());
    const uint8_t* codes = panel.codes();
    Vec sums[2 * kMaxTileRows];
    for (int64_t i = 0; i < 2 * num_rows; ++i) sums[i] = Vec{};
    for (int64_t group = 0; group < num_groups; ++group) {
      const PanelRow scale = panel.Scales(group), offset = panel.Offsets(group);
      const Vec scales[] = {scale.left, scale.right}, offsets[] = {offset.left, offset.right};
      for (int64_t block = 0; block < group_blocks; ++block, blocks += num_rows, codes += kBlockBytes) {
        if (tile == 0) CodePanel::ReadAhead<kBlockBytes>(codes);
        if constexpr (kAccumulators >= 16) {  // There are registers for both vectors' weights.
          AddBlock<2>(blocks, num_rows, codes, scales, offsets, sums);
        } else {
          AddBlock<1>(blocks, num_rows, codes, scales, offsets, sums);
          AddBlock<1>(blocks, num_rows, codes + sizeof(Words), scales + 1, offsets + 1, sums + 1);
        }
      }
    }
    PanelRow* own = all_sums + first_rows[tile] - first_rows[0];
    for (int64_t row = 0; row < num_rows; ++row) own[row] = {sums[2 * row], sums[2 * row + 1]};
  }
}

}  // namespace
}  // namespace tercet
