// The XLA handlers of sparse attention. A cache is [blocks, rows, width].
#include <limits>

#include "handlers.h"
#include "scratch.h"
#include "selection.h"

namespace tercet {
namespace {

const SparseKernels& Sparse() { return SparseKernels::InUse(backend->kernels); }

Error ReadCache(const AnyBuffer& buffer, RowCache& cache) {
  const auto dtype = CacheDtypeOf(buffer);
  if (!dtype || buffer.dimensions().size() != 3 || buffer.element_count() == 0) {
    return Error::InvalidArgument("sparse attention: the cache has the wrong shape or dtype");
  }
  cache = {buffer.untyped_data(), *dtype, buffer.dimensions()[2]};
  return Error::Success();
}

// Also checks the ids of the rows that will be used.
Error ReadCache(const AnyBuffer& buffer, const auto& row_ids, RowCache& cache) {
  if (Error error = ReadCache(buffer, cache); error.failure()) return error;
  const int32_t* ids = row_ids.typed_data();
  int32_t highest = -1;
  for (size_t i = 0, count = row_ids.element_count(); i < count; ++i) highest = std::max(highest, ids[i]);
  return CheckRange("a row id", highest, -1, buffer.dimensions()[0] * buffer.dimensions()[1] - 1);
}

bool HasNoRow(const int32_t* ids, int64_t count) {
  return std::all_of(ids, ids + count, [](int32_t id) { return id < 0; });
}

// The cache is written through its result, which XLA has aliased to the argument.
Error WriteRows(AnyBuffer, Floats<2> rows, Ints<1> row_ids, Result<AnyBuffer> result) {
  RowCache cache;
  if (Error error = ReadCache(*result, row_ids, cache); error.failure()) return error;
  const int64_t count = row_ids.dimensions()[0];
  if (!HasShape(rows, {count, cache.width})) return Error::InvalidArgument("write_rows: the rows do not fit the cache");
  ForEachRow(backend->pool, count, cache.width, [&](int64_t row) {
    const int32_t id = row_ids.typed_data()[row];
    if (id >= 0) Sparse().write_row(cache, id, rows.typed_data() + row * cache.width);
  });
  return Error::Success();
}

Error PoolRows(AnyBuffer buffer, Ints<2> row_ids, Floats<2> biases, Result<Floats<2>> out) {
  RowCache cache;
  if (Error error = ReadCache(buffer, row_ids, cache); error.failure()) return error;
  const int64_t count = row_ids.dimensions()[0], num_ids = row_ids.dimensions()[1], size = cache.width / 2;
  if (cache.dtype != Dtype::kFloat32 || cache.width % 2 != 0 || !HasShape(biases, {num_ids, size}) ||
      !HasShape(*out, {count, size})) {
    return Error::InvalidArgument("pool_rows: a row must be values and as many gates, in float32");
  }
  ForEachRow(backend->pool, count, cache.width, [&](int64_t row) {
    const int32_t* ids = row_ids.typed_data() + row * num_ids;
    float* pooled = out->typed_data() + row * size;
    if (HasNoRow(ids, num_ids)) return void(std::fill_n(pooled, size, 0.0f));
    Sparse().pool_rows(cache, ids, num_ids, biases.typed_data(), pooled);
  });
  return Error::Success();
}

// A query with no rows keeps what it had.
void PassOn(const SparseAttentionJob& job, int64_t first, int64_t num_heads) {
  float* const out = job.out + first * job.value_dim;
  if (job.earlier) {
    std::copy_n(job.earlier + first * job.value_dim, num_heads * job.value_dim, out);
    std::copy_n(job.earlier_log_totals + first, num_heads, job.log_totals + first);
  } else {
    std::fill_n(out, num_heads * job.value_dim, 0.0f);
    std::fill_n(job.log_totals + first, num_heads, -std::numeric_limits<float>::infinity());
  }
}

// A task is a bundle of one query's heads. Bundles are halved if threads would be idle, which changes no bit.
void AttendAll(const SparseAttentionJob& job, int64_t num_queries) {
  const auto is_empty = [&](int64_t query) { return HasNoRow(job.row_ids + query * job.num_ids, job.num_ids); };
  std::vector<int64_t> queries;
  for (int64_t query = 0; query < num_queries; ++query) {
    is_empty(query) ? PassOn(job, query * job.num_heads, job.num_heads) : queries.push_back(query);
  }
  const int64_t lanes = Sparse().lanes;
  const bool has_few = std::ssize(queries) * CeilDiv(job.num_heads, 2 * lanes) < backend->pool.num_threads();
  const int64_t bundle = has_few ? lanes : 2 * lanes, num_bundles = CeilDiv(job.num_heads, bundle);
  backend->pool.ForEach(queries.size() * num_bundles, [&](int64_t task) {
    thread_local Scratch scratch;
    const int64_t head = task % num_bundles * bundle;
    Sparse().attend(job, queries[task / num_bundles], head, std::min(bundle, job.num_heads - head),
                    scratch.Floats(job.ScratchSize()));
  });
}

// With no elements in `earlier`, there is none.
Error SparseAttention(Floats<3> q, AnyBuffer buffer, Ints<2> row_ids, Floats<3> earlier, Floats<2> earlier_log_totals,
                      float scale, int64_t first_value, Result<Floats<3>> out, Result<Floats<2>> log_totals) {
  RowCache cache;
  if (Error error = ReadCache(buffer, row_ids, cache); error.failure()) return error;
  const int64_t queries = q.dimensions()[0], heads = q.dimensions()[1], value_dim = out->dimensions()[2];
  const auto fits = [&](const Floats<3>& values, const Floats<2>& totals) {
    return HasShape(values, {queries, heads, value_dim}) && HasShape(totals, {queries, heads});
  };
  const bool has_earlier = earlier.element_count() > 0;
  if (row_ids.dimensions()[0] != queries || !fits(*out, *log_totals) || (has_earlier && !fits(earlier, earlier_log_totals))) {
    return Error::InvalidArgument("sparse_attention: the shapes do not fit together");
  }
  TERCET_CHECK_RANGE("the size of a key", q.dimensions()[2], 1, cache.width);
  TERCET_CHECK_RANGE("the start of a value", first_value, 0, cache.width - value_dim);
  const SparseAttentionJob job{
      .q = q.typed_data(),
      .cache = cache,
      .row_ids = row_ids.typed_data(),
      .num_heads = heads,
      .num_ids = row_ids.dimensions()[1],
      .key_dim = q.dimensions()[2],
      .first_value = first_value,
      .value_dim = value_dim,
      .scale = scale,
      .earlier = has_earlier ? earlier.typed_data() : nullptr,
      .earlier_log_totals = earlier_log_totals.typed_data(),
      .out = out->typed_data(),
      .log_totals = log_totals->typed_data(),
  };
  AttendAll(job, queries);
  return Error::Success();
}

// What both kinds of selection are told.
struct SelectionCall {
  Floats<3> q;
  AnyBuffer cache;
  Ints<1> query_starts, kv_lens;
  Ints<2> block_tables;
  Ints<0> num_seqs;
  Ints<2> out;
};

Error PrepareSelection(const SelectionCall& call, int64_t queries_per_token, int64_t tokens_per_key, SelectionJob& job) {
  RowCache cache;
  if (Error error = ReadCache(call.cache, cache); error.failure()) return error;
  const int64_t tokens = call.q.dimensions()[0], seqs = call.block_tables.dimensions()[0];
  if (call.q.dimensions()[2] != cache.width || call.out.dimensions()[0] != tokens * queries_per_token ||
      !HasShape(call.query_starts, {seqs + 1}) || !HasShape(call.kv_lens, {seqs})) {
    return Error::InvalidArgument("selection: the shapes do not fit together");
  }
  job = {
      .q = call.q.typed_data(),
      .num_heads = call.q.dimensions()[1],
      .cache = cache,
      .keys_per_block = call.cache.dimensions()[1],
      .num_seqs = *call.num_seqs.typed_data(),
      .query_starts = call.query_starts.typed_data(),
      .kv_lens = call.kv_lens.typed_data(),
      .block_tables = call.block_tables.typed_data(),
      .table_width = call.block_tables.dimensions()[1],
      .top_k = call.out.dimensions()[1],
      .out = call.out.typed_data(),
  };
  TERCET_CHECK_RANGE("top_k", job.top_k, 1, INT32_MAX);
  TERCET_CHECK_RANGE("the tokens of a key", tokens_per_key, 1, INT16_MAX);
  TERCET_CHECK_RANGE("num_seqs", job.num_seqs, 0, seqs);
  const int64_t block_tokens = job.keys_per_block * tokens_per_key;
  for (int64_t seq = 0; seq < job.num_seqs; ++seq) {
    const int64_t start = job.query_starts[seq], end = job.query_starts[seq + 1];
    TERCET_CHECK_RANGE("an entry of query_starts", start, 0, tokens);
    TERCET_CHECK_RANGE("an entry of query_starts", end, start, tokens);
    TERCET_CHECK_RANGE("an entry of kv_lens", job.kv_lens[seq], end - start, job.table_width * block_tokens);
    for (int64_t i = 0; i < CeilDiv(job.kv_lens[seq], block_tokens); ++i) {
      TERCET_CHECK_RANGE("a block id", job.block_tables[seq * job.table_width + i], 0, call.cache.dimensions()[0] - 1);
    }
  }
  std::fill_n(job.out, call.out.element_count(), -1);
  return Error::Success();
}

Error HandleSelectKeys(Floats<3> q, AnyBuffer cache, Ints<1> query_starts, Ints<1> kv_lens, Ints<2> block_tables,
                       Ints<0> num_seqs, Floats<2> weights, int64_t tokens_per_key, Result<Ints<2>> out) {
  if (!HasShape(weights, {q.dimensions()[0], q.dimensions()[1]})) {
    return Error::InvalidArgument("select_keys: the weights do not fit the heads");
  }
  SelectionJob job;
  const SelectionCall call{q, cache, query_starts, kv_lens, block_tables, num_seqs, *out};
  if (Error error = PrepareSelection(call, 1, tokens_per_key, job); error.failure()) return error;
  SelectKeys(*backend, job, weights.typed_data(), tokens_per_key);
  return Error::Success();
}

Error HandleSelectBlocks(Floats<3> q, AnyBuffer cache, Ints<1> query_starts, Ints<1> kv_lens, Ints<2> block_tables,
                         Ints<0> num_seqs, int64_t block_keys, int64_t num_local, Result<Ints<2>> out) {
  TERCET_CHECK_RANGE("the keys of a block", block_keys, 1, INT16_MAX);
  TERCET_CHECK_RANGE("the number of local blocks", num_local, 0, INT32_MAX);
  SelectionJob job;
  const SelectionCall call{q, cache, query_starts, kv_lens, block_tables, num_seqs, *out};
  if (Error error = PrepareSelection(call, q.dimensions()[1], 1, job); error.failure()) return error;
  SelectBlocks(*backend, job, block_keys, num_local);
  return Error::Success();
}

// clang-format off
auto BindSelection() {
  return ffi::Ffi::Bind().Arg<Floats<3>>().Arg<AnyBuffer>().Arg<Ints<1>>().Arg<Ints<1>>().Arg<Ints<2>>().Arg<Ints<0>>();
}

TERCET_HANDLER(write_rows, WriteRows,
    ffi::Ffi::Bind().Arg<AnyBuffer>().Arg<Floats<2>>().Arg<Ints<1>>().Ret<AnyBuffer>());
TERCET_HANDLER(pool_rows, PoolRows,
    ffi::Ffi::Bind().Arg<AnyBuffer>().Arg<Ints<2>>().Arg<Floats<2>>().Ret<Floats<2>>());
TERCET_HANDLER(sparse_attention, SparseAttention,
    ffi::Ffi::Bind().Arg<Floats<3>>().Arg<AnyBuffer>().Arg<Ints<2>>().Arg<Floats<3>>().Arg<Floats<2>>()
        .Attr<float>("scale").Attr<int64_t>("first_value").Ret<Floats<3>>().Ret<Floats<2>>());
TERCET_HANDLER(select_keys, HandleSelectKeys,
    BindSelection().Arg<Floats<2>>().Attr<int64_t>("tokens_per_key").Ret<Ints<2>>());
TERCET_HANDLER(select_blocks, HandleSelectBlocks,
    BindSelection().Attr<int64_t>("block_keys").Attr<int64_t>("num_local").Ret<Ints<2>>());
// clang-format on

}  // namespace
}  // namespace tercet
