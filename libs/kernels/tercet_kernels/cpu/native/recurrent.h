// Recurrent layers, as recurrent.py defines them: what the code that cuts them into tasks shares with isa/.
#pragma once

#include <cstdint>

#include "kernel_tables.h"

namespace tercet {

constexpr int32_t kNoBlock = -1;

// Some columns of an array that has a row for each token.
struct Columns {
  const float* first = nullptr;  // Null if they are absent.
  int64_t stride = 0;

  constexpr const float* Row(int64_t token) const { return first + token * stride; }
  constexpr Columns From(int64_t column) const { return {first + column, stride}; }
};

// A step's tokens of one sequence. There is at least one.
struct Sequence {
  int64_t first_token, end_token;
  int64_t read;  // The block that has the state before them, or kNoBlock for zeros.
};

// The blocks of a step, as StateBlocks in layout.py.
struct StateLayout {
  int64_t num_seqs;             // Any of them may be empty.
  const int32_t* query_starts;  // [num_seqs + 1]
  const int32_t* read;          // [num_seqs]
  const int32_t* write;         // [tokens]
};

constexpr int64_t kConvTaskChannels = 512;

struct ConvJob {
  Columns x, input_gate, output_gate;
  const float* weight;  // [kernel_size, channels]
  const float* bias;    // [channels], or null.
  int64_t kernel_size, channels;
  bool applies_silu;
  float* states;  // [blocks, kernel_size - 1, channels]
  StateLayout layout;
  float* out;  // [tokens, channels]

  constexpr int64_t ScratchSize() const { return kernel_size * kConvTaskChannels; }
};

// A token decays each row of a head's matrix, adds the outer product of its key and an update, and reads the result
// with its query. The rules differ in the update.
enum class Rule {
  kDelta,   // Beta times the value, less what the key reads from the decayed matrix. Keys and queries have unit length.
  kMamba2,  // The time step times the value. Mamba calls the key B, the query C and the value x.
};

constexpr int64_t kScanTileTokens = 32;  // So many are prepared at a time.
constexpr int64_t kScanTaskColumns = 64;  // A head is divided among tasks in multiples of this.

struct ScanJob {
  Rule rule;
  int64_t num_heads, num_key_heads, key_dim, value_dim;
  Columns queries, keys, values;
  Columns time_steps;  // Before their bias and softplus: one for each head, or for each row of its matrix.
  bool decays_by_row;
  const float* a_log;    // [num_heads]
  const float* dt_bias;  // As wide as `time_steps`.
  float min_time_step, max_time_step;
  Columns betas;  // For the delta rule, before their sigmoid.
  float beta_scale;
  const float* skips;  // [num_heads], for Mamba 2.
  float* states;       // [blocks, num_heads, key_dim, value_dim]
  StateLayout layout;
  float* out;  // [tokens, num_heads, value_dim]

  // A prepared token has four vectors of a key's size, its value, and a line for its rate.
  constexpr int64_t KeyRoom() const { return RoundUp(key_dim, kLineFloats); }
  constexpr int64_t ValueRoom() const { return RoundUp(value_dim, kLineFloats); }
  constexpr int64_t TokenRoom() const { return 4 * KeyRoom() + ValueRoom() + kLineFloats; }
  constexpr int64_t ScratchSize() const { return kScanTileTokens * TokenRoom() + key_dim * ValueRoom(); }
};

// The columns of a matrix do not affect each other, so a task may take any of them.
struct ScanTask {
  Sequence sequence;
  int64_t head, first_column, end_column;
};

struct GatedNormJob {
  const float* x;  // [tokens, width], as is `out`.
  Columns gate;
  const float* weight;
  int64_t width, group_size;
  bool shares_weight;  // It has one group's size.
  bool norms_before_gate, gates_by_sigmoid;  // Or else by SiLU.
  float eps;
  float* out;
};

struct RecurrentKernels {
  // Takes up to kConvTaskChannels from `first_channel` on.
  void (*convolve)(const ConvJob& job, const Sequence& sequence, int64_t first_channel, float* scratch);
  void (*scan)(const ScanJob& job, const ScanTask& task, float* scratch);
  void (*gated_norm)(const GatedNormJob& job, int64_t token);

  static const RecurrentKernels& InUse(const Kernels& kernels);
};

TERCET_DECLARE_TABLES(RecurrentKernels, recurrent)

struct Backend;

void CausalConv(const Backend& backend, const ConvJob& job);
void Scan(const Backend& backend, const ScanJob& job);

}  // namespace tercet
