// A bfloat16 weight that is held in about 12 bits a value, with no loss. One stream then reads a quarter less.
//
// A value's high byte is its sign and seven bits of its exponent. A panel is cut along its depth into pieces, and
// nearly always those seven bits are, throughout a piece, at most 7 above its floor. Four bits then stand for the
// byte, so four rows are two vectors of low bytes and one of such codes. Any other piece is stored as it is.
// A panel is a byte for each piece's floor, padded to whole lines, and then the pieces end to end.
//
// A piece is 16 vectors, whatever they hold: in a paired weight, each two of them are one row of pairs.
#pragma once

#include <bit>

#include "streams.h"

namespace tercet {
namespace {

using RowBits = uint16_t __attribute__((vector_size(2 * kPanelWidth)));  // As in a plain bfloat16 panel.

// These work within each 16 bytes. LookUp takes each byte of i, which is under 16, as an index into t's.
// The zips interleave the first or the second eight bytes of each, and Unzip undoes both for the low bytes.
#if defined(TERCET_ISA_avx512)
TERCET_INLINE RowBits LookUp(RowBits t, RowBits i) { return RowBits(_mm512_shuffle_epi8(__m512i(t), __m512i(i))); }
TERCET_INLINE RowBits ZipFirst(RowBits a, RowBits b) { return RowBits(_mm512_unpacklo_epi8(__m512i(a), __m512i(b))); }
TERCET_INLINE RowBits ZipSecond(RowBits a, RowBits b) { return RowBits(_mm512_unpackhi_epi8(__m512i(a), __m512i(b))); }
TERCET_INLINE RowBits Unzip(RowBits a, RowBits b) { return RowBits(_mm512_packus_epi16(__m512i(a), __m512i(b))); }
#elif defined(TERCET_ISA_avx2)
TERCET_INLINE RowBits LookUp(RowBits t, RowBits i) { return RowBits(_mm256_shuffle_epi8(__m256i(t), __m256i(i))); }
TERCET_INLINE RowBits ZipFirst(RowBits a, RowBits b) { return RowBits(_mm256_unpacklo_epi8(__m256i(a), __m256i(b))); }
TERCET_INLINE RowBits ZipSecond(RowBits a, RowBits b) { return RowBits(_mm256_unpackhi_epi8(__m256i(a), __m256i(b))); }
TERCET_INLINE RowBits Unzip(RowBits a, RowBits b) { return RowBits(_mm256_packus_epi16(__m256i(a), __m256i(b))); }
#endif

constexpr uint8_t kNoFloor = 255;
constexpr int64_t kPieceLines = kPieceDepth * 3 / 4 * sizeof(RowBits) / kLineBytes;  // Of a compact piece.
constexpr int kMaxCompactRows = kMaxTileRows * 2 / 3;
static_assert(kPieceDepth == kLineFloats, "a piece meets one line of each row of a tile, or half of one in pairs");

uint8_t FloorOf(const RowBits (&rows)[kPieceDepth]) {
  RowBits lows = rows[0] & 0x7fff, highs = lows;
  for (RowBits row : rows) {
    row &= 0x7fff;
    lows = row < lows ? row : lows, highs = row > highs ? row : highs;
  }
  uint16_t lanes[2][kPanelWidth];  // Through memory, as in ColumnOf.
  std::memcpy(lanes[0], &lows, sizeof lows);
  std::memcpy(lanes[1], &highs, sizeof highs);
  int64_t low = 0x7fff, high = 0;
  for (int lane = 0; lane < kPanelWidth; ++lane) low = Least(low, lanes[0][lane]), high = Most(high, lanes[1][lane]);
  const int64_t floor = Most((high >> 8) - 7, 0);
  return low >> 8 < floor ? kNoFloor : floor;
}

int64_t CompactPanel(const uint16_t* weight_rows, int64_t depth, bool is_paired, uint8_t* panel) {
  auto* next = reinterpret_cast<RowBits*>(panel + FloorBytes(depth));
  for (int64_t piece = 0; piece < depth / kPieceDepth; ++piece) {
    uint16_t gathered[kPieceDepth][kLanes][2];
    for (int column = 0; column < kPanelWidth; ++column) {
      const uint16_t* from = weight_rows + column * depth + piece * kPieceDepth;
      const int lane = column % kLanes, half = column / kLanes;
      if (is_paired) {
        TERCET_UNROLL for (int k = 0; k < kPieceDepth; k += 2) std::memcpy(gathered[k + half][lane], from + k, 4);
      } else {
        TERCET_UNROLL for (int k = 0; k < kPieceDepth; ++k) gathered[k][lane][half] = from[k];
      }
    }
    RowBits rows[kPieceDepth];
    std::memcpy(rows, gathered, sizeof rows);
    const uint16_t floor = panel[piece] = FloorOf(rows);
    if (floor == kNoFloor) {
      for (RowBits row : rows) *next++ = row;
      continue;
    }
    const auto code = [&](int k) { return ((rows[k] >> 8 & 0x7f) - floor) | (rows[k] >> 12 & 8); };
    for (int k = 0; k < kPieceDepth; k += 4) {
      *next++ = Unzip(rows[k] & 0xff, rows[k + 1] & 0xff);
      *next++ = Unzip(rows[k + 2] & 0xff, rows[k + 3] & 0xff);
      *next++ = Unzip(code(k) | code(k + 2) << 4, code(k + 1) | code(k + 3) << 4);
    }
  }
  return RoundUp(reinterpret_cast<uint8_t*>(next) - panel, kLineBytes);
}

// Goes through a panel, a piece at a time.
class PieceReader {
 public:
  PieceReader() = default;
  PieceReader(const Weight& weight, int64_t panel)
      : floors_(static_cast<const uint8_t*>(weight.panels) + weight.panel_starts[panel]),
        next_(reinterpret_cast<const RowBits*>(floors_ + FloorBytes(weight.InputSize()))) {}

  const uint8_t* position() const { return reinterpret_cast<const uint8_t*>(next_); }
  bool IsCompact() const { return *floors_ != kNoFloor; }

  // Asks for line `line` of a piece that lies far ahead.
  TERCET_INLINE void PrefetchFar(int64_t line) const { __builtin_prefetch(position() + kFarBytes + line * kLineBytes); }

  // Calls body(k, the bits of row k) for each row of the next piece.
  template <typename Body>
  TERCET_INLINE void Read(Body body) {
    if (__builtin_expect(IsCompact(), 1)) {
      return ReadCompact<1>(this, [&](int, int64_t k, RowBits bits) __attribute__((always_inline)) { body(k, bits); });
    }
    ++floors_;
    TERCET_UNROLL for (int64_t k = 0; k < kPieceDepth; ++k) body(k, LoadBits<RowBits>(next_++));
  }

  // The same, with body(reader, k, bits), for several readers in turns. Each one's next piece is compact.
  template <int kCount, typename Body>
  static TERCET_INLINE void ReadCompact(PieceReader* readers, Body body) {
    RowBits high_bytes[kCount];
    const RowBits* next[kCount];
    TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
      high_bytes[i] = HighBytes(*readers[i].floors_++);
      next[i] = readers[i].next_;
      readers[i].next_ += kPieceDepth / 4 * 3;
    }
    TERCET_UNROLL for (int64_t k = 0; k < kPieceDepth; k += 2) {
      TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
        const RowBits* four_rows = next[i] + k / 4 * 3;
        const RowBits lows = LoadBits<RowBits>(four_rows + k % 4 / 2);
        const RowBits highs = LookUp(high_bytes[i], LoadBits<RowBits>(four_rows + 2) >> k % 4 * 2 & 0x0f0f);
        body(i, k, ZipFirst(lows, highs));
        body(i, k + 1, ZipSecond(lows, highs));
      }
    }
  }

 private:
  // What each of the 16 codes stands for.
  static TERCET_INLINE RowBits HighBytes(uint8_t floor) {
    using Octets = uint8_t __attribute__((vector_size(sizeof(RowBits))));
    using Longs = uint64_t __attribute__((vector_size(sizeof(RowBits))));
    Longs above_floor;
    TERCET_UNROLL for (int i = 0; i < kLanes / 2; ++i) above_floor[i] = i % 2 ? 0x8786858483828180 : 0x0706050403020100;
    return RowBits(Octets(above_floor) + floor);
  }

  const uint8_t* floors_;
  const RowBits* next_;
};

// Calls `body` with a value of the type of the weight's elements, as they are once restored.
template <typename Body>
TERCET_INLINE void WithCompactElement([[maybe_unused]] const Weight& weight, Body body) {
#if defined(TERCET_ISA_avx512)
  if (weight.is_paired) return body(Pair{});
#endif
  body(Bfloat16{});
}

// Adds to `sums` the products of kCount panels' next pieces, which hold the depths from `first` to `end`.
// Several panels take only one piece each.
template <typename T, int kCount, bool kPrefetchesFar = false, int kRows>
TERCET_INLINE void MultiplyPieces(const float* tile, uint64_t first, uint64_t end, PieceReader* readers,
                                  PanelRow (*sums)[kRows]) {
  if constexpr (kCount == 2) {
    if (__builtin_expect(!readers[0].IsCompact() || !readers[1].IsCompact(), 0)) {
      for (int i = 0; i < kCount; ++i) MultiplyPieces<T, 1>(tile, first, end, readers + i, sums + i);
      return;
    }
  }
  Vec left[kCount][kRows], right[kCount][kRows];
  TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
    TERCET_UNROLL for (int r = 0; r < kRows; ++r) left[i][r] = sums[i][r].left, right[i][r] = sums[i][r].right;
  }
  do {
    const float* x = tile + first / kLineFloats * kRows * kLineFloats + first % kLineFloats;
    const PieceReader at_start = *readers;
    const auto add_vector = [&](int i, int64_t k, RowBits bits) __attribute__((always_inline)) {
      if (kPrefetchesFar && k < kPieceLines) at_start.PrefetchFar(k);
      TERCET_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec input = Splat(x[r * kLineFloats + k / kValuesIn<T>]);
        if constexpr (std::is_same_v<T, Pair>) {
          Vec& sum = k % 2 ? right[i][r] : left[i][r];
          sum = Accumulate<T>(input, Vec(bits), sum);
        } else {
          const PanelRow weights = Widened(Words(bits));
          left[i][r] = Fma(input, weights.left, left[i][r]);
          right[i][r] = Fma(input, weights.right, right[i][r]);
        }
      }
    };
    if constexpr (kCount == 1) {
      readers->Read([&](int64_t k, RowBits bits) __attribute__((always_inline)) { add_vector(0, k, bits); });
    } else {
      PieceReader::ReadCompact<kCount>(readers, add_vector);
    }
    first += kPieceDepth / kValuesIn<T>;
  } while (kCount == 1 && first < end);
  TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
    TERCET_UNROLL for (int r = 0; r < kRows; ++r) sums[i][r] = {left[i][r], right[i][r]};
  }
}

template <int kRows, typename T>
__attribute__((noinline)) void MultiplyCompactStreams(const MatmulJob& job, const float* x, int64_t first_panel,
                                                      int64_t stride) {
  constexpr int kTogether = kRows <= 2 ? 2 : 1;  // Or each multiply-add would wait for the one before.
  // The sums leave the registers between a panel's turns, so with many of them the turns are longer.
  constexpr int64_t kTurnDepth = (kRows <= 4 ? 1 : 4) * kPieceDepth / kValuesIn<T>;
  MultiplyStreams<kRows>(job, first_panel, stride, [&](const int64_t* panels, int count, auto* sums) {
    PieceReader streams[kStreams];
    for (int i = 0; i < kStreams; ++i) streams[i] = PieceReader(job.weight, panels[i]);
    for (int64_t k = 0; k < job.weight.depth; k += kTurnDepth) {
      const int64_t end = kRows <= 4 ? k + kTurnDepth : Least(k + kTurnDepth, job.weight.depth);
      for (int i = 0; i < count; i += kTogether) MultiplyPieces<T, kTogether>(x, k, end, streams + i, sums + i);
    }
  });
}

void MultiplyFewCompact(const MatmulJob& job, const float* tile, int64_t first_panel, int64_t stride) {
  WithCompactElement(job.weight, [&]<typename T>(T) {
    WithCount<kMaxCompactRows>(job.num_rows,
                               [&](auto rows) { MultiplyCompactStreams<rows(), T>(job, tile, first_panel, stride); });
  });
}

// A few rows by one whole panel, which is never restored.
template <int kRows, typename T>
__attribute__((noinline)) void MultiplyCompactPanel(const float* x, PieceReader pieces, int64_t depth, PanelRow* sums) {
  PanelRow own[1][kRows] = {};
  MultiplyPieces<T, 1, true>(x, 0, depth, &pieces, own);
  std::memcpy(sums, own, sizeof own);
}

// Writes a panel's plain rows: at each call, as many as hold `num_values` of the depth.
struct Restore {
  PieceReader pieces;
  RowBits* plain;
  bool prefetches_far;

  TERCET_INLINE void operator()(int64_t num_values) {
    for (; num_values > 0; num_values -= kPieceDepth, plain += kPieceDepth) {
      if (prefetches_far) {
        TERCET_UNROLL for (int64_t line = 0; line < kPieceLines; ++line) pieces.PrefetchFar(line);
      }
      pieces.Read([&](int64_t k, RowBits bits) __attribute__((always_inline)) {
        std::memcpy(plain + k, &bits, sizeof bits);
      });
    }
  }
};

// The first tile restores a panel as it goes, and the others read that copy.
void MultiplyCompact(const MatmulJob& job, const MatmulTask& task) {
  const int64_t depth = job.weight.depth, num_tiles = task.end_tile - task.first_tile;
  WithCompactElement(job.weight, [&]<typename T>(T) {
    MultiplyPanels(job, task, [&](int64_t column, int64_t tile, int64_t num_rows, const float* x, PanelRow* sums) {
      const int64_t* starts = job.weight.panel_starts + column / kPanelWidth;
      __builtin_prefetch(starts + 2 * kLineBytes / sizeof *starts);
      const PieceReader pieces(job.weight, column / kPanelWidth);
      if (job.num_rows <= kMaxCompactRows) {
        return WithCount<kMaxCompactRows>(num_rows,
                                          [&](auto rows) { MultiplyCompactPanel<rows(), T>(x, pieces, depth, sums); });
      }
      const uint8_t* panel = static_cast<const uint8_t*>(job.weight.panels) + starts[0];
      const Prefetch prefetch = PlanPrefetch(job, panel, starts[1] - starts[0], depth, tile, num_tiles);
      const auto* copy = static_cast<const T*>(task.scratch);
      const Restore restore{pieces, static_cast<RowBits*>(task.scratch), job.prefetches_far};
      WithCount<kMaxTileRows>(num_rows, [&](auto rows) {
        if (tile > 0) return MultiplyTile<rows()>(x, copy, depth, prefetch, sums);
        MultiplyTile<rows()>(x, copy, depth, prefetch, sums, restore);
      });
    });
  });
}

void UnpackCompactRow(const Weight& weight, int64_t row, float* out) {
  PieceReader pieces(weight, row / kPanelWidth);
  const int lane = row % kLanes, half = row % kPanelWidth / kLanes;
  for (const float* end = out + weight.InputSize(); out < end; out += kPieceDepth) {
    uint16_t values[kPieceDepth][kLanes][2];
    pieces.Read([&](int64_t k, RowBits bits) { std::memcpy(values[k], &bits, sizeof bits); });
    for (int k = 0; k < kPieceDepth; ++k) {
      const uint32_t bits = weight.is_paired ? values[k / 2 * 2 + half][lane][k % 2] : values[k][lane][half];
      out[k] = std::bit_cast<float>(bits << 16);
    }
  }
}

}  // namespace
}  // namespace tercet
