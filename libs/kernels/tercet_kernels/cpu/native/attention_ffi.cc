// The XLA handlers of attention over a paged cache.
#include "handlers.h"
#include "instruction_sets.h"
#include "operations.h"

namespace tercet {
namespace {

Error CheckLayout(const AttentionJob& job, int64_t max_seqs, int64_t max_tokens, int64_t num_blocks) {
  TERCET_CHECK_RANGE("num_seqs", job.num_seqs, 0, max_seqs);
  for (int64_t seq = 0; seq < job.num_seqs; ++seq) {
    const int64_t start = job.query_starts[seq], end = job.query_starts[seq + 1];
    TERCET_CHECK_RANGE("an entry of query_starts", start, 0, max_tokens);
    TERCET_CHECK_RANGE("an entry of query_starts", end, start, max_tokens);
    TERCET_CHECK_RANGE("an entry of kv_lens", job.kv_lens[seq], end - start, job.table_width * kBlockSize);
    for (int64_t token = start; job.key_ends && token < end; ++token) {
      TERCET_CHECK_RANGE("an entry of key_ends", job.key_ends[token], 0, job.kv_lens[seq]);
    }
    const int32_t* table = job.block_tables + seq * job.table_width;
    for (int64_t i = 0; i < CeilDiv(job.kv_lens[seq], kBlockSize); ++i) {
      TERCET_CHECK_RANGE("a block id", table[i], 0, num_blocks - 1);
    }
  }
  return Error::Success();
}

// What every kind of attention is told, besides its inputs and its cache.
struct AttentionCall {
  Ints<1> query_starts, kv_lens;
  Ints<2> block_tables;
  Ints<0> num_seqs;
  Floats<1> sinks, slopes;  // With no elements, there are none.
  Ints<1> key_ends;  // The same.
  float scale, soft_cap;
  int64_t window;  // Zero for none.
  bool is_paired;
};

// Completes a job that has its inputs. The cache is read through its result, which XLA has aliased to the
// argument.
Error Attend(AttentionJob job, const AttentionCall& call, Floats<3> out, AnyBuffer cache) {
  const auto dtype = CacheDtypeOf(cache);
  const int64_t num_blocks = cache.dimensions().size() > 0 ? cache.dimensions()[0] : 0;
  const bool fits = job.v ? HasShape(cache, {num_blocks, job.num_kv_heads, 2, kBlockSize * job.head_dim})
                          : HasShape(cache, {num_blocks, kBlockSize, job.head_dim});
  if (!dtype || !fits) return Error::InvalidArgument("attention: the cache has the wrong shape or dtype");
  const int64_t seqs = call.block_tables.dimensions()[0];
  if (!HasShape(call.query_starts, {seqs + 1}) || !HasShape(call.kv_lens, {seqs})) {
    return Error::InvalidArgument("attention: the layout's arrays do not fit together");
  }
  const bool has_sinks = call.sinks.element_count() > 0;
  if (has_sinks && !HasShape(call.sinks, {job.num_heads})) {
    return Error::InvalidArgument("attention: the sinks do not fit the heads");
  }
  const bool has_key_ends = call.key_ends.element_count() > 0;
  if (has_key_ends && !HasShape(call.key_ends, {out.dimensions()[0]})) {
    return Error::InvalidArgument("attention: key_ends does not fit the tokens");
  }
  const bool has_slopes = call.slopes.element_count() > 0;
  if (has_slopes && !HasShape(call.slopes, {job.num_heads})) {
    return Error::InvalidArgument("attention: the ALiBi slopes do not fit the heads");
  }
  const bool can_pair = job.v && dtype == Dtype::kBfloat16 && job.head_dim % 2 == 0;
  if (call.is_paired && !(can_pair && MultipliesPairs(backend->kernels))) {
    return Error::InvalidArgument("attention: this cache cannot be paired");
  }
  TERCET_CHECK_RANGE("the window", call.window, 0, job.v ? INT32_MAX : 0);
  job.out = out.typed_data();
  job.cache = cache.untyped_data();
  job.cache_dtype = *dtype;
  job.is_paired = call.is_paired;
  job.scale = call.scale;
  job.window = call.window ? call.window : INT32_MAX;
  job.soft_cap = call.soft_cap;
  job.sinks = has_sinks ? call.sinks.typed_data() : nullptr;
  job.key_ends = has_key_ends ? call.key_ends.typed_data() : nullptr;
  job.slopes = has_slopes ? call.slopes.typed_data() : nullptr;
  job.num_seqs = *call.num_seqs.typed_data();
  job.query_starts = call.query_starts.typed_data();
  job.kv_lens = call.kv_lens.typed_data();
  job.block_tables = call.block_tables.typed_data();
  job.table_width = call.block_tables.dimensions()[1];
  if (Error error = CheckLayout(job, seqs, out.dimensions()[0], num_blocks); error.failure()) return error;
  PagedAttention(*backend, job);
  return Error::Success();
}

// Each of these gives a job its inputs.
Error AttendPlain(Floats<3> q, Floats<3> k, Floats<3> v, const AttentionCall& call, Floats<3> out,
                  AnyBuffer cache) {
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1], head_dim = q.dimensions()[2];
  const int64_t kv_heads = k.dimensions()[1];
  if (kv_heads < 1 || heads % kv_heads != 0 || !HasShape(k, {tokens, kv_heads, head_dim}) ||
      !HasShape(v, {tokens, kv_heads, head_dim}) || !HasShape(out, {tokens, heads, head_dim})) {
    return Error::InvalidArgument("paged_attention: the shapes of q, k and v do not fit together");
  }
  const AttentionJob job{
      .q = q.typed_data(),
      .k = k.typed_data(),
      .v = v.typed_data(),
      .q_stride = heads * head_dim,
      .kv_stride = kv_heads * head_dim,
      .num_heads = heads,
      .num_kv_heads = kv_heads,
      .head_dim = head_dim,
  };
  return Attend(job, call, out, cache);
}

Error AttendRotary(Floats<3> qkv, Floats<2> cos, Floats<2> sin, const AttentionCall& call, Floats<3> out,
                   AnyBuffer cache) {
  const int64_t tokens = out.dimensions()[0], heads = out.dimensions()[1], head_dim = out.dimensions()[2];
  const int64_t all_heads = qkv.dimensions()[1], kv_heads = (all_heads - heads) / 2;
  if (kv_heads < 1 || heads % kv_heads != 0 || !HasShape(qkv, {tokens, heads + 2 * kv_heads, head_dim})) {
    return Error::InvalidArgument("rotary_attention: the heads do not divide into q, k and v");
  }
  if (head_dim % 2 != 0 || !HasShape(cos, {tokens, head_dim}) || !HasShape(sin, {tokens, head_dim})) {
    return Error::InvalidArgument("rotary_attention: cos and sin do not fit the heads");
  }
  const AttentionJob job{
      .q = qkv.typed_data(),
      .k = qkv.typed_data() + heads * head_dim,
      .v = qkv.typed_data() + (heads + kv_heads) * head_dim,
      .q_stride = all_heads * head_dim,
      .kv_stride = all_heads * head_dim,
      .cos = cos.typed_data(),
      .sin = sin.typed_data(),
      .num_heads = heads,
      .num_kv_heads = kv_heads,
      .head_dim = head_dim,
  };
  return Attend(job, call, out, cache);
}

Error AttendLatent(Floats<3> q, Floats<2> entries, const AttentionCall& call, Floats<3> out, AnyBuffer cache) {
  const int64_t tokens = q.dimensions()[0], heads = q.dimensions()[1], head_dim = q.dimensions()[2];
  if (!HasShape(entries, {tokens, head_dim}) || !HasShape(out, {tokens, heads, head_dim})) {
    return Error::InvalidArgument("latent_attention: the entries do not fit the queries");
  }
  const AttentionJob job{
      .q = q.typed_data(),
      .k = entries.typed_data(),
      .q_stride = heads * head_dim,
      .kv_stride = head_dim,
      .num_heads = heads,
      .num_kv_heads = 1,
      .head_dim = head_dim,
  };
  return Attend(job, call, out, cache);
}

// The handler for one of those three, whose inputs come first.
template <auto kAttend, typename... Inputs>
Error HandleAttention(Inputs... inputs, AnyBuffer, Ints<1> query_starts, Ints<1> kv_lens, Ints<2> block_tables,
                      Ints<0> num_seqs, Floats<1> sinks, Floats<1> slopes, Ints<1> key_ends, float scale,
                      float soft_cap, int64_t window, bool paired, Result<Floats<3>> out, Result<AnyBuffer> cache) {
  const AttentionCall call{query_starts, kv_lens, block_tables, num_seqs, sinks, slopes, key_ends,
                           scale, soft_cap, window, paired};
  return kAttend(inputs..., call, *out, *cache);
}

template <typename Binding>
auto BindAttention(Binding inputs) {
  return std::move(inputs).template Arg<AnyBuffer>()
      .template Arg<Ints<1>>().template Arg<Ints<1>>().template Arg<Ints<2>>().template Arg<Ints<0>>()
      .template Arg<Floats<1>>().template Arg<Floats<1>>().template Arg<Ints<1>>()
      .template Attr<float>("scale").template Attr<float>("soft_cap")
      .template Attr<int64_t>("window").template Attr<bool>("paired")
      .template Ret<Floats<3>>().template Ret<AnyBuffer>();
}

constexpr auto kHandlePlain = HandleAttention<AttendPlain, Floats<3>, Floats<3>, Floats<3>>;
constexpr auto kHandleRotary = HandleAttention<AttendRotary, Floats<3>, Floats<2>, Floats<2>>;
constexpr auto kHandleLatent = HandleAttention<AttendLatent, Floats<3>, Floats<2>>;

// clang-format off
TERCET_HANDLER(paged_attention, kHandlePlain,
    BindAttention(ffi::Ffi::Bind().Arg<Floats<3>>().Arg<Floats<3>>().Arg<Floats<3>>()));
TERCET_HANDLER(rotary_attention, kHandleRotary,
    BindAttention(ffi::Ffi::Bind().Arg<Floats<3>>().Arg<Floats<2>>().Arg<Floats<2>>()));
TERCET_HANDLER(latent_attention, kHandleLatent,
    BindAttention(ffi::Ffi::Bind().Arg<Floats<3>>().Arg<Floats<2>>()));
// clang-format on

}  // namespace
}  // namespace tercet
