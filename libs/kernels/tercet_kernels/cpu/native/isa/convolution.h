// The causal convolution of each channel by itself.
#pragma once

#include "../recurrent.h"
#include "row_vectors.h"
#include "rowwise.h"

namespace tercet {
namespace {

// A token's row is far from the next one's, so the processor does not foresee it.
constexpr int64_t kConvTokensAhead = 2;
constexpr int kConvVectors = 4;

// The last inputs of some channels, as a ring with a row for each tap of the kernel.
class InputRing {
 public:
  InputRing(float* scratch, int64_t num_rows) : rows_(scratch), num_rows_(num_rows) {}

  // Tap 0 has the oldest input, and the last has the newest.
  float* Tap(int64_t tap) const {
    const int64_t row = oldest_ + tap;
    return rows_ + (row < num_rows_ ? row : row - num_rows_) * kConvTaskChannels;
  }
  void DropOldest() { oldest_ = oldest_ + 1 < num_rows_ ? oldest_ + 1 : 0; }

 private:
  float* const rows_;
  const int64_t num_rows_;
  int64_t oldest_ = 0;
};

// Takes kVectors of a token's input into the ring, from its column `i` on, and writes their output. Several at once
// keep the processor busy during each one's long chain of sums and SiLU.
template <int kVectors, bool kIsWhole>
TERCET_INLINE void ConvolveVectors(const ConvJob& job, const InputRing& ring, int64_t token, int64_t channel, int64_t i) {
  const Vectors<kIsWhole> access{job.channels - channel};
  const auto read = [&](const Columns& columns, int j) {
    __builtin_prefetch(columns.Row(token + kConvTokensAhead) + channel + j * kLanes, 0, kToSecondLevel);
    return access.Read(columns.Row(token) + channel, j);
  };
  const bool is_gated = job.input_gate.first;
  Vec sums[kVectors];
  TERCET_UNROLL for (int j = 0; j < kVectors; ++j) {
    const Vec input = read(job.x, j);
    Store(ring.Tap(job.kernel_size - 1) + i + j * kLanes, is_gated ? input * read(job.input_gate, j) : input);
    sums[j] = job.bias ? access.Read(job.bias + channel, j) : Vec{};
  }
  for (int64_t tap = 0; tap < job.kernel_size; ++tap) {
    const float *inputs = ring.Tap(tap) + i, *weights = job.weight + tap * job.channels + channel;
    TERCET_UNROLL for (int j = 0; j < kVectors; ++j) {
      sums[j] = Fma(Load(inputs + j * kLanes), access.Read(weights, j), sums[j]);
    }
  }
  TERCET_UNROLL for (int j = 0; j < kVectors; ++j) {
    const Vec sum = job.applies_silu ? Silu(sums[j]) : sums[j];
    access.Write(job.out + token * job.channels + channel, j, is_gated ? sum * read(job.output_gate, j) : sum);
  }
}

void Convolve(const ConvJob& shared, const Sequence& sequence, int64_t first_channel, float* scratch) {
  const ConvJob job = shared;  // The compiler knows that no store changes a copy.
  const int64_t num_kept = job.kernel_size - 1, count = Least(kConvTaskChannels, job.channels - first_channel);
  const auto kept = [&](int64_t block, int64_t tap) {
    return job.states + (block * num_kept + tap) * job.channels + first_channel;
  };
  InputRing ring(scratch, job.kernel_size);
  for (int64_t tap = 0; tap < num_kept; ++tap) {
    for (int64_t i = 0; i < count; i += kLanes) {
      Store(ring.Tap(tap) + i, sequence.read == kNoBlock ? Vec{} : LoadUpTo(kept(sequence.read, tap) + i, count - i));
    }
  }
  for (int64_t token = sequence.first_token; token < sequence.end_token; ++token) {
    int64_t i = 0;
    for (; i + kConvVectors * kLanes <= count; i += kConvVectors * kLanes) {
      ConvolveVectors<kConvVectors, true>(job, ring, token, first_channel + i, i);
    }
    for (; i < count; i += kLanes) ConvolveVectors<1, false>(job, ring, token, first_channel + i, i);
    ring.DropOldest();
    if (const int64_t block = job.layout.write[token]; block != kNoBlock) {
      for (int64_t tap = 0; tap < num_kept; ++tap) std::memcpy(kept(block, tap), ring.Tap(tap), count * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace tercet
