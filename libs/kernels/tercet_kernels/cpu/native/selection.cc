// Cuts a selection into tasks: first the scores, a tile of queries by a run of candidates, and then each query's choice.
#include "selection.h"

#include <cmath>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "scratch.h"

namespace tercet {
namespace {

constexpr int64_t kKeysPerTask = 32 * kSpanRows;
constexpr int64_t kMaxHeldScores = 1 << 21;  // A long prompt's are made and used in batches of about so many.

// Consecutive queries of one sequence, which are scored together.
struct Tile {
  IndexKeys keys;
  int64_t first_query, num_queries;
  int64_t position_offset;  // From a token's place in the step to its position.
  int64_t num_candidates;   // Those of the last query, which has the most.
  int64_t first_score;      // Its scores are [num_queries, num_candidates], from here in its batch's.
};

// Writes the places of the `top_k` highest scores, ascending. Among equal scores the earlier place wins.
void Choose(std::span<float> scores, int64_t top_k, int64_t num_local, int32_t* out) {
  using Limits = std::numeric_limits<float>;
  for (float& score : scores) score = score < Limits::max() ? std::max(score, Limits::lowest()) : Limits::max();
  std::ranges::fill(scores.last(std::min<size_t>(num_local, scores.size())), Limits::infinity());
  thread_local Scratch scratch;
  float* const ranked = scratch.Floats(scores.size());
  std::nth_element(ranked, ranked + top_k - 1, std::ranges::copy(scores, ranked).out, std::greater());
  const float least = ranked[top_k - 1];
  int64_t num_ties = std::count(ranked, ranked + top_k, least);
  for (int32_t place = 0; place < std::ssize(scores); ++place) {
    if (scores[place] > least || (scores[place] == least && num_ties-- > 0)) *out++ = place;
  }
}

struct Shape {
  int64_t queries_per_token, tile_queries, candidates_per_task, num_local;
};

// `count(position)` is a query's number of candidates, and `score(tile, first, end, scores)` scores a run of them.
void Select(ThreadPool& pool, const SelectionJob& job, const Shape& shape, auto count, auto score) {
  struct Task {
    size_t tile;
    int64_t index;  // Its first candidate, or its query in the tile.
  };
  const auto candidates_of = [&](const Tile& tile, int64_t query) {
    return count((tile.first_query + query) / shape.queries_per_token + tile.position_offset);
  };
  std::vector<Tile> tiles;
  std::vector<Task> scorings, choices;
  int64_t num_scores = 0;
  const auto run_batch = [&] {
    thread_local Scratch scratch;
    float* const scores = scratch.Floats(num_scores);
    pool.ForEach(scorings.size(), [&](int64_t task) {
      const Tile& tile = tiles[scorings[task].tile];
      const int64_t first = scorings[task].index;
      score(tile, first, std::min(first + shape.candidates_per_task, tile.num_candidates), scores + tile.first_score);
    });
    pool.ForEach(choices.size(), [&](int64_t task) {
      const Tile& tile = tiles[choices[task].tile];
      const int64_t query = choices[task].index;
      const std::span own(scores + tile.first_score + query * tile.num_candidates, candidates_of(tile, query));
      Choose(own, job.top_k, shape.num_local, job.out + (tile.first_query + query) * job.top_k);
    });
    tiles.clear(), scorings.clear(), choices.clear(), num_scores = 0;
  };

  for (int64_t seq = 0; seq < job.num_seqs; ++seq) {
    const IndexKeys keys{job.cache, job.block_tables + seq * job.table_width, job.keys_per_block};
    const int64_t end = job.query_starts[seq + 1] * shape.queries_per_token;
    for (int64_t first = job.query_starts[seq] * shape.queries_per_token; first < end; first += shape.tile_queries) {
      Tile tile{keys, first, std::min(shape.tile_queries, end - first), job.kv_lens[seq] - job.query_starts[seq + 1]};
      tile.num_candidates = candidates_of(tile, tile.num_queries - 1), tile.first_score = num_scores;
      for (int64_t query = 0; query < tile.num_queries; ++query) {
        int32_t* const out = job.out + (first + query) * job.top_k;
        const int64_t own = candidates_of(tile, query);
        own > job.top_k ? choices.push_back({tiles.size(), query}) : std::iota(out, out + own, 0);
      }
      if (tile.num_candidates <= job.top_k) continue;  // All are chosen, so none needs a score.
      for (int64_t i = 0; i < tile.num_candidates; i += shape.candidates_per_task) scorings.push_back({tiles.size(), i});
      tiles.push_back(tile);
      if ((num_scores += tile.num_queries * tile.num_candidates) >= kMaxHeldScores) run_batch();
    }
  }
  if (!tiles.empty()) run_batch();
}

}  // namespace

void SelectKeys(const Backend& backend, const SelectionJob& job, const float* weights, int64_t tokens_per_key) {
  const SparseKernels& kernels = SparseKernels::InUse(backend.kernels);
  const auto count = [&](int64_t position) { return (position + 1) / tokens_per_key; };
  Select(backend.pool, job, {1, 1, kKeysPerTask, 0}, count, [&](const Tile& tile, int64_t first, int64_t end, float* scores) {
    thread_local Scratch scratch;
    const int64_t head = tile.first_query * job.num_heads;
    kernels.score_keys(tile.keys, job.q + head * job.cache.width, weights + head, job.num_heads, first, end, scores,
                       scratch.Floats(tile.keys.ScratchSize(job.num_heads)));
  });
}

void SelectBlocks(const Backend& backend, const SelectionJob& job, int64_t block_keys, int64_t num_local) {
  const SparseKernels& kernels = SparseKernels::InUse(backend.kernels);
  const Shape shape{job.num_heads, 2 * kernels.lanes, CeilDiv(kKeysPerTask, block_keys), num_local};
  const auto count = [&](int64_t position) { return position / block_keys + 1; };
  Select(backend.pool, job, shape, count, [&](const Tile& tile, int64_t first, int64_t end, float* scores) {
    thread_local Scratch scratch;
    int32_t num_keys[kMaxBundle];
    for (int64_t query = 0; query < tile.num_queries; ++query) {
      num_keys[query] = (tile.first_query + query) / job.num_heads + tile.position_offset + 1;
    }
    kernels.score_blocks(tile.keys, job.q + tile.first_query * job.cache.width, num_keys, tile.num_queries, block_keys,
                         first, end, scores, tile.num_candidates, scratch.Floats(tile.keys.ScratchSize(kMaxBundle)));
  });
}

}  // namespace tercet
