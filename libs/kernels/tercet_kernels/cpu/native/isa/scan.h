// The delta rule and Mamba 2's scan, for one head of one sequence.
//
// Tokens are prepared a tile at a time. Then each slice of the matrix, a few vectors wide, goes through the tile while
// it stays in the first-level cache. A column has a lane of its own, and its sums run down the rows in order, so no bit
// depends on the tiles or the slices.
#pragma once

#include "../recurrent.h"
#include "gates.h"
#include "row_vectors.h"

namespace tercet {
namespace {

constexpr int kSliceVectors = kAccumulators >= 16 ? 4 : 2;  // Each takes three registers.
constexpr float kL2Eps = 1e-6f;                             // L2_EPS in recurrent.py.
constexpr int64_t kScanTokensAhead = 2;

// A token's place in the scratch memory.
struct PreparedToken {
  PreparedToken(const ScanJob& job, float* room)
      : query(room),
        key(query + job.KeyRoom()),
        decays(key + job.KeyRoom()),
        probe(decays + job.KeyRoom()),
        value(probe + job.KeyRoom()),
        rate(value + job.ValueRoom()) {}

  float *query, *key;
  float* decays;  // Of each row.
  float* probe;   // The key times the decays. It reads from the last token's matrix what the key would after them.
  float* value;
  float* rate;  // Beta, or Mamba's time step.
};

// Copies a head's part of a token's row, padded with zeros, and returns the sum of its squares by lane.
TERCET_INLINE Vec CopyHead(const Columns& columns, int64_t token, int64_t head, int64_t size, float* to) {
  const Columns own = columns.From(head * size);
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    __builtin_prefetch(own.Row(token + kScanTokensAhead) + i);
    const Vec value = LoadUpTo(own.Row(token) + i, size - i);
    Store(to + i, value);
    squares = Fma(value, value, squares);
  }
  return squares;
}

TERCET_INLINE float InverseLength(Vec squares) { return 1.0f / __builtin_sqrtf(SumOfLanes(squares) + kL2Eps); }

// `decay_rate` is -exp(a_log).
void PrepareToken(const ScanJob& job, int64_t token, int64_t head, Vec decay_rate, const PreparedToken& to) {
  const int64_t size = job.key_dim, key_head = head / (job.num_heads / job.num_key_heads);
  const Vec query_squares = CopyHead(job.queries, token, key_head, size, to.query);
  const Vec key_squares = CopyHead(job.keys, token, key_head, size, to.key);
  CopyHead(job.values, token, head, job.value_dim, to.value);
  if (job.decays_by_row) {
    CopyHead(job.time_steps, token, head, size, to.decays);
    for (int64_t i = 0; i < size; i += kLanes) {
      const Vec time_steps = Softplus(Load(to.decays + i) + LoadUpTo(job.dt_bias + head * size + i, size - i));
      Store(to.decays + i, ExpOfNegative(decay_rate * time_steps));
    }
  } else {
    const Vec unbounded = Softplus(Splat(job.time_steps.Row(token)[head] + job.dt_bias[head]));
    const Vec time_step = Clamp(unbounded, job.min_time_step, job.max_time_step);
    const Vec decay = ExpOfNegative(decay_rate * time_step);
    for (int64_t i = 0; i < size; i += kLanes) Store(to.decays + i, decay);
    *to.rate = time_step[0];
  }
  if (job.rule == Rule::kMamba2) return;
  *to.rate = job.beta_scale * Sigmoid(Splat(job.betas.Row(token)[head]))[0];
  const float query_scale = InverseLength(query_squares) / __builtin_sqrtf(size), key_scale = InverseLength(key_squares);
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec key = Load(to.key + i) * key_scale;
    Store(to.query + i, Load(to.query + i) * query_scale);
    Store(to.key + i, key);
    Store(to.probe + i, key * Load(to.decays + i));
  }
}

// Where some columns of a matrix lie.
struct Slice {
  float* first;
  int64_t stride;
};

// Arithmetic on kVectors of each row.
template <int kVectors, bool kIsWhole>
struct SliceRows {
  using Row = Vec[kVectors];
  int64_t num_rows;
  Vectors<kIsWhole> access;

  // Adds the rows, weighted by `probe`, to `recalled`.
  TERCET_INLINE void Recall(Slice from, const float* probe, Row& recalled) const {
    for (int64_t row = 0; row < num_rows; ++row, from.first += from.stride) {
      TERCET_UNROLL for (int j = 0; j < kVectors; ++j) {
        recalled[j] = Fma(Splat(probe[row]), access.Read(from.first, j), recalled[j]);
      }
    }
  }

  // Takes the slice through a token, and adds what its query reads to `out`. With kRecalls, the same pass does the next
  // token's Recall. The slice that begins at `ahead`, if any, is prefetched.
  template <bool kRecalls>
  TERCET_INLINE void Advance(Slice from, Slice to, const PreparedToken& token, const Row& update, Row& out,
                             const float* next_probe, Row& recalled, const float* ahead) const {
    for (int64_t row = 0; row < num_rows; ++row, from.first += from.stride, to.first += to.stride) {
      const Vec decay = Splat(token.decays[row]), key = Splat(token.key[row]), query = Splat(token.query[row]);
      const Vec probe = kRecalls ? Splat(next_probe[row]) : Vec{};
      TERCET_UNROLL for (int j = 0; j < kVectors; ++j) {
        const Vec entry = Fma(key, update[j], decay * access.Read(from.first, j));
        access.Write(to.first, j, entry);
        out[j] = Fma(query, entry, out[j]);
        if constexpr (kRecalls) recalled[j] = Fma(probe, entry, recalled[j]);
      }
      if (!ahead) continue;
      TERCET_UNROLL for (int i = 0; i < kVectors * kLanes; i += kLineFloats) {
        __builtin_prefetch(ahead + row * from.stride + i, 0, kToSecondLevel);
      }
    }
  }
};

// A task's tokens from `first` to `end`, which have been prepared in `tokens`.
struct ScanTile {
  int64_t first, end;
  float* tokens;
  float* matrix;  // Holds the state after a token that writes no block, slice after slice.
};

template <int kVectors, bool kIsWhole>
void ScanSlice(const ScanJob& job, const ScanTask& task, const ScanTile& tile, int64_t column) {
  constexpr int64_t kWidth = kVectors * kLanes;
  const SliceRows<kVectors, kIsWhole> rows{job.key_dim, {task.end_column - column}};
  const int64_t matrix_size = job.key_dim * job.value_dim;
  const bool is_delta = job.rule == Rule::kDelta;
  const auto slice_in = [&](int64_t block) -> Slice {
    if (block == kNoBlock) return {tile.matrix + column * job.key_dim, kWidth};
    return {job.states + (block * job.num_heads + task.head) * matrix_size + column, job.value_dim};
  };
  const auto prepared = [&](int64_t token) {
    return PreparedToken(job, tile.tokens + (token - tile.first) * job.TokenRoom());
  };
  const int64_t source = tile.first == task.sequence.first_token ? task.sequence.read : job.layout.write[tile.first - 1];
  Slice from = slice_in(source);
  // A decode waits for its state to come from memory. The next slice is the next head's first, if this is the last.
  const int64_t to_next_slice = column + kWidth < job.value_dim ? kWidth : matrix_size - column;
  const float* ahead = source == kNoBlock ? nullptr : from.first + to_next_slice;

  Vec recalled[kVectors] = {};
  if (is_delta) rows.Recall(from, prepared(tile.first).probe, recalled);
  for (int64_t token = tile.first; token < tile.end; ++token, ahead = nullptr) {
    const PreparedToken own = prepared(token);
    const Slice to = slice_in(job.layout.write[token]);
    Vec update[kVectors], out[kVectors];
    TERCET_UNROLL for (int j = 0; j < kVectors; ++j) {
      const Vec value = Load(own.value + column + j * kLanes);
      update[j] = *own.rate * (value - recalled[j]);
      out[j] = is_delta ? Vec{} : job.skips[task.head] * value;
      recalled[j] = Vec{};
    }
    if (is_delta && token + 1 < tile.end) {
      rows.template Advance<true>(from, to, own, update, out, prepared(token + 1).probe, recalled, ahead);
    } else {
      rows.template Advance<false>(from, to, own, update, out, nullptr, recalled, ahead);
    }
    float* result = job.out + (token * job.num_heads + task.head) * job.value_dim + column;
    TERCET_UNROLL for (int j = 0; j < kVectors; ++j) rows.access.Write(result, j, out[j]);
    from = to;
  }
}

void ScanHead(const ScanJob& job, const ScanTask& task, float* scratch) {
  constexpr int64_t kWidth = kSliceVectors * kLanes;
  const Sequence& sequence = task.sequence;
  const Vec decay_rate = -Exp(Splat(job.a_log[task.head]));
  float* matrix = scratch + kScanTileTokens * job.TokenRoom();
  if (sequence.read == kNoBlock) std::memset(matrix, 0, job.key_dim * job.ValueRoom() * sizeof(float));
  for (int64_t first = sequence.first_token; first < sequence.end_token; first += kScanTileTokens) {
    const ScanTile tile{first, Least(first + kScanTileTokens, sequence.end_token), scratch, matrix};
    for (int64_t token = first; token < tile.end; ++token) {
      PrepareToken(job, token, task.head, decay_rate, {job, scratch + (token - first) * job.TokenRoom()});
    }
    int64_t column = task.first_column;
    for (; column + kWidth <= task.end_column; column += kWidth) ScanSlice<kSliceVectors, true>(job, task, tile, column);
    for (; column < task.end_column; column += kLanes) ScanSlice<1, false>(job, task, tile, column);
  }
}

}  // namespace
}  // namespace tercet
