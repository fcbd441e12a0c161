// Cuts paged attention into tasks: a tile of queries, or one span of its keys when tiles are few.
#include <algorithm>
#include <atomic>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#include "operations.h"
#include "scratch.h"

namespace tercet {
namespace {

constexpr int64_t kMaxTileQueries = 48;
// With fewer tiles than this for each thread, whole tiles would share out unevenly.
constexpr int64_t kMinTilesPerThread = 4;
constexpr int64_t kTokensAhead = 4;  // How far the writing of the cache reads ahead of itself.
constexpr int64_t kSpanBlocks = kSpanKeys / kBlockSize;

void Prefetch(const float* from, int64_t count) {
  for (int64_t i = 0; i < count; i += kLineFloats) __builtin_prefetch(from + i);
}

// A token's query or key, as attention is to see it. The result lasts until this thread turns another.
const float* Turned(const Kernels& kernels, const AttentionJob& job, int64_t token, const float* head) {
  if (!job.cos) return head;
  thread_local Scratch scratch;
  float* turned = scratch.Floats(job.head_dim);
  kernels.rotate(head, job.cos + token * job.head_dim, job.sin + token * job.head_dim, job.head_dim, turned);
  return turned;
}

// The queries of one sequence that read one key/value head, numbered by token and then by head.
class HeadGroup {
 public:
  HeadGroup(const AttentionJob& job, int64_t seq, int64_t kv_head)
      : job_(&job), seq_(seq), kv_head_(kv_head), size_(job.num_heads / job.num_kv_heads) {}

  int64_t NumQueries() const { return NumTokens() * size_; }
  int64_t NumKeysSeenBy(int64_t query) const { return FirstPosition() + query / size_ + 1; }

  // Calls body(its token in the step, its head, the keys that it sees) for `count` queries from `first` on.
  template <typename Body>
  void ForEachQuery(int64_t first, int64_t count, Body body) const {
    for (int64_t token = first / size_, head = first % size_; count > 0; ++token, head = 0) {
      for (; head < size_ && count > 0; ++head, --count) {
        body(job_->query_starts[seq_] + token, kv_head_ * size_ + head, FirstPosition() + token + 1);
      }
    }
  }

  // Whether every query of both groups sees all of a span, in the very same blocks.
  bool SharesSpan(const HeadGroup& other, int64_t span) const {
    if (kv_head_ != other.kv_head_) return false;
    if (std::min(FirstPosition(), other.FirstPosition()) < (span + 1) * kSpanKeys) return false;
    const int64_t first = span * kSpanBlocks;
    return std::equal(Blocks() + first, Blocks() + first + kSpanBlocks, other.Blocks() + first);
  }

  CachedHead Head() const {
    const int64_t head_size = 2 * kBlockSize * job_->head_dim;
    return {.base = static_cast<char*>(job_->cache) + kv_head_ * head_size * SizeOf(job_->cache_dtype),
            .dtype = job_->cache_dtype,
            .block_stride = job_->num_kv_heads * head_size,
            .head_dim = job_->head_dim,
            .block_table = Blocks()};
  }

  void WriteCache(const Kernels& kernels) const {
    const CachedHead head = Head();
    for (int64_t i = 0; i < NumTokens(); ++i) {
      const int64_t token = job_->query_starts[seq_] + i;
      const int64_t offset = token * job_->kv_stride + kv_head_ * job_->head_dim;
      if (i + kTokensAhead < NumTokens()) {
        for (const float* rows : {job_->k, job_->v})
          Prefetch(rows + offset + kTokensAhead * job_->kv_stride, job_->head_dim);
      }
      const float* key = Turned(kernels, *job_, token, job_->k + offset);
      kernels.write_cache(head, FirstPosition() + i, key, job_->v + offset);
    }
  }

 private:
  int64_t NumTokens() const { return job_->query_starts[seq_ + 1] - job_->query_starts[seq_]; }
  int64_t FirstPosition() const { return job_->kv_lens[seq_] - NumTokens(); }
  const int32_t* Blocks() const { return job_->block_tables + seq_ * job_->table_width; }

  const AttentionJob* job_;
  int64_t seq_, kv_head_, size_;
};

// Consecutive queries of one group.
struct Part {
  const HeadGroup* group;
  int64_t first_query, num_queries;

  int64_t NumSpans() const { return CeilDiv(group->NumKeysSeenBy(first_query + num_queries - 1), kSpanKeys); }
  void ForEachQuery(auto body) const { group->ForEachQuery(first_query, num_queries, body); }
};

// Queries that are attended together. It has several parts if their sequences begin with the same blocks.
struct Tile {
  std::span<const Part> parts;
  int64_t num_queries, num_spans;
};

// A tile's queries, ready for the kernels. They last until this thread gathers another tile.
class GatheredTile {
 public:
  GatheredTile(const Kernels& kernels, const AttentionJob& job, const Tile& tile)
      : kernels_(kernels), parts_(tile.parts), head_dim_(job.head_dim) {
    thread_local Scratch scratch;
    prepared_ = scratch.Floats(tile.num_queries * QuerySize(head_dim_));
    // Queries are scattered, and often in another core's cache.
    for (const Part& part : parts_) {
      part.ForEachQuery([&](int64_t token, int64_t head, int64_t) {
        Prefetch(job.q + token * job.q_stride + head * head_dim_, head_dim_);
      });
    }
    int64_t row = 0;
    for (const Part& part : parts_) {
      part.ForEachQuery([&](int64_t token, int64_t head, int64_t num_keys) {
        const float* query = Turned(kernels, job, token, job.q + token * job.q_stride + head * head_dim_);
        kernels.prepare_query(query, head_dim_, job.scale, prepared_ + row * QuerySize(head_dim_));
        num_keys_[row++] = num_keys;
      });
    }
  }

  // Neighbouring parts that share the span read it as one.
  void Attend(int64_t span, float* partials) const {
    int64_t row = 0;
    for (auto part = parts_.begin(); part != parts_.end();) {
      const HeadGroup& group = *part->group;
      Queries queries{group.Head(), 0, prepared_ + row * QuerySize(head_dim_), num_keys_ + row};
      do {
        queries.count += part->num_queries;
      } while (++part != parts_.end() && group.SharesSpan(*part->group, span));
      kernels_.attend_span(queries, span, partials + row * PartialSize(head_dim_));
      row += queries.count;
    }
  }

  bool Sees(int64_t row, int64_t span) const { return num_keys_[row] > span * kSpanKeys; }

 private:
  const Kernels& kernels_;
  std::span<const Part> parts_;
  int64_t head_dim_;
  float* prepared_;
  int64_t num_keys_[kMaxTileQueries];
};

// Merges into each partial those that it has in later spans, `span_size` floats apart, if there are any.
void Finish(const Kernels& kernels, const AttentionJob& job, const Tile& tile, float* partial,
            std::optional<int64_t> span_size) {
  for (const Part& part : tile.parts) {
    part.ForEachQuery([&](int64_t token, int64_t head, int64_t num_keys) {
      for (int64_t span = 1; span_size && span * kSpanKeys < num_keys; ++span) {
        kernels.merge_partial(partial, partial + span * *span_size, job.head_dim);
      }
      kernels.finish_partial(partial, job.head_dim, job.out + (token * job.num_heads + head) * job.head_dim);
      partial += PartialSize(job.head_dim);
    });
  }
}

void AttendByTile(const Backend& backend, const AttentionJob& job, const std::vector<Tile>& tiles) {
  backend.pool.ForEach(tiles.size(), [&](int64_t task) {
    thread_local Scratch scratch;
    const Tile& tile = tiles[task];
    const int64_t size = PartialSize(job.head_dim);
    float *merged = scratch.Floats(2 * tile.num_queries * size), *later = merged + tile.num_queries * size;
    const GatheredTile queries(backend.kernels, job, tile);
    queries.Attend(0, merged);
    for (int64_t span = 1; span < tile.num_spans; ++span) {
      queries.Attend(span, later);
      for (int64_t row = 0; row < tile.num_queries; ++row) {
        if (!queries.Sees(row, span)) continue;
        backend.kernels.merge_partial(merged + row * size, later + row * size, job.head_dim);
      }
    }
    Finish(backend.kernels, job, tile, merged, std::nullopt);
  });
}

// The same arithmetic as AttendByTile. Every span's partials are kept, for whoever ends a tile's last.
void AttendBySpan(const Backend& backend, const AttentionJob& job, const std::vector<Tile>& tiles) {
  struct SpanTask {
    int64_t tile, span, tile_offset;
  };
  std::vector<SpanTask> tasks;
  std::vector<std::atomic<int64_t>> spans_done(tiles.size());
  const auto span_size = [&](const Tile& tile) { return tile.num_queries * PartialSize(job.head_dim); };
  int64_t size = 0;
  for (int64_t tile = 0; tile < std::ssize(tiles); ++tile) {
    for (int64_t span = 0; span < tiles[tile].num_spans; ++span) tasks.push_back({tile, span, size});
    size += tiles[tile].num_spans * span_size(tiles[tile]);
  }
  thread_local Scratch scratch;
  float* const all_partials = scratch.Floats(size);
  backend.pool.ForEach(tasks.size(), [&](int64_t index) {
    const SpanTask& task = tasks[index];
    const Tile& tile = tiles[task.tile];
    float* partials = all_partials + task.tile_offset;
    GatheredTile(backend.kernels, job, tile).Attend(task.span, partials + task.span * span_size(tile));
    if (++spans_done[task.tile] == tile.num_spans)
      Finish(backend.kernels, job, tile, partials, span_size(tile));
  });
}

// Ordered by head and then by blocks, so that sequences with a common prefix are neighbours.
std::vector<HeadGroup> ListGroups(const AttentionJob& job) {
  std::vector<int64_t> seqs(job.num_seqs);
  std::iota(seqs.begin(), seqs.end(), 0);
  const auto blocks_of = [&](int64_t seq) {
    return std::span(job.block_tables + seq * job.table_width, CeilDiv(job.kv_lens[seq], kBlockSize));
  };
  std::ranges::sort(seqs, std::ranges::lexicographical_compare, blocks_of);
  std::vector<HeadGroup> groups;
  groups.reserve(job.num_kv_heads * job.num_seqs);
  for (int64_t kv_head = 0; kv_head < job.num_kv_heads; ++kv_head) {
    for (int64_t seq : seqs) groups.emplace_back(job, seq, kv_head);
  }
  return groups;
}

std::vector<Part> CutIntoParts(const std::vector<HeadGroup>& groups) {
  std::vector<Part> parts;
  for (const HeadGroup& group : groups) {
    for (int64_t query = 0; query < group.NumQueries(); query += kMaxTileQueries) {
      parts.push_back({&group, query, std::min(kMaxTileQueries, group.NumQueries() - query)});
    }
  }
  return parts;
}

std::vector<Tile> JoinIntoTiles(const std::vector<Part>& parts, int num_threads) {
  int64_t num_queries = 0;
  for (const Part& part : parts) num_queries += part.num_queries;
  const int64_t limit = std::min(kMaxTileQueries, num_queries / num_threads);  // No thread is left idle.
  std::vector<Tile> tiles;
  for (const Part& part : parts) {
    const bool joins = !tiles.empty() && tiles.back().num_queries + part.num_queries <= limit &&
                       tiles.back().parts.back().group->SharesSpan(*part.group, 0);
    Tile& tile = joins ? tiles.back() : tiles.emplace_back(Tile{{&part, size_t{0}}, 0, 0});
    tile.parts = {tile.parts.data(), &part + 1};
    tile.num_queries += part.num_queries;
    tile.num_spans = std::max(tile.num_spans, part.NumSpans());
  }
  return tiles;
}

}  // namespace

void PagedAttention(const Backend& backend, const AttentionJob& job) {
  const std::vector<HeadGroup> groups = ListGroups(job);
  backend.pool.ForEach(groups.size(), [&](int64_t task) { groups[task].WriteCache(backend.kernels); });

  const std::vector<Part> parts = CutIntoParts(groups);
  const std::vector<Tile> tiles = JoinIntoTiles(parts, backend.pool.num_threads());
  const bool few_tiles = std::ssize(tiles) < kMinTilesPerThread * backend.pool.num_threads();
  (few_tiles ? AttendBySpan : AttendByTile)(backend, job, tiles);
}

}  // namespace tercet
