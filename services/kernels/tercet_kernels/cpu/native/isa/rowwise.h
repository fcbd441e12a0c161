// Norms and activations of one row.
#pragma once

#include "math.h"

namespace tercet {
namespace {

float InverseRms(const float* x, int64_t size, float eps) {
  Vec squares = {};
  for (int64_t i = 0; i < size; i += kLanes) {
    const Vec value = LoadUpTo(x + i, size - i);
    squares = Fma(value, value, squares);
  }
  return 1.0f / __builtin_sqrtf(SumOfLanes(squares) / size + eps);
}

void RmsNorm(const float* x, const float* weight, float eps, int64_t size, float* out) {
  const float scale = InverseRms(x, size, eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t left = size - i;
    StoreUpTo(out + i, LoadUpTo(x + i, left) * scale * LoadUpTo(weight + i, left), left);
  }
}

void LayerNorm(const float* x, const float* weight, const float* bias, float eps, int64_t size, float* out) {
  Vec sums = {};
  for (int64_t i = 0; i < size; i += kLanes) sums += LoadUpTo(x + i, size - i);
  const float mean = SumOfLanes(sums) / size;
  for (int64_t i = 0; i < size; i += kLanes) StoreUpTo(out + i, LoadUpTo(x + i, size - i) - mean, size - i);
  const float scale = InverseRms(out, size, eps);
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t left = size - i;
    const Vec standard = LoadUpTo(out + i, left) * scale;
    StoreUpTo(out + i, Fma(standard, LoadUpTo(weight + i, left), LoadUpTo(bias + i, left)), left);
  }
}

void SiluAndMul(const float* gate, const float* up, int64_t size, float* out) {
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t left = size - i;
    const Vec x = LoadUpTo(gate + i, left);
    // The sigmoid is written in terms of e^-|x|, which cannot overflow.
    const Vec small = ExpOfNegative(x < 0 ? x : -x);
    const Vec silu = (x < 0 ? x * small : x) / (1.0f + small);
    StoreUpTo(out + i, silu * LoadUpTo(up + i, left), left);
  }
}

}  // namespace
}  // namespace tercet
