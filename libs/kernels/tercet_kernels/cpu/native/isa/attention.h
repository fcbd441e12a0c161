// A score is one chain of multiply-adds along the head, and a weighted value one chain along the
// keys of a span, each in a lane of its own. So a query's bits do not depend on its neighbours.
#pragma once

#include "math.h"
#include "pairs.h"

namespace tercet {
namespace {

// Queries that go through the registers together, and the vectors that each of them can accumulate.
// The more queries, the fewer times each key and value is widened.
constexpr int kMaxQueries = kAccumulators / 2;
constexpr int VectorsFor(int num_queries) { return 4 * num_queries <= kAccumulators ? 4 : 2; }

// Adds factors[q * stride] * vector(v) to sums[q][v]. Only the shorter side is held in registers.
template <typename T, int kQueries, int kVectors, typename LoadVector>
TERCET_INLINE void AddOuterProduct(Vec (&sums)[kQueries][kVectors], const float* factors, int64_t stride,
                                   LoadVector vector) {
  constexpr bool kByQuery = kVectors < kQueries;
  TERCET_UNROLL for (int i = 0; i < kQueries * kVectors; ++i) {
    const int q = kByQuery ? i / kVectors : i % kQueries, v = kByQuery ? i % kVectors : i / kQueries;
    sums[q][v] = Accumulate<T>(Splat(factors[q * stride]), vector(v), sums[q][v]);
  }
}

// In a paired cache, the values of two neighbouring positions are at one address.
template <typename T>
TERCET_INLINE T* ValuesOf(const CachedHead& head, uint64_t position) {
  const int64_t block = head.block_table[position / kBlockSize];
  const uint64_t stride = head.block_stride, slot = position % kBlockSize;
  return static_cast<T*>(head.base) + block * (stride / kValuesIn<T>) + slot / kValuesIn<T> * head.head_dim;
}

template <typename T>
TERCET_INLINE T* KeysOf(const CachedHead& head, uint64_t position) {
  const int64_t slot = position % kBlockSize;
  return ValuesOf<T>(head, position - slot) + kBlockSize / kValuesIn<T> * head.head_dim + slot;
}

void WritePairedCache(const CachedHead& head, int64_t position, const float* key, const float* value) {
  Pair* keys = KeysOf<Pair>(head, position);
  auto* values = reinterpret_cast<float*>(ValuesOf<Pair>(head, position));  // Only as bits.
  for (int64_t d = 0; d < head.head_dim; d += kLanes) {
    const int64_t count = Least(kLanes, head.head_dim - d);
    Bfloat16 narrow[kLanes];
    Store(narrow, LoadUpTo(value + d, count));
    const Words own = Words(Load(narrow)), held = Words(LoadUpTo(values + d, count));
    StoreUpTo(values + d, Vec(position % 2 ? own | (held & 0xffff) : own >> 16 | (held & 0xffff0000)), count);
    Store(narrow, LoadUpTo(key + d, count));
    for (int64_t i = 0; i < count; i += 2) std::memcpy(keys + (d + i) / 2 * kBlockSize, narrow + i, sizeof(Pair));
  }
}

void WriteCache(const CachedHead& head, int64_t position, const float* key, const float* value) {
  if (head.is_paired) return WritePairedCache(head, position, key, value);
  WithStoredType(head.dtype, [&](auto type) {
    using T = decltype(type);
    T *keys = KeysOf<T>(head, position), *values = ValuesOf<T>(head, position);
    for (int64_t d = 0; d < head.head_dim; d += kLanes) {
      const int64_t count = Least(kLanes, head.head_dim - d);
      StoreUpTo(values + d, LoadUpTo(value + d, count), count);
      T narrow[kLanes];
      Store(narrow, LoadUpTo(key + d, count));
      for (int64_t i = 0; i < count; ++i) keys[(d + i) * kBlockSize] = narrow[i];
    }
  });
}

void PrepareQuery(const float* query, int64_t head_dim, float scale, bool is_paired, float* out) {
  WithElement(Dtype::kFloat32, is_paired, [&]<typename T>(T) {
    for (int64_t d = 0; d < head_dim; d += kLanes) {
      StoreFactors<T>(out, d, LoadUpTo(query + d, head_dim - d) * (scale * kLog2E));
    }
  });
}

// Scores kVectors vectors of keys from `first_key` on. Scores from `end_key` on are unspecified.
// With kPrefetch it also asks for those keys' values and for the keys that come next, since the
// processor cannot guess where a block is.
template <int kQueries, int kVectors, bool kPrefetch, typename T>
__attribute__((noinline)) void Score(const CachedHead& head, const float* queries, int64_t first_key,
                                     int64_t end_key, float* scores) {
  const T *keys[kVectors], *next_keys[kVectors];
  Vec sums[kQueries][kVectors];
  TERCET_UNROLL for (int v = 0; v < kVectors; ++v) {
    const int64_t key = first_key + v * kLanes, next_key = key + kVectors * kLanes;
    keys[v] = KeysOf<T>(head, key < end_key ? key : first_key);
    next_keys[v] = KeysOf<T>(head, next_key < end_key ? next_key : first_key);
    TERCET_UNROLL for (int q = 0; q < kQueries; ++q) sums[q][v] = Vec{};
  }
  const int64_t depth = head.head_dim / kValuesIn<T>, stride = QuerySize(head.head_dim);
  for (int64_t d = 0; d < depth; ++d) {
    if (kPrefetch && d % Most(kLineBytes / (kBlockSize * sizeof(T)), 1) == 0) {
      TERCET_UNROLL for (int v = 0; v < kVectors; v += kBlockSize / kLanes) {
        __builtin_prefetch(keys[v] + (d - depth) * kBlockSize, 0, kToSecondLevel);
        __builtin_prefetch(next_keys[v] + d * kBlockSize);
      }
    }
    AddOuterProduct<T>(sums, queries + d, stride, [&](int v) { return Load(keys[v] + d * kBlockSize); });
  }
  TERCET_UNROLL for (int q = 0; q < kQueries; ++q) {
    TERCET_UNROLL for (int v = 0; v < kVectors; ++v) Store(scores + q * kSpanKeys + v * kLanes, sums[q][v]);
  }
}

// The largest of a query's `count` scores. It pads them to whole vectors with scores that weigh nothing.
TERCET_INLINE float FindPeak(float* scores, int64_t count) {
  const int64_t last = (count - 1) / kLanes * kLanes;
  Vec peaks = LaneNumbers() < float(count - last) ? Load(scores + last) : Splat(-kInfinity);
  Store(scores + last, peaks);
  for (int64_t i = 0; i < last; i += kLanes) peaks = Max(peaks, Load(scores + i));
  return MaxOfLanes(peaks);
}

// Turns scores into weights, in place, as factors for elements of T. Returns their total.
template <typename T>
TERCET_INLINE float Exponentiate(float* scores, int64_t count, float peak) {
  Vec totals = {};
  for (int64_t i = 0; i < count; i += kLanes) {
    const Vec weights = Exp2OfNegative(Load(scores + i) - peak);
    StoreFactors<T>(scores, i, weights);
    totals += weights;
  }
  return SumOfLanes(totals);
}

// Sums weighted values over the keys from skips[q] to counts[q] of a span, for kVectors vectors from
// `first_dim` on. A few queries also ask for the next span's keys, up to `end_key`, so that memory is never idle.
template <int kQueries, int kVectors, typename T>
__attribute__((noinline)) void Weigh(const CachedHead& head, const float* weights, int64_t first_key,
                                     const int64_t* skips, const int64_t* counts, int64_t first_dim,
                                     int64_t end_key, float* partials) {
  // A step takes one key, or two in a paired cache.
  constexpr int64_t kStep = kValuesIn<T>;
  constexpr bool kIsBoundByMemory = kQueries < kMaxQueries;
  const int64_t head_dim = head.head_dim;
  const int64_t first_shared = RoundUp(skips[kQueries - 1], kStep);
  const int64_t end_shared = Most(counts[0] / kStep * kStep, first_shared);
  Vec sums[kQueries][kVectors];
  // A query passes over the keys that only others see: a weight of zero would not silence a NaN.
  const auto add_alone = [&](int q, int64_t first, int64_t end) __attribute__((always_inline)) {
    for (uint64_t key = first / kStep * kStep; int64_t(key) < end; key += kStep) {
      const T* values = ValuesOf<T>(head, first_key + key) + first_dim;
      uint32_t seen = ~0u;  // The query may see only one key of a pair.
      if (kStep == 2 && int64_t(key) < skips[q]) seen &= 0xffff0000;
      if (kStep == 2 && int64_t(key + 1) >= counts[q]) seen &= 0xffff;
      TERCET_UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec own = Vec(Words(Load(values + v * kLanes)) & seen);
        sums[q][v] = Accumulate<T>(Splat(weights[q * kSpanKeys + key / kStep]), own, sums[q][v]);
      }
    }
  };
  TERCET_UNROLL for (int q = 0; q < kQueries; ++q) {
    TERCET_UNROLL for (int v = 0; v < kVectors; ++v) sums[q][v] = Vec{};
    add_alone(q, skips[q], Least(first_shared, counts[q]));
  }
  for (int64_t key = first_shared; key < end_shared;) {
    const T* values = ValuesOf<T>(head, first_key + key) + first_dim;
    const float* factors = weights + key / kStep;
    // A block's keys are as large as its values, and follow them.
    const int64_t later = first_key + key + kSpanKeys;
    const T* later_keys = nullptr;
    if (kIsBoundByMemory && later < end_key) {
      later_keys = ValuesOf<T>(head, later) + first_dim + kBlockSize / kStep * head_dim;
    }
    for (const int64_t end = Least(RoundUp(key + 1, kBlockSize), end_shared); key < end; key += kStep) {
      if (later_keys) {
        TERCET_UNROLL for (size_t i = 0; i < kVectors * kLanes; i += kLineBytes / sizeof(T)) {
          __builtin_prefetch(later_keys + i, 0, kToSecondLevel);
        }
        later_keys += head_dim;
      }
      AddOuterProduct<T>(sums, factors++, kSpanKeys, [&](int v) { return Load(values + v * kLanes); });
      values += head_dim;
    }
  }
  TERCET_UNROLL for (int q = 0; q < kQueries; ++q) {
    add_alone(q, end_shared, counts[q]);
    float* partial = partials + q * PartialSize(head_dim) + first_dim;
    TERCET_UNROLL for (int v = 0; v < kVectors; ++v) Store(partial + v * kLanes, sums[q][v]);
  }
}

// Caps a query's scores, and gives those before its window no weight.
TERCET_INLINE void Restrict(float* scores, int64_t skip, int64_t count, float soft_cap) {
  const float cap = soft_cap * kLog2E;
  for (int64_t i = skip / kLanes * kLanes; soft_cap != 0 && i < count; i += kLanes) {
    Store(scores + i, Tanh(Load(scores + i) / cap) * cap);
  }
  for (int64_t i = 0; i < skip; ++i) scores[i] = -kInfinity;
}

// Adds ALiBi's bias to the scores of query `query`, for the keys from `skip` to `count` of a span.
TERCET_INLINE void AddDistances(const Queries& all, int64_t query, int64_t first_key, int64_t skip, int64_t count,
                                float* scores) {
  const Vec slope = Splat(all.slopes[query] * kLog2E);
  const int64_t own_key = all.num_keys[query] - 1 - first_key;
  for (int64_t i = skip / kLanes * kLanes; i < count; i += kLanes) {
    Store(scores + i, Fma(LaneNumbers() + float(i - own_key), slope, Load(scores + i)));
  }
}

template <int kQueries, typename T>
void AttendQueries(const Queries& all, int64_t first_query, int64_t first_key, float* partials) {
  const CachedHead& head = all.head;
  int64_t skips[kQueries], counts[kQueries];
  for (int q = 0; q < kQueries; ++q) {
    const int64_t end = all.num_keys[first_query + q] - first_key;
    skips[q] = Most(end - all.window, 0), counts[q] = Least(end, kSpanKeys);
  }
  const float* queries = all.prepared + first_query * QuerySize(head.head_dim);
  const int64_t partial_size = PartialSize(head.head_dim);
  partials += first_query * partial_size;

  alignas(kLineBytes) float scores[kQueries * kSpanKeys];
  constexpr int kVectors = VectorsFor(kQueries);
  const int64_t longest = counts[kQueries - 1], end_key = all.num_keys[first_query + kQueries - 1];
  // The first queries bring the span into the processor's cache for the rest.
  const auto score =
      first_query == 0 ? Score<kQueries, kVectors, true, T> : Score<kQueries, kVectors, false, T>;
  constexpr int kKeys = kVectors * kLanes;
  for (int64_t key = skips[0] / kKeys * kKeys; key < longest; key += kKeys) {
    score(head, queries, first_key + key, end_key, scores + key);
  }
  for (int q = 0; q < kQueries; ++q) Restrict(scores + q * kSpanKeys, skips[q], counts[q], all.soft_cap);
  for (int q = 0; all.slopes && q < kQueries; ++q) {
    AddDistances(all, first_query + q, first_key, skips[q], counts[q], scores + q * kSpanKeys);
  }
  // All the peaks come first, so that the processor can overlap their long chains.
  float peaks[kQueries];
  for (int q = 0; q < kQueries; ++q) peaks[q] = FindPeak(scores + q * kSpanKeys, counts[q]);
  for (int q = 0; q < kQueries; ++q) {
    float* partial = partials + q * partial_size;
    partial[PeakIndex(head.head_dim)] = peaks[q];
    partial[TotalIndex(head.head_dim)] = Exponentiate<T>(scores + q * kSpanKeys, counts[q], peaks[q]);
  }
  for (int64_t d = 0; d < head.head_dim; d += kVectors * kLanes) {
    WithCount<kVectors>(CeilDiv(head.head_dim - d, kLanes), [&](auto vectors) {
      const int64_t prefetch_end = first_query == 0 ? end_key : 0;
      Weigh<kQueries, vectors(), T>(head, scores, first_key, skips, counts, d, prefetch_end, partials);
    });
  }
}

struct QueryRange {
  int64_t first, end;
};

// The queries that see some of a span.
QueryRange QueriesOfSpan(const Queries& all, int64_t span) {
  int64_t first = 0, end = all.count;
  while (first < end && all.num_keys[first] <= span * kSpanKeys) ++first;
  while (first < end && all.num_keys[end - 1] - all.window >= (span + 1) * kSpanKeys) --end;
  return {first, end};
}

void AttendSpan(const Queries& all, int64_t span, float* partials) {
  const int64_t first_key = span * kSpanKeys;
  const QueryRange range = QueriesOfSpan(all, span);
  WithElement(all.head.dtype, all.head.is_paired, [&]<typename T>(T) {
    for (int64_t query = range.first; query < range.end; query += kMaxQueries) {
      WithCount<kMaxQueries>(range.end - query,
                             [&](auto count) { AttendQueries<count(), T>(all, query, first_key, partials); });
    }
  });
}

void MergePartial(float* into, const float* later, int64_t head_dim) {
  const int64_t peak_at = PeakIndex(head_dim), total_at = TotalIndex(head_dim);
  const Vec peak = Max(Splat(into[peak_at]), Splat(later[peak_at]));
  const Vec into_share = Exp2OfNegative(into[peak_at] - peak);
  const Vec later_share = Exp2OfNegative(later[peak_at] - peak);
  for (int64_t d = 0; d < head_dim; d += kLanes) {
    Store(into + d, Fma(Load(later + d), later_share, Load(into + d) * into_share));
  }
  into[peak_at] = peak[0];
  into[total_at] = later[total_at] * later_share[0] + into[total_at] * into_share[0];
}

void FinishPartial(const float* partial, int64_t head_dim, float unit, float* out) {
  const float scale = unit / partial[TotalIndex(head_dim)];
  for (int64_t d = 0; d < head_dim; d += kLanes) StoreUpTo(out + d, Load(partial + d) * scale, head_dim - d);
}

}  // namespace
}  // namespace tercet
