// Cuts recurrent layers into tasks. Each takes a part of one sequence's state through all of that sequence's tokens.
#include "recurrent.h"

#include <vector>

#include "operations.h"
#include "scratch.h"

namespace tercet {
namespace {

// Calls body(sequence, part, scratch) for each part of each sequence.
template <typename Body>
void ForEachPart(ThreadPool& pool, const std::vector<Sequence>& sequences, int64_t num_parts, int64_t scratch_size,
                 const Body& body) {
  pool.ForEach(sequences.size() * num_parts, [&](int64_t task) {
    thread_local Scratch scratch;
    body(sequences[task / num_parts], task % num_parts, scratch.Floats(scratch_size));
  });
}

// The result lasts until this thread's next call.
const std::vector<Sequence>& SequencesWithTokens(const StateLayout& layout) {
  thread_local std::vector<Sequence> sequences;
  sequences.clear();
  for (int64_t seq = 0; seq < layout.num_seqs; ++seq) {
    const int64_t first = layout.query_starts[seq], end = layout.query_starts[seq + 1];
    if (first < end) sequences.push_back({first, end, layout.read[seq]});
  }
  return sequences;
}

}  // namespace

void CausalConv(const Backend& backend, const ConvJob& job) {
  const auto convolve = RecurrentKernels::InUse(backend.kernels).convolve;
  ForEachPart(backend.pool, SequencesWithTokens(job.layout), CeilDiv(job.channels, kConvTaskChannels), job.ScratchSize(),
              [&](const Sequence& sequence, int64_t part, float* scratch) {
                convolve(job, sequence, part * kConvTaskChannels, scratch);
              });
}

void Scan(const Backend& backend, const ScanJob& job) {
  const auto scan = RecurrentKernels::InUse(backend.kernels).scan;
  // Every part of a head prepares the same keys and queries, so heads are divided only to give all threads work.
  const int64_t width = job.num_heads < backend.pool.num_threads() ? kScanTaskColumns : job.value_dim;
  const int64_t head_parts = CeilDiv(job.value_dim, width);
  ForEachPart(backend.pool, SequencesWithTokens(job.layout), job.num_heads * head_parts, job.ScratchSize(),
              [&](const Sequence& sequence, int64_t part, float* scratch) {
                const int64_t column = part % head_parts * width;
                scan(job, {sequence, part / head_parts, column, std::min(column + width, job.value_dim)}, scratch);
              });
}

}  // namespace tercet
