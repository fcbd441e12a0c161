// Attention in both directions within packed segments, without a cache.
#pragma once

#include <span>

#include "operations.h"

namespace tercet {

struct EncoderAttentionJob {
  const float* qkv;  // [tokens, num_heads + 2 * num_kv_heads, head_dim]
  float* out;        // [tokens, num_heads, head_dim]
  int64_t num_heads, num_kv_heads, head_dim;
  float scale;
  int64_t window;  // A token sees those that are fewer than so many places from it.
  bool is_paired;  // As in CachedHead.
  std::span<const int32_t> starts;
};

void EncoderAttention(const Backend& backend, const EncoderAttentionJob& job);

}  // namespace tercet
