// Cuts paged attention into tasks: a tile of queries, or one span of its keys when tiles are few.
#include <algorithm>
#include <array>
#include <atomic>
#include <numeric>
#include <span>
#include <utility>
#include <vector>

#include "operations.h"
#include "scratch.h"

namespace tercet {
namespace {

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

// The span in which the window of a query with so many keys begins.
int64_t FirstSpan(const AttentionJob& job, int64_t num_keys) {
  return std::max<int64_t>(num_keys - job.window, 0) / kSpanKeys;
}

// Room for one head's span, whose keys are counted from zero.
CachedHead SpanIn(Scratch& scratch, Dtype dtype, int64_t block_stride, int64_t head_dim) {
  static constexpr auto kInOrder = [] {
    std::array<int32_t, 2 * kSpanBlocks> blocks = {};  // Attention looks up blocks past a span, to prefetch them.
    std::iota(blocks.begin(), blocks.begin() + kSpanBlocks, 0);
    return blocks;
  }();
  return {scratch.Floats(kSpanBlocks * block_stride), dtype, block_stride, head_dim, kInOrder.data()};
}

// Keys `skip` to `end` of a span, as `attend_span` can read them: in 16 bits or more, and as keys and values.
// They last until this thread copies another span.
CachedHead Readable(const Kernels& kernels, CachedHead head, bool is_latent, int64_t span, int64_t skip,
                    int64_t end) {
  thread_local Scratch for_widening, for_expanding;
  const int64_t size = kBlockSize * head.head_dim;
  if (IsFloat8(head.dtype)) {
    const CachedHead wide = SpanIn(for_widening, Dtype::kFloat16, is_latent ? size : 2 * size, head.head_dim);
    kernels.widen_span(std::exchange(head, wide), std::exchange(span, 0), skip, end, wide);
  }
  if (!is_latent) return head;
  const CachedHead expanded = SpanIn(for_expanding, head.dtype, 2 * size, head.head_dim);
  kernels.expand_latents(head, span * kSpanKeys, end, expanded);
  return expanded;
}

// The queries of one sequence that read one key/value head, numbered by token and then by head.
class HeadGroup {
 public:
  HeadGroup(const AttentionJob& job, int64_t seq, int64_t kv_head)
      : job_(&job), seq_(seq), kv_head_(kv_head), size_(job.num_heads / job.num_kv_heads) {}

  int64_t NumQueries() const { return NumTokens() * size_; }
  int64_t NumKeysSeenBy(int64_t query) const { return FirstPosition() + query / size_ + 1; }
  int64_t FirstSpanOf(int64_t query) const { return FirstSpan(*job_, NumKeysSeenBy(query)); }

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
    if (kv_head_ != other.kv_head_ || job_->window < job_->table_width * kBlockSize) return false;
    if (std::min(FirstPosition(), other.FirstPosition()) < (span + 1) * kSpanKeys) return false;
    const int64_t first = span * kSpanBlocks;
    return std::equal(Blocks() + first, Blocks() + first + kSpanBlocks, other.Blocks() + first);
  }

  CachedHead Head() const {
    const int64_t head_size = (job_->v ? 2 : 1) * kBlockSize * job_->head_dim;
    return {.base = static_cast<char*>(job_->cache) + kv_head_ * head_size * SizeOf(job_->cache_dtype),
            .dtype = job_->cache_dtype,
            .block_stride = job_->num_kv_heads * head_size,
            .head_dim = job_->head_dim,
            .block_table = Blocks(),
            .is_paired = job_->is_paired};
  }

  void WriteCache(const Kernels& kernels) const {
    const CachedHead head = Head();
    for (int64_t i = 0; i < NumTokens(); ++i) {
      const int64_t token = job_->query_starts[seq_] + i;
      const int64_t offset = token * job_->kv_stride + kv_head_ * job_->head_dim;
      if (!job_->v) {
        kernels.write_latent(head, FirstPosition() + i, job_->k + offset);
        continue;
      }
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

  int64_t EndSpan() const { return CeilDiv(group->NumKeysSeenBy(first_query + num_queries - 1), kSpanKeys); }
  void ForEachQuery(auto body) const { group->ForEachQuery(first_query, num_queries, body); }
};

// Queries that are attended together. It has several parts if their sequences begin with the same blocks.
struct Tile {
  std::span<const Part> parts;
  int64_t num_queries, first_span, end_span;

  void ForEachQuery(auto body) const {
    for (const Part& part : parts) part.ForEachQuery(body);
  }
};

// A tile's queries, ready for the kernels. They last until this thread gathers another tile.
class GatheredTile {
 public:
  GatheredTile(const Backend& backend, const AttentionJob& job, const Tile& tile)
      : kernels_(backend.kernels), job_(job), parts_(tile.parts), head_dim_(job.head_dim) {
    const bool uses_amx = backend.amx && job.is_paired && head_dim_ % kAmxDepth == 0;
    attend_span_ = uses_amx ? backend.amx->attend_span : kernels_.attend_span;
    thread_local Scratch scratch;
    const float scale = job.scale * UnitOf(job.cache_dtype);
    prepared_ = scratch.Floats((tile.num_queries + kAmxRows) * QuerySize(head_dim_));
    // Queries are scattered, and often in another core's cache.
    for (const Part& part : parts_) {
      part.ForEachQuery([&](int64_t token, int64_t head, int64_t) {
        Prefetch(job.q + token * job.q_stride + head * head_dim_, head_dim_);
      });
    }
    int64_t row = 0;
    for (const Part& part : parts_) {
      part.ForEachQuery([&](int64_t token, int64_t head, int64_t num_keys) {
        const float* query = Turned(kernels_, job, token, job.q + token * job.q_stride + head * head_dim_);
        kernels_.prepare_query(query, head_dim_, scale, job.is_paired, prepared_ + row * QuerySize(head_dim_));
        if (job.slopes) slopes_[row] = job.slopes[head];
        num_keys_[row++] = num_keys;
      });
    }
  }

  // Neighbouring parts that share the span read it as one.
  void Attend(int64_t span, float* partials) const {
    int64_t row = 0;
    for (auto part = parts_.begin(); part != parts_.end();) {
      const HeadGroup& group = *part->group;
      Queries queries{group.Head(), 0, prepared_ + row * QuerySize(head_dim_), num_keys_ + row, job_.window, job_.soft_cap};
      if (job_.slopes) queries.slopes = slopes_ + row;
      do {
        queries.count += part->num_queries;
      } while (++part != parts_.end() && group.SharesSpan(*part->group, span));
      float* const own = partials + row * PartialSize(head_dim_);
      job_.v && !IsFloat8(job_.cache_dtype) ? attend_span_(queries, span, own) : AttendCopy(queries, span, own);
      row += queries.count;
    }
  }

  int64_t FirstSpanOf(int64_t row) const { return FirstSpan(job_, num_keys_[row]); }
  int64_t EndSpanOf(int64_t row) const { return CeilDiv(num_keys_[row], kSpanKeys); }

 private:
  void AttendCopy(Queries queries, int64_t span, float* partials) const {
    int64_t num_keys[kMaxTileQueries];
    for (int64_t row = 0; row < queries.count; ++row) num_keys[row] = queries.num_keys[row] - span * kSpanKeys;
    const int64_t skip = std::max<int64_t>(num_keys[0] - queries.window, 0);
    const int64_t end = std::min(num_keys[queries.count - 1], kSpanKeys);
    queries.head = Readable(kernels_, queries.head, !job_.v, span, skip, end);
    queries.num_keys = num_keys;
    kernels_.attend_span(queries, 0, partials);
  }

  const Kernels& kernels_;
  const AttentionJob& job_;
  std::span<const Part> parts_;
  int64_t head_dim_;
  decltype(Kernels::attend_span) attend_span_;
  float* prepared_;
  int64_t num_keys_[kMaxTileQueries];
  float slopes_[kMaxTileQueries];
};

// Writes a query's result. A sink is one more key, whose value is zero.
void Finish(const Kernels& kernels, const AttentionJob& job, int64_t token, int64_t head, float* partial) {
  if (job.sinks) {
    thread_local Scratch scratch;
    float* sink = scratch.Floats(PartialSize(job.head_dim));
    std::fill_n(sink, PeakIndex(job.head_dim), 0.0f);
    sink[PeakIndex(job.head_dim)] = job.sinks[head] * kLog2E;
    sink[TotalIndex(job.head_dim)] = 1;
    kernels.merge_partial(partial, sink, job.head_dim);
  }
  kernels.finish_partial(partial, job.head_dim, UnitOf(job.cache_dtype),
                         job.out + (token * job.num_heads + head) * job.head_dim);
}

void AttendByTile(const Backend& backend, const AttentionJob& job, const std::vector<Tile>& tiles) {
  backend.pool.ForEach(tiles.size(), [&](int64_t task) {
    thread_local Scratch scratch;
    const Tile& tile = tiles[task];
    const int64_t size = PartialSize(job.head_dim);
    float *merged = scratch.Floats(2 * tile.num_queries * size), *later = merged + tile.num_queries * size;
    const GatheredTile queries(backend, job, tile);
    queries.Attend(tile.first_span, merged);
    for (int64_t span = tile.first_span + 1; span < tile.end_span; ++span) {
      queries.Attend(span, later);
      for (int64_t row = 0; row < tile.num_queries; ++row) {
        if (span == queries.FirstSpanOf(row)) {
          std::copy_n(later + row * size, size, merged + row * size);
        } else if (queries.FirstSpanOf(row) < span && span < queries.EndSpanOf(row)) {
          backend.kernels.merge_partial(merged + row * size, later + row * size, job.head_dim);
        }
      }
    }
    tile.ForEachQuery([&](int64_t token, int64_t head, int64_t) {
      Finish(backend.kernels, job, token, head, std::exchange(merged, merged + size));
    });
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
  for (int64_t index = 0; const Tile& tile : tiles) {
    for (int64_t span = tile.first_span; span < tile.end_span; ++span) tasks.push_back({index, span, size});
    size += (tile.end_span - tile.first_span) * span_size(tile);
    ++index;
  }
  thread_local Scratch scratch;
  float* const all_partials = scratch.Floats(size);
  backend.pool.ForEach(tasks.size(), [&](int64_t index) {
    const SpanTask& task = tasks[index];
    const Tile& tile = tiles[task.tile];
    float* row = all_partials + task.tile_offset;
    const auto in_span = [&](int64_t span) { return row + (span - tile.first_span) * span_size(tile); };
    GatheredTile(backend, job, tile).Attend(task.span, in_span(task.span));
    if (++spans_done[task.tile] < tile.end_span - tile.first_span) return;
    tile.ForEachQuery([&](int64_t token, int64_t head, int64_t num_keys) {
      const int64_t first = FirstSpan(job, num_keys);
      for (int64_t span = first + 1; span * kSpanKeys < num_keys; ++span) {
        backend.kernels.merge_partial(in_span(first), in_span(span), job.head_dim);
      }
      Finish(backend.kernels, job, token, head, in_span(first));
      row += PartialSize(job.head_dim);
    });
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
    Tile& tile = joins ? tiles.back() : tiles.emplace_back(Tile{{&part, size_t{0}}, 0, part.group->FirstSpanOf(part.first_query), 0});
    tile.parts = {tile.parts.data(), &part + 1};
    tile.num_queries += part.num_queries;
    tile.end_span = std::max(tile.end_span, part.EndSpan());
  }
  return tiles;
}

void AttendFromCache(const Backend& backend, const AttentionJob& job, const std::vector<HeadGroup>& groups) {
  const std::vector<Part> parts = CutIntoParts(groups);
  const std::vector<Tile> tiles = JoinIntoTiles(parts, backend.pool.num_threads());
  const bool few_tiles = std::ssize(tiles) < kMinTilesPerThread * backend.pool.num_threads();
  (few_tiles ? AttendBySpan : AttendByTile)(backend, job, tiles);
}

// Attends again from each token that sees later ones. It runs as a decode at the last key that it sees, with a
// window that reaches back as far as its own.
void AttendAhead(const Backend& backend, const AttentionJob& job, int64_t seq) {
  for (int32_t token = job.query_starts[seq]; token < job.query_starts[seq + 1]; ++token) {
    const int64_t num_ahead = job.key_ends[token] - job.kv_lens[seq] + job.query_starts[seq + 1] - token - 1;
    if (num_ahead <= 0) continue;
    const int32_t query_starts[] = {token, token + 1};
    AttentionJob alone = job;
    alone.window += num_ahead;
    alone.num_seqs = 1;
    alone.query_starts = query_starts;
    alone.kv_lens = job.key_ends + token;
    alone.block_tables += seq * job.table_width;
    AttendFromCache(backend, alone, ListGroups(alone));
  }
}

}  // namespace

void PagedAttention(const Backend& backend, const AttentionJob& job) {
  const std::vector<HeadGroup> groups = ListGroups(job);
  backend.pool.ForEach(groups.size(), [&](int64_t task) { groups[task].WriteCache(backend.kernels); });
  AttendFromCache(backend, job, groups);
  for (int64_t seq = 0; job.key_ends && seq < job.num_seqs; ++seq) AttendAhead(backend, job, seq);
}

}  // namespace tercet
