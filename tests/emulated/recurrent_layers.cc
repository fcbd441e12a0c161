// Checks a convolution and then KDA, with the processor's first instruction set. It prints how many results are far from
// those of float64, and how many change with the chunks of their sequence.
#include <cmath>

#include "checks.h"
#include "instruction_sets.h"
#include "recurrent.h"

using namespace tercet;
using Doubles = std::vector<double>;

// One head, of sizes that no vector divides.
constexpr int64_t kTokens = 75, kTaps = 4, kKeyDim = 21, kValueDim = 83, kChannels = 2 * kKeyDim + kValueDim;
constexpr float kALog = -1;
const Floats x = Normal(kTokens * kChannels), taps = Normal(kTaps * kChannels), time_steps = Normal(kTokens * kKeyDim),
             dt_bias = Normal(kKeyDim), betas = Normal(kTokens);

Floats InChunks(const Backend& backend, int64_t chunk) {
  Floats history((kTaps - 1) * kChannels, NAN), matrix(kKeyDim * kValueDim, NAN), mixed(x.size());
  Floats out(kTokens * kValueDim);
  for (int32_t first = 0; first < kTokens; first += chunk) {
    const int32_t starts[] = {first, int32_t(std::min(first + chunk, kTokens))}, read = first ? 0 : kNoBlock;
    std::vector<int32_t> write(kTokens, kNoBlock);
    write[starts[1] - 1] = 0;
    const StateLayout layout{1, starts, &read, write.data()};
    const Columns channels{mixed.data(), kChannels};
    CausalConv(backend, {.x = {x.data(), kChannels},
                         .weight = taps.data(),
                         .kernel_size = kTaps,
                         .channels = kChannels,
                         .applies_silu = true,
                         .states = history.data(),
                         .layout = layout,
                         .out = mixed.data()});
    Scan(backend, {.rule = Rule::kDelta,
                   .num_heads = 1,
                   .num_key_heads = 1,
                   .key_dim = kKeyDim,
                   .value_dim = kValueDim,
                   .queries = channels,
                   .keys = channels.From(kKeyDim),
                   .values = channels.From(2 * kKeyDim),
                   .time_steps = {time_steps.data(), kKeyDim},
                   .decays_by_row = true,
                   .a_log = &kALog,
                   .dt_bias = dt_bias.data(),
                   .max_time_step = INFINITY,
                   .betas = {betas.data(), 1},
                   .beta_scale = 1,
                   .states = matrix.data(),
                   .layout = layout,
                   .out = out.data()});
  }
  return out;
}

double Sigmoid(double z) { return 1 / (1 + std::exp(-z)); }

// A token's query and key, of unit length, and its value.
Doubles Mixed(int64_t token) {
  Doubles row(kChannels);
  for (int64_t i = 0; i < kChannels; ++i) {
    for (int64_t age = 0; age < kTaps && age <= token; ++age) {
      row[i] += double(x[(token - age) * kChannels + i]) * taps[(kTaps - 1 - age) * kChannels + i];
    }
    row[i] *= Sigmoid(row[i]);
  }
  for (double* head : {&row[0], &row[kKeyDim]}) {
    double squares = 1e-6;
    for (int64_t i = 0; i < kKeyDim; ++i) squares += head[i] * head[i];
    for (int64_t i = 0; i < kKeyDim; ++i) head[i] /= std::sqrt(squares);
  }
  return row;
}

int64_t CountWrong(const Floats& out) {
  std::vector<Doubles> columns(kValueDim, Doubles(kKeyDim));
  int64_t wrong = 0;
  for (int64_t token = 0; token < kTokens; ++token) {
    const Doubles row = Mixed(token);
    for (int64_t j = 0; j < kValueDim; ++j) {
      double error = row[2 * kKeyDim + j], read = 0;
      for (int64_t i = 0; i < kKeyDim; ++i) {
        columns[j][i] *= std::exp(-std::exp(kALog) * std::log1p(std::exp(time_steps[token * kKeyDim + i] + dt_bias[i])));
        error -= row[kKeyDim + i] * columns[j][i];
      }
      for (int64_t i = 0; i < kKeyDim; ++i) {
        columns[j][i] += Sigmoid(betas[token]) * error * row[kKeyDim + i];
        read += row[i] * columns[j][i] / std::sqrt(kKeyDim);
      }
      wrong += !(std::abs(out[token * kValueDim + j] - read) < 1e-5);
    }
  }
  return wrong;
}

int main() {
  const InstructionSet first = SupportedInstructionSets().front();
  const Backend backend{*first.kernels, *first.integers, *new ThreadPool(2)};
  const Floats whole = InChunks(backend, kTokens);
  const int64_t unsteady = CountChanged(InChunks(backend, 1), whole.data()) + CountChanged(InChunks(backend, 33), whole.data());
  std::printf("%ld wrong, %ld unsteady\n", CountWrong(whole), unsteady);
}
