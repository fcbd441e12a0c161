// A bfloat16 weight that is held in about 12 bits a value, with no loss. One stream then reads a quarter less.
//
// A value's high byte is its sign and seven bits of its exponent. A panel is cut along its depth into pieces, and
// nearly always those seven bits are, throughout a piece, at most 7 above its floor. Four bits then stand for the
// byte, so four rows are two vectors of low bytes and one of such codes. Any other piece is stored as it is.
// A panel is a byte for each piece's floor, padded to whole lines, and then the pieces end to end.
#pragma once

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
constexpr int kMaxCompactRows = kMaxTileRows * 2 / 3;
static_assert(kPieceDepth == kLineFloats, "a piece meets one line of each row of a tile");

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

int64_t CompactPanel(const uint16_t* weight_rows, int64_t depth, uint8_t* panel) {
  auto* next = reinterpret_cast<RowBits*>(panel + FloorBytes(depth));
  for (int64_t piece = 0; piece < depth / kPieceDepth; ++piece) {
    uint16_t gathered[kPieceDepth][kLanes][2];
    for (int column = 0; column < kPanelWidth; ++column) {
      const uint16_t* from = weight_rows + column * depth + piece * kPieceDepth;
      TERCET_UNROLL for (int k = 0; k < kPieceDepth; ++k) gathered[k][column % kLanes][column / kLanes] = from[k];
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
        next_(reinterpret_cast<const RowBits*>(floors_ + FloorBytes(weight.depth))) {}

  bool IsCompact() const { return *floors_ != kNoFloor; }

  // Calls body(k, the bits of row k) for each row of the next piece.
  template <typename Body>
  TERCET_INLINE void Read(Body body) {
    if (__builtin_expect(IsCompact(), 1)) {
      return ReadCompact<1>(this, [&](int, int64_t k, RowBits bits) __attribute__((always_inline)) { body(k, bits); });
    }
    ++floors_;
    for (int64_t k = 0; k < kPieceDepth; ++k) body(k, LoadBits<RowBits>(next_++));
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

// Adds the products of a piece from each of kCount panels to their sums.
template <int kCount, int kRows>
TERCET_INLINE void MultiplyPieces(const float* x, PieceReader* readers, PanelRow (*sums)[kRows]) {
  if constexpr (kCount == 2) {
    if (__builtin_expect(!readers[0].IsCompact() || !readers[1].IsCompact(), 0)) {
      for (int i = 0; i < kCount; ++i) MultiplyPieces<1>(x, readers + i, sums + i);
      return;
    }
  }
  Vec left[kCount][kRows], right[kCount][kRows];
  TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
    TERCET_UNROLL for (int r = 0; r < kRows; ++r) left[i][r] = sums[i][r].left, right[i][r] = sums[i][r].right;
  }
  const auto add_row = [&](int i, int64_t k, RowBits bits) __attribute__((always_inline)) {
    const PanelRow weights = Widened(Words(bits));
    TERCET_UNROLL for (int r = 0; r < kRows; ++r) {
      const Vec input = Splat(x[r * kLineFloats + k]);
      left[i][r] = Fma(input, weights.left, left[i][r]);
      right[i][r] = Fma(input, weights.right, right[i][r]);
    }
  };
  if constexpr (kCount == 1) {
    readers->Read([&](int64_t k, RowBits bits) __attribute__((always_inline)) { add_row(0, k, bits); });
  } else {
    PieceReader::ReadCompact<kCount>(readers, add_row);
  }
  TERCET_UNROLL for (int i = 0; i < kCount; ++i) {
    TERCET_UNROLL for (int r = 0; r < kRows; ++r) sums[i][r] = {left[i][r], right[i][r]};
  }
}

template <int kRows>
__attribute__((noinline)) void MultiplyCompactStreams(const MatmulJob& job, const float* x, int64_t first_panel,
                                                      int64_t stride) {
  constexpr int kTogether = kRows <= 2 ? 2 : 1;  // Or each multiply-add would wait for the one before.
  MultiplyStreams<kRows>(job, first_panel, stride, [&](const int64_t* panels, int count, auto* sums) {
    PieceReader streams[kStreams];
    for (int i = 0; i < kStreams; ++i) streams[i] = PieceReader(job.weight, panels[i]);
    for (int64_t k = 0; k < job.weight.depth; k += kPieceDepth, x += kRows * kLineFloats) {
      for (int i = 0; i < count; i += kTogether) MultiplyPieces<kTogether>(x, streams + i, sums + i);
    }
  });
}

void MultiplyFewCompact(const MatmulJob& job, const float* tile, int64_t first_panel, int64_t stride) {
  WithCount<kMaxCompactRows>(job.num_rows,
                             [&](auto rows) { MultiplyCompactStreams<rows()>(job, tile, first_panel, stride); });
}

// Writes a panel's plain rows, a piece at each call.
struct Restore {
  PieceReader pieces;
  RowBits* plain;

  TERCET_INLINE void operator()() {
    pieces.Read([&](int64_t k, RowBits bits) __attribute__((always_inline)) {
      std::memcpy(plain + k, &bits, sizeof bits);
    });
    plain += kPieceDepth;
  }
};

// The first tile restores a panel as it goes, and the others read that copy.
void MultiplyCompact(const MatmulJob& job, const float* tiles, int64_t first_tile, int64_t end_tile,
                     int64_t first_column, int64_t end_column, void* plain) {
  const int64_t depth = job.weight.depth, num_tiles = end_tile - first_tile;
  const auto multiply_tile = [&](int64_t column, int64_t tile, auto rows, const float* x, PanelRow* sums) {
    const int64_t* starts = job.weight.panel_starts + column / kPanelWidth;
    __builtin_prefetch(starts + 2 * kLineBytes / sizeof *starts);
    const uint8_t* panel = static_cast<const uint8_t*>(job.weight.panels) + starts[0];
    const Prefetch prefetch = PlanPrefetch(panel, starts[1] - starts[0], depth, tile, num_tiles);
    const auto* copy = static_cast<const Bfloat16*>(plain);
    if (tile > 0) return MultiplyTile<rows()>(x, copy, depth, prefetch, sums);
    const Restore restore{PieceReader(job.weight, column / kPanelWidth), static_cast<RowBits*>(plain)};
    MultiplyTile<rows()>(x, copy, depth, prefetch, sums, restore);
  };
  MultiplyPanels(job, tiles, first_tile, end_tile, first_column, end_column, multiply_tile);
}

void UnpackCompactRow(const Weight& weight, int64_t row, float* out) {
  PieceReader pieces(weight, row / kPanelWidth);
  for (const float* end = out + weight.depth; out < end; out += kPieceDepth) {
    pieces.Read([&](int64_t k, RowBits bits) { out[k] = ColumnOf(Widened(Words(bits)), row % kPanelWidth); });
  }
}

}  // namespace
}  // namespace tercet
