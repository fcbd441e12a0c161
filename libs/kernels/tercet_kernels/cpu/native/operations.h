// Whole operations, cut into tasks for the pool. Their arguments have been checked.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels.h"
#include "thread_pool.h"

namespace tercet {

struct Backend {
  const Kernels& kernels;
  const IntegerKernels& integers;
  ThreadPool& pool;
  const AmxKernels* amx = nullptr;
  bool prefetches_far = false;  // As in MatmulJob.

  const MatmulKernels& For(const Weight& weight) const {
    const bool is_int8 = weight.code == Code::kInt8;
    if (weight.rounds_input) return is_int8 ? integers.int8 : integers.int4;
    if (weight.code != Code::kNone) return is_int8 ? kernels.widened_int8 : kernels.widened;
    return weight.panel_starts ? kernels.compact : kernels.plain;
  }
};

// Calls body(row) for rows of `row_size` floats, in tasks that are large enough to be worth sharing.
template <typename Body>
void ForEachRow(ThreadPool& pool, int64_t num_rows, int64_t row_size, const Body& body) {
  constexpr int64_t kFloatsPerTask = 16384;
  const int64_t rows_per_task = CeilDiv(kFloatsPerTask, std::max<int64_t>(row_size, 1));
  pool.ForEach(CeilDiv(num_rows, rows_per_task), [&](int64_t task) {
    const int64_t end = std::min(num_rows, (task + 1) * rows_per_task);
    for (int64_t row = task * rows_per_task; row < end; ++row) body(row);
  });
}

void Matmul(const Backend& backend, const float* x, int64_t num_rows, const Weight& weight,
            const Fusion& fusion, float* out);
// Applies only a fusion's bias, GELU and addend. `out` may be `x`.
void ApplyToRows(const Backend& backend, const Fusion& fusion, const float* x, int64_t num_rows, int64_t width,
                 float* out);
// Matmul calls this for a weight that uses AMX.
void AmxMatmul(const Backend& backend, const float* x, int64_t num_rows, const Weight& weight,
               const Fusion& fusion, float* out);

// The room that a compact weight takes at most. Its size cannot follow its values, as programs are compiled for it.
// It is 0 if such a weight cannot be compact.
int64_t CompactBytes(const Kernels& kernels, int64_t num_panels, int64_t depth);
// From bfloat16 [num_panels * panel_width, depth]. `out` begins on a line.
void Compact(const Kernels& kernels, const uint16_t* rows, int64_t num_panels, int64_t depth, bool is_paired,
             void* out);

struct AttentionJob {
  const float* q;  // A token has [num_heads, head_dim].
  const float* k;  // A token has [num_kv_heads, head_dim], as in `v`.
  const float* v;  // If null, the cache is MLA's: [blocks, kBlockSize, head_dim], and `k` has its entries.
  int64_t q_stride, kv_stride;  // From one token to the next.
  const float* cos;             // [tokens, head_dim], as is `sin`. If not null, they turn q and k.
  const float* sin;
  float* out;   // [tokens, num_heads, head_dim]
  void* cache;  // [blocks, num_kv_heads, 2, kBlockSize * head_dim]
  Dtype cache_dtype;
  bool is_paired;  // As in CachedHead.
  int64_t num_heads, num_kv_heads, head_dim;
  float scale;
  int64_t window;      // The most keys that a query sees.
  float soft_cap;      // Zero for none.
  const float* sinks;  // [num_heads], or null.
  const float* slopes;  // ALiBi's: [num_heads], or null.
  // [tokens], or null. A token whose entry is not zero also sees the later keys before that position.
  const int32_t* key_ends;
  int64_t num_seqs;
  const int32_t* query_starts;
  const int32_t* kv_lens;
  const int32_t* block_tables;  // [sequences, table_width]
  int64_t table_width;
};

void PagedAttention(const Backend& backend, const AttentionJob& job);

}  // namespace tercet
