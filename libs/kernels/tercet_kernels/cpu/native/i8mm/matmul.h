// Multiplies pairs of rows by integer weights with SMMLA. The weights are packed as for the dot product, and each
// output goes through the same floating-point operations as in isa/int8.h or isa/int4.h, so its bits are the same.
//
// A panel has one word of each column side by side, and SMMLA needs two. So a block of codes is interleaved into
// 16 registers once, and meets every row of a tall tile there. A block's integer sums stay in registers too.
#pragma once

#include "../isa/codes.h"
#include "row_pairs.h"

namespace tercet {
namespace {

constexpr int kTileRows = 64;
constexpr int kColumnPairs = kPanelWidth / 2;

// A pair of rows' sums, with a vector for each pair of a panel's columns.
using PairSums = Vec[kColumnPairs];

TERCET_INLINE Integers AddStep(Integers sums, Words rows, Words columns) {
  return vmmlaq_s32(sums, int8x16_t(rows), int8x16_t(columns));
}

// Two words of each of the two columns of `column_pair`, from the row of words at `codes` and the next.
TERCET_INLINE Words WordsOfColumns(const uint8_t* codes, int column_pair) {
  const uint8_t* own = codes + column_pair / 2 * sizeof(Words);
  const Words first = LoadBits<Words>(own), second = LoadBits<Words>(own + kWordRowBytes);
  return column_pair % 2 ? vzip2q_u32(first, second) : vzip1q_u32(first, second);
}

// Puts the values of the two columns of `column_pair` in the lanes of those columns' sums.
TERCET_INLINE Vec ByColumn(PanelRow values, int column_pair) {
  const auto half = uint64x2_t(column_pair < 2 ? values.left : values.right);
  return Vec(column_pair % 2 ? vzip2q_u64(half, half) : vzip1q_u64(half, half));
}

TERCET_INLINE void Unpair(const PairSums& sums, PanelRow* two_rows) {
  const auto upper = [&](int c) { return Vec(vzip1q_u64(uint64x2_t(sums[c]), uint64x2_t(sums[c + 1]))); };
  const auto lower = [&](int c) { return Vec(vzip2q_u64(uint64x2_t(sums[c]), uint64x2_t(sums[c + 1]))); };
  two_rows[0] = {upper(0), upper(2)}, two_rows[1] = {lower(0), lower(2)};
}

// Two rows of words share a line, so `prefetch` has a stride for each line.
template <int kBytes>
TERCET_INLINE void PrefetchBlock(const uint8_t* codes, Prefetch& prefetch) {
  TERCET_UNROLL for (int offset = 0; offset < kBytes; offset += kLineBytes) PrefetchWordRow(codes + offset, prefetch);
}

struct Int8Matrices {
  using Block = Int8Block;
  static constexpr int kMinRows = 4;  // With fewer, the interleaving costs about what SMMLA saves.

  // Adds the products of a tile and a panel to `sums`.
  static __attribute__((noinline)) void Multiply(const RowPair<Block>* pairs, int64_t num_pairs, const CodePanel panel,
                                                 int64_t num_groups, Prefetch prefetch, PairSums* __restrict sums) {
    const uint8_t* codes = panel.codes();
    PairSums unscaled[kTileRows / 2];
    for (int64_t group = 0; group < num_groups; ++group) {
      std::memset(unscaled, 0, num_pairs * sizeof(PairSums));
      for (int64_t k = 0; k < panel.group_size(); k += Block::kSize) {
        PrefetchBlock<kBlockBytes>(codes, prefetch);
        AddHalfBlock<0>(pairs, num_pairs, codes, unscaled);
        AddHalfBlock<2>(pairs, num_pairs, codes, unscaled);
        pairs += num_pairs, codes += kBlockBytes;
      }
      const PanelRow scales = panel.Scales(group);
      for (int64_t p = 0; p < num_pairs; ++p) {
        TERCET_UNROLL for (int c = 0; c < kColumnPairs; ++c) {
          sums[p][c] = Fma(unscaled[p][c], ByColumn(scales, c), sums[p][c]);
        }
      }
    }
  }

 private:
  static constexpr int kSteps = Block::kSize / kStepDepth, kBlockBytes = Block::kSize * kPanelWidth;
  static_assert(Block::kSize * 128 * 127 < 1 << 22, "kIntegerCarrier can carry a block's sum");

  // Adds a block's products with two pairs of columns, from kFirst on. They have the input's scales but not the
  // weight's.
  template <int kFirst>
  static TERCET_INLINE void AddHalfBlock(const RowPair<Block>* pairs, int64_t num_pairs, const uint8_t* codes,
                                         PairSums* __restrict sums) {
    Words weights[kSteps][2];
    TERCET_UNROLL for (int step = 0; step < kSteps; ++step) {
      TERCET_UNROLL for (int c = 0; c < 2; ++c) {
        weights[step][c] = WordsOfColumns(codes + 2 * step * kWordRowBytes, kFirst + c);
      }
    }
    // A subtraction is then all that converts a sum. It is as exact as SCVTF, and cheaper on Neoverse cores.
    const Vec carrier = Splat(kIntegerCarrier);
    for (int64_t p = 0; p < num_pairs; ++p) {
      Integers products[2] = {Integers(carrier), Integers(carrier)};
      TERCET_UNROLL for (int step = 0; step < kSteps; ++step) {
        TERCET_UNROLL for (int c = 0; c < 2; ++c) products[c] =
            AddStep(products[c], pairs[p].steps[step], weights[step][c]);
      }
      TERCET_UNROLL for (int c = 0; c < 2; ++c) {
        sums[p][kFirst + c] = Fma(Vec(products[c]) - carrier, pairs[p].scales, sums[p][kFirst + c]);
      }
    }
  }
};

struct Int4Matrices {
  using Block = Int4Block;
  static constexpr int kMinRows = 2;

  // Adds the products of a tile and a panel to `sums`.
  static __attribute__((noinline)) void Multiply(const RowPair<Block>* pairs, int64_t num_pairs, const CodePanel panel,
                                                 int64_t num_groups, Prefetch prefetch, PairSums* __restrict sums) {
    const uint8_t* codes = panel.codes();
    for (int64_t group = 0; group < num_groups; ++group) {
      const PanelRow scales = panel.Scales(group), offsets = panel.Offsets(group);
      for (int64_t k = 0; k < panel.group_size(); k += Block::kSize) {
        PrefetchBlock<kBlockBytes>(codes, prefetch);
        AddBlock(pairs, num_pairs, codes, scales, offsets, sums);
        pairs += num_pairs, codes += kBlockBytes;
      }
    }
  }

 private:
  static constexpr int kSteps = Block::kSize / kStepDepth, kBlockBytes = Block::kSize * kPanelWidth / 2;

  // Each byte of a column's half of the vector becomes that column's offset, in sixteenths of a code.
  static TERCET_INLINE uint8x16_t Sixteenths(PanelRow offsets, int column_pair) {
    constexpr float kSixteenthsCarrier = kEighthsCarrier / 2;
    const auto counts = uint8x16_t((column_pair < 2 ? offsets.left : offsets.right) + kSixteenthsCarrier);
    const uint8x16_t lanes_0_and_1 = {0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
    return vqtbl1q_u8(counts, column_pair % 2 ? lanes_0_and_1 + 8 : lanes_0_and_1);
  }

  static TERCET_INLINE void AddBlock(const RowPair<Block>* pairs, int64_t num_pairs, const uint8_t* codes,
                                     PanelRow scales, PanelRow offsets, PairSums* __restrict sums) {
    // A weight is its code less its zero point, in eighths: half of their difference in sixteenths.
    Words weights[kSteps][kColumnPairs];
    TERCET_UNROLL for (int c = 0; c < kColumnPairs; ++c) {
      const uint8x16_t offset = Sixteenths(offsets, c);
      TERCET_UNROLL for (int step = 0; step < kSteps; step += 2) {
        const auto bytes = uint8x16_t(WordsOfColumns(codes + step * kWordRowBytes, c));
        weights[step][c] = Words(vhsubq_u8(bytes << 4, offset));
        weights[step + 1][c] = Words(vhsubq_u8(bytes & 0xf0, offset));
      }
    }
    for (int64_t p = 0; p < num_pairs; ++p) {
      const Vec carriers = pairs[p].carriers;
      TERCET_UNROLL for (int c = 0; c < kColumnPairs; ++c) {
        Integers products = Integers(carriers);
        TERCET_UNROLL for (int step = 0; step < kSteps; ++step) products =
            AddStep(products, pairs[p].steps[step], weights[step][c]);
        sums[p][c] = Fma(Vec(products) - carriers, ByColumn(scales, c), sums[p][c]);
      }
    }
  }
};

template <typename Matrices>
void MultiplyRowPairs(const MatmulJob& job, const MatmulTask& task) {
  const int64_t num_tiles = task.end_tile - task.first_tile;
  const auto multiply_tile = [&](int64_t column, int64_t tile, int64_t num_rows, const float* x, PanelRow* rows) {
    const CodePanel panel(job.weight, column);
    const int64_t bytes = job.weight.depth * panel.row_bytes();
    const Prefetch prefetch = PlanPrefetch(job, panel.codes(), bytes, bytes / kLineBytes, tile, num_tiles);
    const auto* pairs = reinterpret_cast<const RowPair<typename Matrices::Block>*>(x);
    const int64_t num_pairs = CeilDiv(num_rows, 2);
    PairSums sums[kTileRows / 2];
    std::memset(sums, 0, num_pairs * sizeof(PairSums));
    Matrices::Multiply(pairs, num_pairs, panel, job.weight.groups.count, prefetch, sums);
    for (int64_t p = 0; p < num_pairs; ++p) Unpair(sums[p], rows + 2 * p);
  };
  MultiplyPanels<kTileRows>(job, task, multiply_tile);
}

}  // namespace
}  // namespace tercet
