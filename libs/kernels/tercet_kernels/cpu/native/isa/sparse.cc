// The arithmetic of sparse attention. Chosen rows lie anywhere, so they cannot be stored transposed as other keys are.
// Instead each head has a lane, and a row's numbers are broadcast. Every sum is one chain of multiply-adds in that lane,
// so a query's bits depend only on its own rows and their order.
#include "../sparse.h"

#include "math.h"

namespace tercet {
namespace {

constexpr int kTile = kAccumulators / 2;  // The keys, or the dimensions of a value, that share the registers.
constexpr float kLowest = -__FLT_MAX__;
constexpr int64_t kRowsAhead = 4;  // How far the widening of rows reads ahead of itself.
static_assert(kSpanRows % kTile == 0 && kTile <= kLineFloats);

TERCET_INLINE Vec Load(const E5m2* from) { return FromFloat16(SignExtended(LoadBits<Bytes>(from)) << 8); }
TERCET_INLINE Vec Load(const E4m3* from) {
  constexpr uint16_t kNanInUnits = 0x7f << 7;
  const Halves halves = E4m3InUnits(LoadBits<Bytes>(from));
  return FromFloat16(halves | Halves((halves & 0x7fff) == kNanInUnits)) * kE4m3Unit;
}

void WriteRow(const RowCache& cache, int64_t id, const float* row) {
  WithStoredType(cache.dtype, [&]<typename T>(T) {
    T* stored = static_cast<T*>(cache.base) + id * cache.width;
    for (int64_t d = 0; d < cache.width; d += kLanes) {
      StoreUpTo(stored + d, LoadUpTo(row + d, cache.width - d), cache.width - d);
    }
  });
}

void WidenRows(const RowCache& cache, const int64_t* ids, int64_t count, float* wide) {
  const int64_t width = cache.width;
  WithStoredType(cache.dtype, [&]<typename T>(T) {
    const T* const base = static_cast<const T*>(cache.base);
    for (int64_t i = 0; i < count; ++i, wide += WideRowSize(width)) {
      const T *row = base + ids[i] * width, *later = base + ids[Least(i + kRowsAhead, count - 1)] * width;
      for (int64_t d = 0; d < width; d += kLanes) {
        __builtin_prefetch(later + d);
        Store(wide + d, LoadUpTo(row + d, width - d));
      }
    }
  });
}

void WidenKeys(const IndexKeys& keys, int64_t first, int64_t count, float* wide) {
  int64_t ids[kSpanRows];
  for (int64_t i = 0; i < count; ++i) ids[i] = keys.RowOf(first + i);
  WidenRows(keys.cache, ids, count, wide);
}

// Lays rows [count, depth] out as [depth, bundle], times a factor. The other lanes are zero.
void Transpose(const float* rows, int64_t count, int64_t depth, float factor, int64_t bundle, float* out) {
  for (int64_t d = 0; d < depth; ++d) {
    for (int64_t lane = 0; lane < bundle; ++lane) *out++ = lane < count ? rows[lane * depth + d] * factor : 0;
  }
}

// Adds numbers[i * across + j * along] * vectors[j] to sums[i], for each j below `depth` in turn.
template <int kVectors>
TERCET_INLINE void AddProducts(Vec (&sums)[kTile][kVectors], const float* numbers, int64_t across, int64_t along,
                               const float* vectors, int64_t depth) {
  for (int64_t j = 0; j < depth; ++j, numbers += along, vectors += kVectors * kLanes) {
    TERCET_UNROLL for (int i = 0; i < kTile; ++i) {
      TERCET_UNROLL for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = Fma(Splat(numbers[i * across]), Load(vectors + v * kLanes), sums[i][v]);
      }
    }
  }
}

// Multiplies `count` widened rows by transposed queries: [count, bundle]. It fills whole tiles, from whatever is there.
template <int kVectors>
__attribute__((noinline)) void Score(const float* rows, int64_t row_size, int64_t count, const float* queries,
                                     int64_t depth, float* scores) {
  for (int64_t first = 0; first < count; first += kTile) {
    Vec sums[kTile][kVectors];
    TERCET_UNROLL for (int i = 0; i < kTile * kVectors; ++i) sums[i / kVectors][i % kVectors] = Vec{};
    AddProducts(sums, rows + first * row_size, row_size, 1, queries, depth);
    TERCET_UNROLL for (int i = 0; i < kTile * kVectors; ++i, scores += kLanes) {
      Store(scores, sums[i / kVectors][i % kVectors]);
    }
  }
}

// Turns a span's scores into weights, in place. Returns the factor by which all earlier weights shrink.
TERCET_INLINE Vec Exponentiate(float* scores, int64_t bundle, int64_t count, Vec& peak, Vec& total) {
  const Vec earlier_peak = peak;
  for (int64_t i = 0; i < count; ++i) peak = Max(Load(scores + i * bundle), peak);
  const Vec decay = Exp2OfNegative(earlier_peak - peak);
  Vec added = {};
  for (int64_t i = 0; i < count; ++i) {
    const Vec weight = Exp2OfNegative(Load(scores + i * bundle) - peak);
    Store(scores + i * bundle, weight);
    added += weight;
  }
  total = Fma(total, decay, added);
  return decay;
}

// Decays `weighted` [value_dim, bundle], and adds the span's values to it. It too fills whole tiles.
template <int kVectors>
__attribute__((noinline)) void Weigh(const float* values, int64_t row_size, int64_t count, const float* weights,
                                     const Vec* decays, int64_t value_dim, float* weighted) {
  for (int64_t first = 0; first < value_dim; first += kTile, weighted += kTile * kVectors * kLanes) {
    Vec sums[kTile][kVectors];
    TERCET_UNROLL for (int i = 0; i < kTile * kVectors; ++i) {
      sums[i / kVectors][i % kVectors] = Load(weighted + i * kLanes) * decays[i % kVectors];
    }
    AddProducts(sums, values + first, 1, row_size, weights, count);
    TERCET_UNROLL for (int i = 0; i < kTile * kVectors; ++i) Store(weighted + i * kLanes, sums[i / kVectors][i % kVectors]);
  }
}

template <int kVectors>
void AttendBundle(const SparseAttentionJob& job, int64_t query, int64_t first_head, int64_t num_heads, float* scratch) {
  constexpr int64_t kBundle = kVectors * kLanes;
  const int64_t row_size = WideRowSize(job.cache.width), first = query * job.num_heads + first_head;
  float *const rows = scratch, *const queries = rows + kSpanRows * row_size;
  float *const scores = queries + job.key_dim * kBundle, *const weighted = scores + kSpanRows * kBundle;
  Transpose(job.q + first * job.key_dim, num_heads, job.key_dim, job.scale * kLog2E, kBundle, queries);

  // Earlier attention counts as one row, whose score is its log total.
  const int64_t num_earlier = job.earlier ? num_heads : 0;
  Transpose(job.earlier ? job.earlier + first * job.value_dim : nullptr, num_earlier, job.value_dim, 1, kBundle, weighted);
  Vec peaks[kVectors], totals[kVectors] = {}, decays[kVectors];
  for (Vec& peak : peaks) peak = Splat(kLowest);
  for (int64_t head = 0; head < num_earlier; ++head) {
    peaks[head / kLanes][head % kLanes] = job.earlier_log_totals[first + head] * kLog2E;
    totals[head / kLanes][head % kLanes] = 1;
  }

  for (const int32_t *next = job.row_ids + query * job.num_ids, *end = next + job.num_ids; next < end;) {
    int64_t ids[kSpanRows], count = 0;
    for (; next < end && count < kSpanRows; ++next) {
      if (*next >= 0) ids[count++] = *next;
    }
    if (count == 0) break;
    WidenRows(job.cache, ids, count, rows);
    Score<kVectors>(rows, row_size, count, queries, job.key_dim, scores);
    for (int v = 0; v < kVectors; ++v) decays[v] = Exponentiate(scores + v * kLanes, kBundle, count, peaks[v], totals[v]);
    Weigh<kVectors>(rows + job.first_value, row_size, count, scores, decays, job.value_dim, weighted);
  }

  for (int64_t head = 0; head < num_heads; ++head) {
    const float total = totals[head / kLanes][head % kLanes], share = 1 / total;
    float* out = job.out + (first + head) * job.value_dim;
    for (int64_t d = 0; d < job.value_dim; ++d) out[d] = weighted[d * kBundle + head] * share;
    job.log_totals[first + head] = peaks[head / kLanes][head % kLanes] / kLog2E + __builtin_logf(total);
  }
}

void Attend(const SparseAttentionJob& job, int64_t query, int64_t first_head, int64_t num_heads, float* scratch) {
  (num_heads > kLanes ? AttendBundle<2> : AttendBundle<1>)(job, query, first_head, num_heads, scratch);
}

void ScoreKeys(const IndexKeys& keys, const float* q, const float* weights, int64_t num_heads, int64_t first,
               int64_t end, float* scores, float* scratch) {
  constexpr int64_t kBundle = 2 * kLanes;
  const int64_t depth = keys.cache.width, row_size = WideRowSize(depth);
  float *const rows = scratch, *const queries = rows + kSpanRows * row_size;
  float* const padded_weights = queries + RoundUp(num_heads, kBundle) * depth;
  Transpose(weights, num_heads, 1, 1, RoundUp(num_heads, kBundle), padded_weights);
  for (int64_t head = 0; head < num_heads; head += kBundle) {
    Transpose(q + head * depth, num_heads - head, depth, 1, kBundle, queries + head * depth);
  }
  for (int64_t key = first; key < end; key += kSpanRows) {
    const int64_t count = Least(kSpanRows, end - key);
    WidenKeys(keys, key, count, rows);
    Vec sums[kSpanRows] = {};
    for (int64_t head = 0; head < num_heads; head += kBundle) {
      alignas(kLineBytes) float products[kSpanRows * kBundle];
      Score<2>(rows, row_size, count, queries + head * depth, depth, products);
      for (int64_t i = 0; i < 2 * count; ++i) {
        const Vec weight = Load(padded_weights + head + i % 2 * kLanes);
        sums[i / 2] = Fma(Max(Vec{}, Load(products + i * kLanes)), weight, sums[i / 2]);
      }
    }
    for (int64_t i = 0; i < count; ++i) scores[key + i] = SumOfLanes(sums[i]);
  }
}

template <int kVectors>
void ScoreBlocksOfBundle(const IndexKeys& keys, const float* q, const int32_t* num_keys, int64_t num_queries,
                         int64_t block_keys, int64_t first, int64_t end, float* scores, int64_t stride, float* scratch) {
  constexpr int64_t kBundle = kVectors * kLanes;
  const int64_t depth = keys.cache.width, row_size = WideRowSize(depth);
  float *const rows = scratch, *const queries = rows + kSpanRows * row_size;
  Transpose(q, num_queries, depth, 1, kBundle, queries);
  Integers limits[kVectors] = {};
  std::memcpy(limits, num_keys, num_queries * sizeof(int32_t));
  for (int64_t block = first; block < end; ++block) {
    Vec peaks[kVectors];
    for (Vec& peak : peaks) peak = Splat(kLowest);
    const int64_t end_key = Least((block + 1) * block_keys, num_keys[num_queries - 1]);
    for (int64_t key = block * block_keys; key < end_key; key += kSpanRows) {
      const int64_t count = Least(kSpanRows, end_key - key);
      alignas(kLineBytes) float products[kSpanRows * kBundle];
      WidenKeys(keys, key, count, rows);
      Score<kVectors>(rows, row_size, count, queries, depth, products);
      for (int64_t i = 0; i < count; ++i) {
        TERCET_UNROLL for (int v = 0; v < kVectors; ++v) {
          const Vec product = Load(products + i * kBundle + v * kLanes);
          const Vec peak = product != product ? Splat(kInfinity) : Max(product, peaks[v]);
          peaks[v] = int32_t(key + i) < limits[v] ? peak : peaks[v];
        }
      }
    }
    for (int64_t query = 0; query < num_queries; ++query) {
      scores[query * stride + block] = peaks[query / kLanes][query % kLanes];
    }
  }
}

void ScoreBlocks(const IndexKeys& keys, const float* q, const int32_t* num_keys, int64_t num_queries, int64_t block_keys,
                 int64_t first, int64_t end, float* scores, int64_t stride, float* scratch) {
  const auto score = num_queries > kLanes ? ScoreBlocksOfBundle<2> : ScoreBlocksOfBundle<1>;
  score(keys, q, num_keys, num_queries, block_keys, first, end, scores, stride, scratch);
}

void PoolRows(const RowCache& cache, const int32_t* row_ids, int64_t num_ids, const float* biases, float* out) {
  const int64_t size = cache.width / 2;
  for (int64_t d = 0; d < size; d += kLanes) {
    const auto for_each_row = [&](auto body) {
      for (int64_t i = 0; i < num_ids; ++i) {
        if (row_ids[i] < 0) continue;
        const float* values = static_cast<const float*>(cache.base) + row_ids[i] * cache.width + d;
        body(LoadUpTo(values, size - d), LoadUpTo(values + size, size - d) + LoadUpTo(biases + i * size + d, size - d));
      }
    };
    Vec peak = Splat(kLowest), total = {}, weighted = {};
    for_each_row([&](Vec, Vec gate) { peak = Max(gate, peak); });
    for_each_row([&](Vec value, Vec gate) {
      const Vec weight = ExpOfNegative(gate - peak);
      total += weight, weighted = Fma(weight, value, weighted);
    });
    StoreUpTo(out + d, weighted / total, size - d);
  }
}

}  // namespace

const SparseKernels TERCET_TABLE = {
    .lanes = kLanes,
    .write_row = WriteRow,
    .attend = Attend,
    .score_keys = ScoreKeys,
    .score_blocks = ScoreBlocks,
    .pool_rows = PoolRows,
};

}  // namespace tercet
