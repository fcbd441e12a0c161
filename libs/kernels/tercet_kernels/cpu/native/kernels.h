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

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

constexpr float kLog2E = 1.44269504f;

enum class Dtype { kFloat32, kFloat16, kBfloat16, kE4m3, kE5m2 };  // Only a cache has the last two.

constexpr bool IsFloat8(Dtype dtype) { return dtype == Dtype::kE4m3 || dtype == Dtype::kE5m2; }
constexpr int64_t SizeOf(Dtype dtype) { return dtype == Dtype::kFloat32 ? 4 : IsFloat8(dtype) ? 1 : 2; }

// An E4M3 number's bits, moved to their places in a float16, give its value in units of this.
constexpr float kE4m3Unit = 256;
constexpr float UnitOf(Dtype dtype) { return dtype == Dtype::kE4m3 ? kE4m3Unit : 1; }

enum class Code { kNone, kInt8, kFloat8, kInt4, kFloat4 };  // As packing.py numbers them.

constexpr int64_t BitsOf(Code code) { return code == Code::kInt4 || code == Code::kFloat4 ? 4 : 8; }

// A group is whole runs of the depth. A 32-bit element has a run of 4-bit codes: the first four in the low
// halves of its bytes, and the rest in the high halves.
constexpr int64_t kRunDepth = 8;

// For integer products, a row of the input is rounded to 8 bits in blocks, each with a scale of its own.
constexpr int64_t RoundedBlockSize(Code code) { return code == Code::kInt4 ? 32 : 64; }

constexpr int kZeroPointSteps = 8;  // Zero points are stored in eighths of a code.

// A quantized weight's values are (code - zero) * scale. Both arrays are [panels, count, panel_width].
struct Groups {
  int64_t count, size;
  Dtype scale_dtype;
  const void* scales;
  const int8_t* zeros;  // May be null.
};

// A compact weight (isa/compact.h) has whole pieces of this depth.
constexpr int64_t kPieceDepth = 16;
constexpr int64_t FloorBytes(int64_t depth) { return RoundUp(depth / kPieceDepth, kLineBytes); }

// [panels, depth, panel_width], as packing.py writes it.
struct Weight {
  const void* panels;
  Dtype dtype;
  int64_t depth;
  int64_t num_outputs;
  // Each 32-bit element is two bfloat16 values that are neighbours in a row, so `depth` is half of a row.
  // Activations are rounded to such pairs too, and one instruction does both multiply-adds.
  bool is_paired = false;
  Code code = Code::kNone;  // If it has one, that stands in for `dtype`.
  Groups groups = {};
  bool rounds_input = false;  // To 8 bits, for products of integers.
  // If not null, the weight is compact. Each panel begins so many bytes into `panels`, and the last entry ends them.
  const int64_t* panel_starts = nullptr;
  bool uses_amx = false;  // It is paired or quantized, and its depth and any groups are whole steps of kAmxDepth.

  constexpr int64_t InputSize() const { return is_paired ? 2 * depth : depth; }
};

enum class Gelu { kNone, kExact, kTanh };  // As encoder_ops.py numbers them.

// What a matmul does on the way, to save passes over its rows. The bits are those of separate kernels.
struct Fusion {
  const float* norm_weight;  // If not null, each row of the input is first given an RMS norm.
  float norm_eps;
  // The result is SiLU of the product's left half, times its right half. Each half is whole panels.
  bool is_gated;
  const float* addend;  // If not null, it is added to the result.
  // A product that is not gated may get a bias for each column, and then GELU, before any addend.
  const float* bias = nullptr;
  Gelu gelu = Gelu::kNone;

  constexpr bool HasBiasOrGelu() const { return bias || gelu != Gelu::kNone; }
};

// Rows are dealt evenly into tiles, each of which fits the registers. A tile of activations is
// stored as [depth / kLineFloats, its rows, kLineFloats]: one stream, whatever the depth.
struct MatmulJob {
  Weight weight;
  Fusion fusion;
  const float* x;
  int64_t num_rows, num_tiles;
  int64_t packed_row_size;  // The room that a row takes in a tile, in floats.
  float* out;
  // The weight is read as one stream, and prefetched from far ahead straight into the first-level cache. No bit changes.
  bool prefetches_far = false;

  constexpr int64_t FirstRow(int64_t tile) const { return tile * num_rows / num_tiles; }
  constexpr int64_t OutWidth() const { return weight.num_outputs / (fusion.is_gated ? 2 : 1); }
};

// One key/value head of one sequence. In a block it has values [slot, head_dim], then keys
// [head_dim, slot]. Values come first so that a vector read past their end stays in the block.
struct CachedHead {
  void* base;  // Where the head begins in block 0.
  Dtype dtype;
  int64_t block_stride;  // In elements.
  int64_t head_dim;
  const int32_t* block_table;
  // For bfloat16 products: the values are [slot / 2, head_dim, 2], and the keys [head_dim / 2, slot, 2].
  // Queries and softmax weights are then rounded to bfloat16 too.
  bool is_paired = false;
};

constexpr int64_t QuerySize(int64_t head_dim) { return RoundUp(head_dim, kLineFloats); }

constexpr int64_t kMaxTileQueries = 48;

// At most kMaxTileQueries queries that read the same blocks in a span.
// None has fewer of its keys than the one before.
struct Queries {
  CachedHead head;
  int64_t count;
  const float* prepared;    // [count, QuerySize]
  const int64_t* num_keys;  // [count]
  int64_t window;           // A query sees only the last so many of its keys.
  float soft_cap;           // On the scores, unless it is zero.
  const float* slopes = nullptr;  // [count], for ALiBi: a score falls by so much for each key after its own.
};

// One query's attention over some keys is PartialSize floats: the weighted sum of values, padded to
// whole lines, then a line that holds the largest score, in units of ln 2, and the sum of the weights.
constexpr int64_t PeakIndex(int64_t head_dim) { return RoundUp(head_dim, kLineFloats); }
constexpr int64_t TotalIndex(int64_t head_dim) { return PeakIndex(head_dim) + 1; }
constexpr int64_t PartialSize(int64_t head_dim) { return PeakIndex(head_dim) + kLineFloats; }

constexpr int kStreams = 4;

// For a matmul of at most `max_rows`. A task computes every `stride`th panel of the result from `first_panel` on,
// and these must read at most kStreams of the weight's.
struct FewRows {
  int64_t max_rows;
  void (*multiply)(const MatmulJob& job, const float* tile, int64_t first_panel, int64_t stride);
};

struct LowRankJob;
struct LowRankTile;

// The part of a matmul that one task computes: a range of tiles, in a range of columns that begins on a panel.
struct MatmulTask {
  const float* tiles;
  int64_t first_tile, end_tile, first_column, end_column;
  void* scratch;  // For a compact weight without AMX: room for one panel in bfloat16.
};

// The kernels for one way of storing a weight.
struct MatmulKernels {
  int64_t max_tile_rows;
  int64_t (*packed_row_size)(int64_t depth);
  // Writes one tile of the input to its place among `tiles`.
  void (*pack_tile)(const MatmulJob& job, int64_t tile, float* tiles);
  void (*multiply)(const MatmulJob& job, const MatmulTask& task);
  FewRows few;
  // Writes one of the weight's rows in float32.
  void (*unpack_row)(const Weight& weight, int64_t row, float* out);
};

// Products of integer weights and a rounded input. They are compiled apart, since processors that agree in all else
// differ in their instructions for these. The results do not differ.
struct IntegerKernels {
  MatmulKernels int8, int4;
};

// One AMX instruction multiplies so many rows, through so many bfloat16 values of the depth.
constexpr int64_t kAmxRows = 16, kAmxDepth = 32;
constexpr int64_t kAmxSliceSteps = 64;  // A matmul of many rows takes so many such steps of the depth at a time.
constexpr int64_t kMaxAmxTaskPanels = 16;

// These stand in for the AVX-512 kernels of the same names, wherever products are in bfloat16.
struct AmxKernels {
  void (*pack_tile)(const MatmulJob& job, int64_t tile, float* tiles);
  // The task's scratch has room for a panel's slice in bfloat16, and for all its sums, with kAmxRows rows to a tile.
  void (*multiply)(const MatmulJob& job, const MatmulTask& task);
  // The head is paired, and is whole steps. It may read kAmxRows prepared queries past the last.
  void (*attend_span)(const Queries& queries, int64_t span, float* partials);
};

struct Kernels {
  int64_t panel_width;

  MatmulKernels plain, widened_int8, widened;
  // The next two are zero for an instruction set that has no compact weights.
  MatmulKernels compact;
  // Takes `panel_width` rows of a bfloat16 weight, and returns how many bytes it wrote.
  int64_t (*compact_panel)(const uint16_t* weight_rows, int64_t depth, bool is_paired, uint8_t* panel);

  void (*write_cache)(const CachedHead& head, int64_t position, const float* key, const float* value);
  void (*write_latent)(const CachedHead& head, int64_t position, const float* entry);
  // Lays `count` of a latent cache's entries out as keys and values, from the first block of `to` on.
  void (*expand_latents)(const CachedHead& from, int64_t first_key, int64_t count, const CachedHead& to);
  // Copies the blocks that hold keys `skip` to `end` of a span, from 8-bit floats to float16 in UnitOf them.
  // `to` has one head, and counts the span's keys from zero.
  void (*widen_span)(const CachedHead& from, int64_t span, int64_t skip, int64_t end, const CachedHead& to);
  // Scales a query so that its scores are in units of ln 2, and pads it to QuerySize.
  void (*prepare_query)(const float* query, int64_t head_dim, float scale, bool is_paired, float* out);
  // Writes one partial for each query. That of a query which sees none of the span is unspecified.
  void (*attend_span)(const Queries& queries, int64_t span, float* partials);
  void (*merge_partial)(float* into, const float* later, int64_t head_dim);
  void (*finish_partial)(const float* partial, int64_t head_dim, float unit, float* out);

  void (*rms_norm)(const float* x, const float* weight, float eps, int64_t size, float* out);
  void (*layer_norm)(const float* x, const float* weight, const float* bias, float eps, int64_t size,
                     float* out);
  void (*rotate)(const float* x, const float* cos, const float* sin, int64_t size, float* out);
  void (*silu_and_mul)(const float* gate, const float* up, int64_t size, float* out);
  void (*add_low_rank)(const LowRankJob& job, const LowRankTile& tile, float* scratch);
};

extern const Kernels kernels_avx512, kernels_avx2, kernels_neon, kernels_portable;
extern const AmxKernels kernels_amx;
extern const IntegerKernels integers_avx512, integers_avx2, integers_neon, integers_portable;
extern const IntegerKernels integers_avx512_dot, integers_avx2_dot, integers_neon_dot, integers_neon_i8mm;

}  // namespace tercet
