// A task lays one head of one segment out as cache blocks in its thread's scratch memory, and runs the inner loops of
// paged attention on them. Keys are counted from the segment's own ends, so its bits do not depend on where it lies.
#include "encoder_attention.h"

#include <algorithm>
#include <vector>

#include "scratch.h"

namespace tercet {
namespace {

constexpr int64_t kMinTasksPerThread = 4;
// Each task lays its keys out again, which costs a few per cent of attending from so many tokens.
constexpr int64_t kMinTaskTokens = 192;
constexpr int64_t kTokensAhead = 8;  // How far the laying out reads ahead of itself.

// A segment, read forwards or backwards, and the places in that order whose tokens attend.
struct View {
  int64_t origin, direction, num_keys, first_place, end_place;

  int64_t TokenAt(int64_t place) const { return origin + direction * place; }
};

// The inner loops give every query the same number of keys before its last one, unless there are fewer. That suits a
// window that the segment's start cuts short, but not one that its end does. So those tokens read it backwards.
std::vector<View> ListViews(const EncoderAttentionJob& job) {
  std::vector<View> views;
  for (size_t segment = 1; segment < job.starts.size(); ++segment) {
    const int64_t start = job.starts[segment - 1], length = job.starts[segment] - start;
    const int64_t num_backwards = std::clamp<int64_t>(length - job.window, 0, job.window - 1);
    if (length > 0) views.push_back({start, 1, length, 0, length - num_backwards});
    if (num_backwards > 0) views.push_back({start + length - 1, -1, num_backwards + job.window - 1, 0, num_backwards});
  }
  return views;
}

// Cuts long views into several if the threads would otherwise share the work unevenly.
std::vector<View> CutViews(const std::vector<View>& views, const EncoderAttentionJob& job, int num_threads) {
  const int64_t share = job.starts.back() * job.num_kv_heads / (kMinTasksPerThread * num_threads);
  std::vector<View> parts;
  for (const View& view : views) {
    const int64_t num_parts = CeilDiv(view.end_place, std::max(share, kMinTaskTokens));
    for (int64_t part = 0; part < num_parts; ++part) {
      View& own = parts.emplace_back(view);
      own.first_place = part * view.end_place / num_parts, own.end_place = (part + 1) * view.end_place / num_parts;
    }
  }
  return parts;
}

// The queries of a view that read one key/value head, numbered by place and then by head.
class HeadTask {
 public:
  HeadTask(const Backend& backend, const EncoderAttentionJob& job, const View& view, int64_t kv_head)
      : kernels_(backend.kernels), job_(job), view_(view), kv_head_(kv_head), group_(job.num_heads / job.num_kv_heads) {
    const bool uses_amx = backend.amx && job.is_paired && job.head_dim % kAmxDepth == 0;
    attend_span_ = uses_amx ? backend.amx->attend_span : kernels_.attend_span;
  }

  void Run() const {
    const CachedHead head = LayOutKeysAndValues();
    const int64_t end = view_.end_place * group_;
    for (int64_t query = view_.first_place * group_; query < end; query += kMaxTileQueries) {
      AttendTile(head, query, std::min(kMaxTileQueries, end - query));
    }
  }

 private:
  int64_t FirstKey(int64_t place) const { return std::max<int64_t>(place - job_.window + 1, 0); }
  int64_t EndKey(int64_t place) const { return std::min(place + job_.window, view_.num_keys); }

  const float* Input(int64_t place, int64_t head) const {
    return job_.qkv + (view_.TokenAt(place) * (job_.num_heads + 2 * job_.num_kv_heads) + head) * job_.head_dim;
  }

  // They last until this thread runs another task.
  CachedHead LayOutKeysAndValues() const {
    thread_local Scratch scratch;
    thread_local std::vector<int32_t> in_order;
    const int64_t end = EndKey(view_.end_place - 1), block_size = 2 * kBlockSize * job_.head_dim;
    const int64_t num_blocks = CeilDiv(end, kBlockSize);
    while (std::ssize(in_order) < num_blocks) in_order.push_back(in_order.size());
    const Dtype dtype = job_.is_paired ? Dtype::kBfloat16 : Dtype::kFloat32;
    const CachedHead head{scratch.Floats(num_blocks * block_size), dtype, block_size, job_.head_dim, in_order.data(),
                          job_.is_paired};
    const int64_t keys = job_.num_heads + kv_head_, values = keys + job_.num_kv_heads;
    for (int64_t place = FirstKey(view_.first_place); place < end; ++place) {
      for (const int64_t each : {kv_head_ * group_, keys, values}) {
        const float* later = Input(std::min(place + kTokensAhead, end - 1), each);
        for (int64_t i = 0; i < job_.head_dim; i += kLineFloats) __builtin_prefetch(later + i);
      }
      kernels_.write_cache(head, place, Input(place, keys), Input(place, values));
    }
    return head;
  }

  // Calls body(its row in the tile, its place, its head) for `count` queries from `first` on.
  void ForEachQuery(int64_t first, int64_t count, auto body) const {
    for (int64_t row = 0, place = first / group_, head = first % group_; row < count; ++place, head = 0) {
      for (; head < group_ && row < count; ++head) body(row++, place, kv_head_ * group_ + head);
    }
  }

  void AttendTile(const CachedHead& head, int64_t first, int64_t count) const {
    thread_local Scratch scratch;
    const int64_t head_dim = job_.head_dim, query_size = QuerySize(head_dim), size = PartialSize(head_dim);
    float* const merged = scratch.Floats(2 * count * size + (count + kAmxRows) * query_size);
    float *const later = merged + count * size, *const prepared = later + count * size;
    const auto output = [&](int64_t place, int64_t own_head) {
      return job_.out + (view_.TokenAt(place) * job_.num_heads + own_head) * head_dim;
    };
    int64_t first_spans[kMaxTileQueries], num_keys[kMaxTileQueries];
    ForEachQuery(first, count, [&](int64_t row, int64_t place, int64_t own_head) {
      kernels_.prepare_query(Input(place, own_head), head_dim, job_.scale, job_.is_paired, prepared + row * query_size);
      first_spans[row] = FirstKey(place) / kSpanKeys, num_keys[row] = EndKey(place);
      for (int64_t i = 0; i < head_dim; i += kLineFloats) __builtin_prefetch(output(place, own_head) + i, 1);
    });
    const Queries queries{head, count, prepared, num_keys, 2 * job_.window - 1, 0};
    attend_span_(queries, first_spans[0], merged);
    for (int64_t span = first_spans[0] + 1; span * kSpanKeys < num_keys[count - 1]; ++span) {
      attend_span_(queries, span, later);
      for (int64_t row = 0; row < count; ++row) {
        if (span == first_spans[row]) {
          std::copy_n(later + row * size, size, merged + row * size);
        } else if (first_spans[row] < span && span * kSpanKeys < num_keys[row]) {
          kernels_.merge_partial(merged + row * size, later + row * size, head_dim);
        }
      }
    }
    ForEachQuery(first, count, [&](int64_t row, int64_t place, int64_t own_head) {
      kernels_.finish_partial(merged + row * size, head_dim, 1, output(place, own_head));
    });
  }

  const Kernels& kernels_;
  const EncoderAttentionJob& job_;
  const View& view_;
  int64_t kv_head_, group_;
  decltype(Kernels::attend_span) attend_span_;
};

}  // namespace

void EncoderAttention(const Backend& backend, const EncoderAttentionJob& job) {
  const std::vector<View> views = CutViews(ListViews(job), job, backend.pool.num_threads());
  backend.pool.ForEach(views.size() * job.num_kv_heads, [&](int64_t task) {
    HeadTask(backend, job, views[task / job.num_kv_heads], task % job.num_kv_heads).Run();
  });
}

}  // namespace tercet
