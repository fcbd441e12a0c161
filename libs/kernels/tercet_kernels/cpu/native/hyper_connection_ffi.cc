// A hyper-connection, as tercet_kernels/hyper_connection.py describes it. It is a very small part of a layer's work,
// so it is compiled only once, with the vectors that every processor has.
#include <cmath>
#include <cstring>
#include <numeric>

#include "handlers.h"

namespace tercet {
namespace {

using Four = float __attribute__((vector_size(16)));
constexpr int kChains = 8;

float Dot(const float* a, const float* b, int64_t size) {
  Four sums[kChains] = {};
  int64_t i = 0;
  while (i + 4 * kChains <= size) {
#pragma GCC unroll 8
    for (int chain = 0; chain < kChains; ++chain, i += 4) {
      Four left, right;
      std::memcpy(&left, a + i, sizeof left), std::memcpy(&right, b + i, sizeof right);
      sums[chain] += left * right;
    }
  }
  const Four sum = std::accumulate(sums, sums + kChains, Four{});
  return std::inner_product(a + i, a + size, b + i, sum[0] + sum[1] + sum[2] + sum[3]);
}

float Sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// Divides each row of a square matrix by its sum plus `eps`. With the strides swapped, each column.
void Normalize(float* matrix, int64_t size, int64_t across, int64_t along, float eps) {
  for (int64_t line = 0; line < size; ++line) {
    float total = 0;
    for (int64_t i = 0; i < size; ++i) total += matrix[line * across + i * along];
    for (int64_t i = 0; i < size; ++i) matrix[line * across + i * along] /= total + eps;
  }
}

void Sinkhorn(float* matrix, int64_t size, float eps, int64_t iterations) {
  for (float* row = matrix; row < matrix + size * size; row += size) {
    const float peak = *std::max_element(row, row + size);
    for (int64_t i = 0; i < size; ++i) row[i] = std::exp(row[i] - peak);
  }
  Normalize(matrix, size, size, 1, 0);
  for (int64_t i = 0; i < size * size; ++i) matrix[i] += eps;
  Normalize(matrix, size, 1, size, eps);
  for (int64_t i = 1; i < iterations; ++i) Normalize(matrix, size, size, 1, eps), Normalize(matrix, size, 1, size, eps);
}

Error HyperConnection(Floats<3> streams, Floats<2> weight, Floats<1> scales, Floats<1> biases, Ints<0> num_rows,
                      float norm_eps, float eps, int64_t iterations, Result<Floats<2>> collapsed, Result<Floats<2>> mixes) {
  const int64_t tokens = streams.dimensions()[0], count = streams.dimensions()[1], size = streams.dimensions()[2];
  const int64_t outputs = weight.dimensions()[0], depth = count * size;
  if ((outputs != count && outputs != (2 + count) * count) || !HasShape(weight, {outputs, depth}) ||
      !HasShape(scales, {outputs}) || !HasShape(biases, {outputs}) || !HasShape(*collapsed, {tokens, size}) ||
      !HasShape(*mixes, {tokens, outputs})) {
    return Error::InvalidArgument("hyper_connection: the shapes do not fit together");
  }
  TERCET_CHECK_RANGE("num_rows", *num_rows.typed_data(), 0, tokens);
  ForEachRow(backend->pool, *num_rows.typed_data(), depth, [&](int64_t token) {
    const float* x = streams.typed_data() + token * depth;
    float *mix = mixes->typed_data() + token * outputs, *out = collapsed->typed_data() + token * size;
    const float unit = 1 / std::sqrt(Dot(x, x, depth) / depth + norm_eps);
    for (int64_t i = 0; i < outputs; ++i) {
      mix[i] = Dot(x, weight.typed_data() + i * depth, depth) * unit * scales.typed_data()[i] + biases.typed_data()[i];
    }
    std::fill_n(out, size, 0.0f);
    for (int64_t stream = 0; stream < count; ++stream) {
      const float share = mix[stream] = Sigmoid(mix[stream]) + eps;
      for (int64_t d = 0; d < size; ++d) out[d] += share * x[stream * size + d];
    }
    if (outputs == count) return;
    for (int64_t i = count; i < 2 * count; ++i) mix[i] = 2 * Sigmoid(mix[i]);
    Sinkhorn(mix + 2 * count, count, eps, iterations);
  });
  return Error::Success();
}

// clang-format off
TERCET_HANDLER(hyper_connection, HyperConnection,
    ffi::Ffi::Bind().Arg<Floats<3>>().Arg<Floats<2>>().Arg<Floats<1>>().Arg<Floats<1>>().Arg<Ints<0>>()
        .Attr<float>("norm_eps").Attr<float>("eps").Attr<int64_t>("iterations").Ret<Floats<2>>().Ret<Floats<2>>());
// clang-format on

}  // namespace
}  // namespace tercet
