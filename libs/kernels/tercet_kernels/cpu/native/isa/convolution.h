// The causal convolution of each channel by itself.
#pragma once

#include "../recurrent.h"
#include "rowwise.h"

namespace tercet {
namespace {

// A token's row is far from the next one's, so the processor does not foresee it.
constexpr int64_t kConvTokensAhead = 2;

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

// Takes one token's input into the ring, and writes its output.
TERCET_INLINE void ConvolveToken(const ConvJob& job, const InputRing& ring, int64_t token, int64_t first, int64_t end) {
  const int64_t last_tap = job.kernel_size - 1;
  const bool is_gated = job.input_gate.first;
  float *newest = ring.Tap(last_tap), *out = job.out + token * job.channels;
  for (int64_t channel = first, i = 0; channel < end; channel += kLanes, i += kLanes) {
    const int64_t left = end - channel;
    const auto read = [&](const Columns& columns) {
      __builtin_prefetch(columns.Row(token + kConvTokensAhead) + channel);
      return LoadUpTo(columns.Row(token) + channel, left);
    };
    Store(newest + i, is_gated ? read(job.x) * read(job.input_gate) : read(job.x));
    Vec sum = job.bias ? LoadUpTo(job.bias + channel, left) : Vec{};
    for (int64_t tap = 0; tap <= last_tap; ++tap) {
      sum = Fma(Load(ring.Tap(tap) + i), LoadUpTo(job.weight + tap * job.channels + channel, left), sum);
    }
    if (job.applies_silu) sum = Silu(sum);
    StoreUpTo(out + channel, is_gated ? sum * read(job.output_gate) : sum, left);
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
    ConvolveToken(job, ring, token, first_channel, first_channel + count);
    ring.DropOldest();
    if (const int64_t block = job.layout.write[token]; block != kNoBlock) {
      for (int64_t tap = 0; tap < num_kept; ++tap) std::memcpy(kept(block, tap), ring.Tap(tap), count * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace tercet
