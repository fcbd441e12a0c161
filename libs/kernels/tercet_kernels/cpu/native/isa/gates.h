// The functions that gate a recurrent layer, and the gated norm after it.
#pragma once

#include "../recurrent.h"
#include "rowwise.h"

namespace tercet {
namespace {

TERCET_INLINE Vec ExpOfMinusSize(Vec x) { return ExpOfNegative(x < 0 ? x : -x); }

TERCET_INLINE Vec Exp(Vec x) {
  const Vec small = ExpOfMinusSize(x);
  return x < 0 ? small : 1.0f / small;
}

TERCET_INLINE Vec Sigmoid(Vec x) {
  const Vec small = ExpOfMinusSize(x);
  return (x < 0 ? small : Splat(1)) / (1.0f + small);
}

// ln(1 + e^x) is max(x, 0) + ln(1 + y), with y = e^-|x|. That is 2 atanh(y / (2 + y)), whose argument is at most 1/3.
TERCET_INLINE Vec Softplus(Vec x) {
  const Vec small = ExpOfMinusSize(x), ratio = small / (2.0f + small), square = ratio * ratio;
  constexpr float kTaylor[] = {2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f};
  Vec series = Splat(2.0f / 15);
  TERCET_UNROLL for (float coefficient : kTaylor) series = Fma(series, square, Splat(coefficient));
  return Fma(series, ratio, Max(Vec{}, x));
}

void ApplyGate(const float* x, const float* gate, bool by_sigmoid, int64_t size, float* out) {
  if (!by_sigmoid) return SiluAndMul(gate, x, size, out);
  for (int64_t i = 0; i < size; i += kLanes) {
    const int64_t left = size - i;
    StoreUpTo(out + i, Sigmoid(LoadUpTo(gate + i, left)) * LoadUpTo(x + i, left), left);
  }
}

void GatedNorm(const GatedNormJob& job, int64_t token) {
  const float *x = job.x + token * job.width, *gate = job.gate.Row(token);
  float* out = job.out + token * job.width;
  if (!job.norms_before_gate) ApplyGate(x, gate, job.gates_by_sigmoid, job.width, out);
  const float* normed = job.norms_before_gate ? x : out;
  for (int64_t first = 0; first < job.width; first += job.group_size) {
    RmsNorm(normed + first, job.weight + (job.shares_weight ? 0 : first), job.eps, job.group_size, out + first);
  }
  if (job.norms_before_gate) ApplyGate(out, gate, job.gates_by_sigmoid, job.width, out);
}

}  // namespace
}  // namespace tercet
