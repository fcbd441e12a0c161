// Chooses, for each query, the candidates that an index scores highest.
#pragma once

#include "operations.h"
#include "sparse.h"

namespace tercet {

struct SelectionJob {
  const float* q;  // [tokens, num_heads, the cache's width]
  int64_t num_heads;
  RowCache cache;
  int64_t keys_per_block;
  int64_t num_seqs;
  const int32_t *query_starts, *kv_lens;
  const int32_t* block_tables;  // [sequences, table_width]
  int64_t table_width;
  int64_t top_k;
  int32_t* out;  // [queries, top_k]. A query's choices ascend, and the caller has filled it with -1.
};

// A query is a token, and a candidate is a key. `weights` is [tokens, num_heads].
void SelectKeys(const Backend& backend, const SelectionJob& job, const float* weights, int64_t tokens_per_key);
// A query is a token's head, and a candidate is `block_keys` keys. The last `num_local` candidates always win.
void SelectBlocks(const Backend& backend, const SelectionJob& job, int64_t block_keys, int64_t num_local);

}  // namespace tercet
