// Attention to one span of a paired cache, on AMX. Scores add the head's dimensions, and weighted values the span's
// keys, in steps that are counted from the start of each. So a query's bits do not depend on its neighbours.
#pragma once

#include "../isa/attention.h"
#include "instructions.h"

namespace tercet {
namespace {

constexpr int64_t kPassDims = 4 * kLanes;  // The dimensions of the values that four registers of sums take at once.

// The keys of a span that a query sees.
struct KeyRange {
  int64_t first, end;
};

// 2^x for x <= 0, with a relative error below 1e-4, which rounding to bfloat16 hides. Exactly one at zero.
TERCET_INLINE Vec RoughExp2(Vec x) {
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  constexpr float kFit[] = {0.2276444f, 0.6951169f, 1.0f};
  Vec series = Splat(0.0770676f);
  TERCET_UNROLL for (float coefficient : kFit) series = Fma(series, fraction, Splat(coefficient));
  return _mm512_maskz_scalef_ps(0xffff, series, x);
}

TERCET_INLINE void PrefetchPairs(const Pair* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineFloats) __builtin_prefetch(from + i, 0, kToSecondLevel);
}

// Scores one register of queries against the blocks that hold `keys`. A block's keys lie just as AMX reads them.
void ScoreBlocks(const CachedHead& head, const float* queries, int64_t first_key, KeyRange keys, bool fetches_values,
                 float (*scores)[kSpanKeys]) {
  const int64_t depth = head.head_dim / 2, block_pairs = depth * kBlockSize;
  for (int64_t key = keys.first / kBlockSize * kBlockSize; key < keys.end; key += 4 * kBlockSize) {
    const int64_t num_blocks = CeilDiv(keys.end - key, kBlockSize);
    const Pair* blocks[4];
    ForEachRegister<4>(num_blocks, [&](auto i) {
      blocks[i] = KeysOf<Pair>(head, first_key + key + i * kBlockSize);
      ZeroMatrix<kSums + i>();
    });
    for (int64_t d = 0; d < depth; d += kLineFloats) {
      LoadMatrix<kLeft>(queries + d, QuerySize(head.head_dim) * sizeof(float));
      ForEachRegister<4>(num_blocks, [&](auto i) {
        LoadMatrix<kRight + i % 2>(blocks[i] + d * kBlockSize, kLineBytes);
        AddMatrixProduct<kSums + i, kLeft, kRight + i % 2>();
        if (fetches_values) PrefetchPairs(blocks[i] - block_pairs + d * kBlockSize, kLineFloats * kBlockSize);
      });
    }
    ForEachRegister<4>(num_blocks, [&](auto i) { StoreMatrix<kSums + i>(*scores + key + i * kBlockSize, sizeof *scores); });
  }
}

// Writes a query's weights for the steps that hold the keys `all`, with zeros for those that it does not see.
TERCET_INLINE void Softmax(float* scores, KeyRange own, KeyRange all, float peak, float* weights, float* total) {
  Vec totals = {};
  int64_t key = all.first / kAmxDepth * kAmxDepth;
  for (; key < own.end; key += kAmxDepth) {
    const Vec first = RoughExp2(Load(scores + key) - peak);
    const Vec second = key + kLanes < own.end ? RoughExp2(Load(scores + key + kLanes) - peak) : Vec{};
    Store(weights + key / 2, ToPairs(first, second));
    totals += first + second;
  }
  for (; key < all.end; key += kAmxDepth) Store(weights + key / 2, Vec{});
  *total = SumOfLanes(totals);
}

// A step's values lie in two blocks, and a register is read from one place. So this copies `num_dims` of them from
// `first_dim` on, with zeros outside `keys`. It also asks for the keys of the next span, up to `end_key`.
void GatherValues(const CachedHead& head, int64_t first_key, KeyRange keys, int64_t first_dim, int64_t num_dims,
                  int64_t end_key, float (*values)[kPassDims]) {
  const int64_t head_dim = head.head_dim;
  for (int64_t start = keys.first / kAmxDepth * kAmxDepth; start < RoundUp(keys.end, kAmxDepth); start += kBlockSize) {
    const int64_t later = first_key + start + kSpanKeys;
    const Pair* from = ValuesOf<Pair>(head, first_key + Least(start, keys.end - 1) / kBlockSize * kBlockSize) + first_dim;
    const Pair* later_keys = later < end_key ? KeysOf<Pair>(head, later) + first_dim : from;
    for (int64_t key = start; key < start + kBlockSize; key += 2, from += head_dim, later_keys += head_dim) {
      const auto is_seen = [&](int64_t each) { return keys.first <= each && each < keys.end; };
      const uint32_t seen = (is_seen(key) ? 0xffff : 0) | (is_seen(key + 1) ? 0xffff0000 : 0);
      for (int64_t d = 0; d < num_dims; d += kLanes) {
        __builtin_prefetch(later_keys + d, 0, kToSecondLevel);
        Store(values[key / 2] + d, Vec(Words(Load(from + d)) & seen));
      }
    }
  }
}

// Sums weighted values for one register of queries.
void WeighValues(const float (*weights)[kSpanKeys / 2], const float (*values)[kPassDims], KeyRange keys,
                 int64_t num_dims, float (*sums)[kPassDims]) {
  ForEachRegister<4>(4, [&](auto i) { ZeroMatrix<kSums + i>(); });
  for (int64_t key = keys.first / kAmxDepth * kAmxDepth; key < keys.end; key += kAmxDepth) {
    LoadMatrix<kLeft>(*weights + key / 2, sizeof *weights);
    ForEachRegister<4>(num_dims / kLanes, [&](auto i) {
      LoadMatrix<kRight + i % 2>(values[key / 2] + i * kLanes, sizeof *values);
      AddMatrixProduct<kSums + i, kLeft, kRight + i % 2>();
    });
  }
  ForEachRegister<4>(num_dims / kLanes, [&](auto i) { StoreMatrix<kSums + i>(*sums + i * kLanes, sizeof *sums); });
}

// Writes the partials of the queries from `first` to `end`, which all see some of the span.
// Returns whether any of their weighted values is NaN.
bool AttendTogether(const Queries& all, int64_t first, int64_t end, int64_t first_key, float* partials) {
  const CachedHead& head = all.head;
  const int64_t head_dim = head.head_dim, partial_size = PartialSize(head_dim);
  const auto keys_of = [&](int64_t first_query, int64_t last_query) {
    return KeyRange{Most(all.num_keys[first_query] - first_key - all.window, 0),
                    Least(all.num_keys[last_query] - first_key, kSpanKeys)};
  };
  ConfigureRegisters(Least(end - first, kAmxRows));

  alignas(kLineBytes) float weights[kMaxTileQueries][kSpanKeys / 2];
  for (int64_t start = first; start < end; start += kAmxRows) {
    const int64_t count = Least(kAmxRows, end - start);
    const KeyRange keys = keys_of(start, start + count - 1);
    alignas(kLineBytes) float scores[kAmxRows][kSpanKeys];
    ScoreBlocks(head, all.prepared + start * QuerySize(head_dim), first_key, keys, start == first, scores);
    float* const own = partials + start * partial_size;
    for (int64_t q = 0; q < count; ++q) {
      const KeyRange seen = keys_of(start + q, start + q);
      Restrict(scores[q], seen.first, seen.end, all.soft_cap);
      if (all.slopes) AddDistances(all, start + q, first_key, seen.first, seen.end, scores[q]);
      own[q * partial_size + PeakIndex(head_dim)] = FindPeak(scores[q], seen.end);
    }
    for (int64_t q = 0; q < count; ++q) {
      if (q % 4 == 0) StayAwake();
      float* const partial = own + q * partial_size;
      Softmax(scores[q], keys_of(start + q, start + q), keys, partial[PeakIndex(head_dim)], weights[start - first + q],
              partial + TotalIndex(head_dim));
    }
  }

  __mmask16 not_numbers = 0;
  for (int64_t dim = 0; dim < head_dim; dim += kPassDims) {
    const int64_t num_dims = Least(kPassDims, head_dim - dim);
    alignas(kLineBytes) float values[kSpanKeys / 2][kPassDims], sums[kAmxRows][kPassDims];
    GatherValues(head, first_key, keys_of(first, end - 1), dim, num_dims, all.num_keys[end - 1], values);
    for (int64_t start = first; start < end; start += kAmxRows) {
      const int64_t count = Least(kAmxRows, end - start);
      WeighValues(weights + (start - first), values, keys_of(start, start + count - 1), num_dims, sums);
      for (int64_t q = 0; q < count; ++q) {
        for (int64_t d = 0; d < num_dims; d += kLanes) {
          const Vec sum = Load(sums[q] + d);
          not_numbers |= _mm512_cmpunord_ps_mask(sum, sum);
          Store(partials + (start + q) * partial_size + dim + d, sum);
        }
      }
    }
  }
  return not_numbers;
}

void AttendSpanOnAmx(const Queries& all, int64_t span, float* partials) {
  const auto [first, end] = QueriesOfSpan(all, span);
  if (first == end || !AttendTogether(all, first, end, span * kSpanKeys, partials)) return;
  // A weight of zero does not silence a NaN, which may be in a value that only other queries see.
  for (int64_t query = first; query < end; ++query) AttendTogether(all, query, query + 1, span * kSpanKeys, partials);
}

}  // namespace
}  // namespace tercet
