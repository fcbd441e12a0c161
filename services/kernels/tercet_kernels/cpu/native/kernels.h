// The line between code that is compiled once (this folder: checks, scratch memory, threads) and
// code that is compiled for each instruction set (isa/: arithmetic on one thread).
#pragma once

#include <cstdint>

namespace tercet {

constexpr int64_t kBlockSize = 16;  // Tokens in a cache block.
constexpr int64_t kLineBytes = 64;
constexpr int64_t kLineFloats = 16;  // No vector is wider.

// Softmax is taken within spans of keys, which are then merged in order. Spans begin at multiples
// of this, so the order of a sum depends on nothing but the query's position.
constexpr int64_t kSpanKeys = 256;
constexpr int64_t kMaxTileQueries = 48;

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

enum class Dtype { kFloat32, kFloat16, kBfloat16 };

constexpr int64_t SizeOf(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : 2; }

// [panels, depth, panel_width], as packing.py writes it.
struct Weight {
  const void* panels;
  Dtype dtype;
  int64_t depth;
  int64_t num_outputs;
  // Each 32-bit element is two bfloat16 values that are neighbours in a row, so `depth` is half of a row.
  // Activations are rounded to such pairs too, and one instruction does both multiply-adds.
  bool is_paired = false;
};

// Rows are dealt evenly into tiles, each of which fits the registers. A tile of activations is
// stored as [depth / kLineFloats, its rows, kLineFloats]: one stream, whatever the depth.
struct MatmulJob {
  const float* tiles;
  const int64_t* tile_starts;  // Tile t has rows tile_starts[t]:tile_starts[t + 1].
  Weight weight;
  float* out;
};

// One key/value head of one sequence. In a block it has values [slot, head_dim], then keys
// [head_dim, slot]. Values come first so that a vector read past their end stays in the block.
struct CachedHead {
  void* base;  // Where the head begins in block 0.
  Dtype dtype;
  int64_t block_stride;  // In elements.
  int64_t head_dim;
  const int32_t* block_table;
};

// Queries that read the same cached head, in order of position.
struct QueryTile {
  CachedHead head;
  int64_t num_queries;
  const float* queries;  // [num_queries, head_dim], already scaled.
  int64_t num_keys[kMaxTileQueries];
};

// One query's attention over some keys is PartialSize floats: the weighted sum of values, padded to
// whole lines, then a line that holds the largest score and the sum of the weights.
constexpr int64_t PeakIndex(int64_t head_dim) { return RoundUp(head_dim, kLineFloats); }
constexpr int64_t TotalIndex(int64_t head_dim) { return PeakIndex(head_dim) + 1; }
constexpr int64_t PartialSize(int64_t head_dim) { return PeakIndex(head_dim) + kLineFloats; }

struct Kernels {
  const char* name;
  int64_t panel_width;
  int64_t max_tile_rows;

  // Computes the outputs of a range of tiles for a range of panels.
  void (*multiply)(const MatmulJob& job, int64_t first_tile, int64_t end_tile, int64_t first_panel,
                   int64_t end_panel);
  // Rounds a row to `depth` pairs, in lines that are `line_stride` floats apart.
  void (*round_to_pairs)(const float* x, int64_t depth, float* lines, int64_t line_stride);
  void (*unpack_row)(const Weight& weight, int64_t row, float* out);

  void (*write_cache)(const CachedHead& head, int64_t position, const float* key, const float* value);
  // Writes one partial for each query. That of a query which sees none of the span is unspecified.
  void (*attend_span)(const QueryTile& tile, int64_t span, float* partials);
  void (*merge_partial)(float* into, const float* later, int64_t head_dim);
  void (*finish_partial)(const float* partial, int64_t head_dim, float* out);

  void (*rms_norm)(const float* x, const float* weight, float eps, int64_t size, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int64_t size,
                     float* out);
  void (*silu_and_mul)(const float* gate, const float* up, int64_t size, float* out);
};

extern const Kernels kernels_avx512, kernels_avx2, kernels_neon, kernels_portable;

}  // namespace tercet
