// Cuts paged attention into tasks: a tile of queries, or one span of its keys when tiles are few.
#include <algorithm>
#include <vector>

#include "operations.h"
#include "scratch.h"

namespace tercet {
namespace {

// With fewer tiles than this for each thread, whole tiles would share out unevenly.
constexpr int64_t kMinTilesPerThread = 4;

// The queries of one sequence that read one key/value head, numbered by token and then by head.
class HeadGroup {
 public:
  HeadGroup(const AttentionJob& job, int64_t seq, int64_t kv_head)
      : job_(&job), seq_(seq), kv_head_(kv_head), size_(job.num_heads / job.num_kv_heads) {}

  int64_t NumQueries() const { return NumTokens() * size_; }
  int64_t NumKeysSeenBy(int64_t query) const { return FirstPosition() + query / size_ + 1; }

  // Where a query is in `q`, and its result in `out`.
  int64_t OffsetOf(int64_t query) const {
    const int64_t token = job_->query_starts[seq_] + query / size_;
    return (token * job_->num_heads + kv_head_ * size_ + query % size_) * job_->head_dim;
  }

  CachedHead Head() const {
    const int64_t head_size = 2 * kBlockSize * job_->head_dim;
    return {static_cast<char*>(job_->cache) + kv_head_ * head_size * SizeOf(job_->cache_dtype),
            job_->cache_dtype, job_->num_kv_heads * head_size, job_->head_dim,
            job_->block_tables + seq_ * job_->table_width};
  }

  void WriteCache(const Kernels& kernels) const {
    const CachedHead head = Head();
    for (int64_t i = 0; i < NumTokens(); ++i) {
      const int64_t offset =
          ((job_->query_starts[seq_] + i) * job_->num_kv_heads + kv_head_) * job_->head_dim;
      kernels.write_cache(head, FirstPosition() + i, job_->k + offset, job_->v + offset);
    }
  }

 private:
  int64_t NumTokens() const { return job_->query_starts[seq_ + 1] - job_->query_starts[seq_]; }
  int64_t FirstPosition() const { return job_->kv_lens[seq_] - NumTokens(); }

  const AttentionJob* job_;
  int64_t seq_, kv_head_, size_;
};

struct Tile {
  HeadGroup group;
  int64_t first_query, num_queries;

  int64_t NumSpans() const { return CeilDiv(group.NumKeysSeenBy(first_query + num_queries - 1), kSpanKeys); }
};

// The result lasts until this thread gathers another tile.
QueryTile Gather(const AttentionJob& job, const Tile& tile) {
  thread_local Scratch scratch;
  float* queries = scratch.Floats(tile.num_queries * job.head_dim);
  QueryTile gathered{tile.group.Head(), tile.num_queries, queries, {}};
  for (int64_t i = 0; i < tile.num_queries; ++i) {
    const float* query = job.q + tile.group.OffsetOf(tile.first_query + i);
    std::transform(query, query + job.head_dim, queries + i * job.head_dim,
                   [scale = job.scale](float x) { return x * scale; });
    gathered.num_keys[i] = tile.group.NumKeysSeenBy(tile.first_query + i);
  }
  return gathered;
}

void MergeSpan(const Kernels& kernels, const Tile& tile, int64_t head_dim, int64_t span,
               const float* partials, float* merged) {
  const int64_t size = PartialSize(head_dim);
  for (int64_t i = 0; i < tile.num_queries; ++i) {
    if (tile.group.NumKeysSeenBy(tile.first_query + i) > span * kSpanKeys) {
      kernels.merge_partial(merged + i * size, partials + i * size, head_dim);
    }
  }
}

void Finish(const Kernels& kernels, const AttentionJob& job, const Tile& tile, const float* merged) {
  for (int64_t i = 0; i < tile.num_queries; ++i) {
    float* out = job.out + tile.group.OffsetOf(tile.first_query + i);
    kernels.finish_partial(merged + i * PartialSize(job.head_dim), job.head_dim, out);
  }
}

void AttendByTile(const Backend& backend, const AttentionJob& job, const std::vector<Tile>& tiles) {
  backend.pool.ForEach(tiles.size(), [&](int64_t task) {
    thread_local Scratch scratch;
    const Tile& tile = tiles[task];
    const int64_t size = tile.num_queries * PartialSize(job.head_dim);
    float *merged = scratch.Floats(2 * size), *partials = merged + size;
    const QueryTile queries = Gather(job, tile);
    backend.kernels.attend_span(queries, 0, merged);
    for (int64_t span = 1; span < tile.NumSpans(); ++span) {
      backend.kernels.attend_span(queries, span, partials);
      MergeSpan(backend.kernels, tile, job.head_dim, span, partials, merged);
    }
    Finish(backend.kernels, job, tile, merged);
  });
}

// The same arithmetic as AttendByTile, with every span's partials kept until all are ready.
void AttendBySpan(const Backend& backend, const AttentionJob& job, const std::vector<Tile>& tiles) {
  struct SpanTask {
    const Tile* tile;
    int64_t span, offset;
  };
  std::vector<SpanTask> tasks;
  int64_t size = 0;
  for (const Tile& tile : tiles) {
    for (int64_t span = 0; span < tile.NumSpans(); ++span) {
      tasks.push_back({&tile, span, size});
      size += tile.num_queries * PartialSize(job.head_dim);
    }
  }
  thread_local Scratch scratch;
  float* partials = scratch.Floats(size);
  backend.pool.ForEach(tasks.size(), [&](int64_t index) {
    const SpanTask& task = tasks[index];
    backend.kernels.attend_span(Gather(job, *task.tile), task.span, partials + task.offset);
  });
  // Too little work to share, but it needs the pool's floating-point mode.
  backend.pool.ForEach(1, [&](int64_t) {
    float* merged = nullptr;
    for (const auto& [tile, span, offset] : tasks) {
      if (span == 0) {
        merged = partials + offset;
      } else {
        MergeSpan(backend.kernels, *tile, job.head_dim, span, partials + offset, merged);
      }
      if (span + 1 == tile->NumSpans()) Finish(backend.kernels, job, *tile, merged);
    }
  });
}

}  // namespace

void PagedAttention(const Backend& backend, const AttentionJob& job) {
  // Ordered by head, so that sequences with a common prefix find it in the processor's cache.
  std::vector<HeadGroup> groups;
  for (int64_t kv_head = 0; kv_head < job.num_kv_heads; ++kv_head) {
    for (int64_t seq = 0; seq < job.num_seqs; ++seq) groups.emplace_back(job, seq, kv_head);
  }
  backend.pool.ForEach(groups.size(), [&](int64_t task) { groups[task].WriteCache(backend.kernels); });

  std::vector<Tile> tiles;
  for (const HeadGroup& group : groups) {
    for (int64_t query = 0; query < group.NumQueries(); query += kMaxTileQueries) {
      tiles.push_back({group, query, std::min(kMaxTileQueries, group.NumQueries() - query)});
    }
  }
  const bool few_tiles = std::ssize(tiles) < kMinTilesPerThread * backend.pool.num_threads();
  (few_tiles ? AttendBySpan : AttendByTile)(backend, job, tiles);
}

}  // namespace tercet
