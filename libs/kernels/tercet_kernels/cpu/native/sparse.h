// Sparse attention: choosing keys by an index, and attending to the rows that were chosen.
// tercet_kernels/sparse.py describes each operation.
#pragma once

#include "kernel_tables.h"

namespace tercet {

// A cache whose row `id` begins `id * width` elements in. A negative id stands for no row.
struct RowCache {
  void* base;
  Dtype dtype;
  int64_t width;
};

// Rows are widened to float32 so many at a time. Softmax is rescaled after each such span of a query's rows.
constexpr int64_t kSpanRows = 48;
// The floats from one widened row to the next. The extra line spreads the rows over the processor's cache.
constexpr int64_t WideRowSize(int64_t width) { return RoundUp(width, kLineFloats) + kLineFloats; }
constexpr int64_t kMaxBundle = 2 * kLineFloats;  // A bundle is the heads that fill one or two vectors.

struct SparseAttentionJob {
  const float* q;  // [queries, num_heads, key_dim]
  RowCache cache;
  const int32_t* row_ids;  // [queries, num_ids]
  int64_t num_heads, num_ids, key_dim, first_value, value_dim;
  float scale;
  const float *earlier, *earlier_log_totals;  // Null, or shaped as the next two.
  float* out;                                 // [queries, num_heads, value_dim]
  float* log_totals;                          // [queries, num_heads]

  constexpr int64_t ScratchSize() const {
    return kSpanRows * WideRowSize(cache.width) + (key_dim + kSpanRows + WideRowSize(value_dim)) * kMaxBundle;
  }
};

// The index keys of one sequence.
struct IndexKeys {
  RowCache cache;
  const int32_t* block_table;
  int64_t keys_per_block;

  constexpr int64_t RowOf(int64_t key) const {
    return block_table[key / keys_per_block] * keys_per_block + key % keys_per_block;
  }
  constexpr int64_t ScratchSize(int64_t num_queries) const {
    return kSpanRows * WideRowSize(cache.width) + RoundUp(num_queries, kMaxBundle) * (cache.width + 1);
  }
};

struct SparseKernels {
  int64_t lanes;
  void (*write_row)(const RowCache& cache, int64_t id, const float* row);
  // For one bundle of a query's heads. The query has at least one row.
  void (*attend)(const SparseAttentionJob& job, int64_t query, int64_t first_head, int64_t num_heads, float* scratch);
  // Writes one token's `scores[key]`, for the keys from `first` to `end`.
  void (*score_keys)(const IndexKeys& keys, const float* q, const float* weights, int64_t num_heads, int64_t first,
                     int64_t end, float* scores, float* scratch);
  // Writes `scores[query * stride + block]` for one bundle of queries, and the blocks of keys from `first` to `end`.
  // No query has fewer keys than the one before.
  void (*score_blocks)(const IndexKeys& keys, const float* q, const int32_t* num_keys, int64_t num_queries,
                       int64_t block_keys, int64_t first, int64_t end, float* scores, int64_t stride, float* scratch);
  // The cache is in float32.
  void (*pool_rows)(const RowCache& cache, const int32_t* row_ids, int64_t num_ids, const float* biases, float* out);

  static const SparseKernels& InUse(const Kernels&);
};

TERCET_DECLARE_TABLES(SparseKernels, sparse)

}  // namespace tercet
