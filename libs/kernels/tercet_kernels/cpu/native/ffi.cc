// What the library exports: its set-up, and the XLA handlers, which check every shape and index.
#include "xla/ffi/api/ffi.h"

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <optional>
#include <string>

#include "instruction_sets.h"
#include "low_rank.h"
#include "operations.h"

namespace tercet {
namespace {

namespace ffi = xla::ffi;
using ffi::AnyBuffer;
using ffi::Error;
using ffi::Result;
template <size_t kRank>
using Floats = ffi::Buffer<ffi::F32, kRank>;
template <size_t kRank>
using Ints = ffi::Buffer<ffi::S32, kRank>;

// Set once, before any handler is registered.
std::optional<Backend> backend;

template <typename Buffer>
bool HasShape(const Buffer& buffer, std::initializer_list<int64_t> shape) {
  const auto dimensions = buffer.dimensions();
  return std::equal(shape.begin(), shape.end(), dimensions.begin(), dimensions.end());
}

std::optional<Dtype> DtypeOf(const AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return Dtype::kFloat32;
    case ffi::F16:
      return Dtype::kFloat16;
    case ffi::BF16:
      return Dtype::kBfloat16;
    default:
      return std::nullopt;
  }
}

std::optional<Dtype> CacheDtypeOf(const AnyBuffer& cache) {
  if (cache.element_type() == ffi::F8E4M3FN) return Dtype::kE4m3;
  return cache.element_type() == ffi::F8E5M2 ? Dtype::kE5m2 : DtypeOf(cache);
}

// What a handler is told of a weight, besides its panels.
struct Packing {
  ffi::RemainingArgs groups;  // Any scales, then any zeros.
  int64_t code;
  bool rounds_input;
  bool is_paired;
};

std::optional<Weight> QuantizedWeightOf(const AnyBuffer& panels, const Packing& given, int64_t num_outputs,
                                        int64_t depth) {
  const int64_t width = backend->kernels.panel_width, num_panels = CeilDiv(num_outputs, width);
  const auto scales = given.groups.get<AnyBuffer>(0);
  if (given.code < 0 || given.code > int64_t(Code::kFloat4) || !scales.has_value()) return std::nullopt;
  const Code code = Code(given.code);
  const auto scale_dtype = DtypeOf(*scales);
  const int64_t count = scales->dimensions().size() == 3 ? scales->dimensions()[1] : 0;
  const int64_t unit = given.rounds_input ? RoundedBlockSize(code) : given.is_paired ? kAmxDepth : kRunDepth;
  const bool is_in_words = BitsOf(code) == 4 || given.rounds_input;
  if (!scale_dtype || count < 1 || depth < 1 || depth % (count * unit) != 0 ||
      (given.is_paired && (!backend->amx || given.rounds_input)) ||
      (given.rounds_input && code != Code::kInt4 && code != Code::kInt8) ||
      !HasShape(*scales, {num_panels, count, width}) ||
      panels.element_type() != (is_in_words ? ffi::U32 : ffi::U8) ||
      !HasShape(panels, {num_panels, is_in_words ? depth * BitsOf(code) / 32 : depth, width})) {
    return std::nullopt;
  }
  Groups groups{count, depth / count, *scale_dtype, scales->untyped_data(), nullptr};
  if (given.groups.size() > 1) {
    const auto zeros = given.groups.get<ffi::Buffer<ffi::S8, 3>>(1);
    if (code != Code::kInt4 || !zeros.has_value() || !HasShape(*zeros, {num_panels, count, width})) return std::nullopt;
    groups.zeros = zeros->typed_data();
  }
  Weight weight{panels.untyped_data(), Dtype::kFloat32, depth, num_outputs, false, code, groups, given.rounds_input};
  weight.uses_amx = given.is_paired;
  return weight;
}

// The `num_outputs` rows of a weight from `first` on, which begins a panel.
Weight RowsOf(Weight weight, int64_t first, int64_t num_outputs) {
  weight.num_outputs = num_outputs;
  if (weight.panel_starts) {
    weight.panel_starts += first / backend->kernels.panel_width;
    return weight;
  }
  const auto advance = [](const void* from, int64_t bytes) { return static_cast<const char*>(from) + bytes; };
  const int64_t bits = weight.code != Code::kNone ? BitsOf(weight.code) : weight.is_paired ? 32 : 8 * SizeOf(weight.dtype);
  Groups& groups = weight.groups;
  weight.panels = advance(weight.panels, first * weight.depth * bits / 8);
  if (groups.scales) groups.scales = advance(groups.scales, first * groups.count * SizeOf(groups.scale_dtype));
  if (groups.zeros) groups.zeros += first * groups.count;
  return weight;
}

std::optional<Weight> WeightOf(const AnyBuffer& panels, const Packing& packing, int64_t num_outputs, int64_t depth) {
  if (packing.code != 0) return QuantizedWeightOf(panels, packing, num_outputs, depth);
  if (packing.rounds_input || depth < 1) return std::nullopt;
  if (packing.is_paired && (depth % 2 != 0 || !MultipliesPairs(backend->kernels))) return std::nullopt;
  const int64_t width = backend->kernels.panel_width, num_panels = CeilDiv(num_outputs, width);
  Weight weight{panels.untyped_data(), Dtype::kBfloat16, depth / (packing.is_paired ? 2 : 1), num_outputs,
                packing.is_paired};
  weight.uses_amx = backend->amx && packing.is_paired && depth % kAmxDepth == 0;
  if (panels.element_type() == ffi::U8) {
    const int64_t bytes = CompactBytes(backend->kernels, num_panels, depth);
    if (bytes == 0 || !HasShape(panels, {bytes})) return std::nullopt;
    weight.panel_starts = static_cast<const int64_t*>(weight.panels);
    return weight;
  }
  const auto dtype = DtypeOf(panels);
  const bool has_its_dtype = packing.is_paired ? panels.element_type() == ffi::U32 : dtype.has_value();
  if (!has_its_dtype || !HasShape(panels, {num_panels, weight.depth, width})) return std::nullopt;
  weight.dtype = dtype.value_or(weight.dtype);
  return weight;
}

Error CheckRange(const char* name, int64_t value, int64_t low, int64_t high) {
  if (low <= value && value <= high) return Error::Success();
  return Error::InvalidArgument(std::string(name) + " is " + std::to_string(value) + ", outside " +
                                std::to_string(low) + ".." + std::to_string(high));
}

#define TERCET_CHECK_RANGE(...) \
  if (Error error = CheckRange(__VA_ARGS__); error.failure()) return error

// Calls body(row of x, row of out) for the real rows.
template <typename Body>
Error MapRows(Floats<2> x, Ints<0> num_rows, Floats<2> out, Body body) {
  const int64_t count = *num_rows.typed_data(), x_size = x.dimensions()[1], out_size = out.dimensions()[1];
  TERCET_CHECK_RANGE("num_rows", count, 0, std::min(x.dimensions()[0], out.dimensions()[0]));
  ForEachRow(backend->pool, count, x_size,
             [&](int64_t row) { body(x.typed_data() + row * x_size, out.typed_data() + row * out_size); });
  return Error::Success();
}

// A norm's weight or an addend with no elements is absent.
Error HandleMatmul(Floats<2> x, AnyBuffer panels, Ints<0> num_rows, Floats<1> norm_weight, Floats<2> addend,
                   ffi::RemainingArgs groups, int64_t code, bool rounds_input, bool paired, float norm_eps,
                   bool gated, Result<Floats<2>> out) {
  const int64_t depth = x.dimensions()[1], height = out->dimensions()[0], width = out->dimensions()[1];
  const auto weight = WeightOf(panels, {groups, code, rounds_input, paired}, gated ? 2 * width : width, depth);
  if (!weight) return Error::InvalidArgument("matmul: the packed weight does not fit the input");
  const bool has_norm = norm_weight.element_count() > 0, has_addend = addend.element_count() > 0;
  if (has_norm && !HasShape(norm_weight, {depth})) {
    return Error::InvalidArgument("matmul: the norm's weight does not fit the input");
  }
  if (has_addend && !HasShape(addend, {height, width})) {
    return Error::InvalidArgument("matmul: the addend does not fit the output");
  }
  if (gated && width % backend->kernels.panel_width != 0) {
    return Error::InvalidArgument("matmul: a gated weight's halves are not whole panels");
  }
  const int64_t count = *num_rows.typed_data();
  TERCET_CHECK_RANGE("num_rows", count, 0, std::min(x.dimensions()[0], height));
  const Fusion fusion{.norm_weight = has_norm ? norm_weight.typed_data() : nullptr,
                      .norm_eps = norm_eps,
                      .is_gated = gated,
                      .addend = has_addend ? addend.typed_data() : nullptr};
  Matmul(*backend, x.typed_data(), count, *weight, fusion, out->typed_data());
  return Error::Success();
}

// Weight g multiplies sizes[g] rows, from starts[g] on. A weight with no rows is never read.
Error HandleGroupedMatmul(Floats<2> x, AnyBuffer panels, Ints<1> starts, Ints<1> sizes, ffi::RemainingArgs groups,
                          int64_t code, bool rounds_input, bool paired, Result<Floats<2>> out) {
  const int64_t height = x.dimensions()[0], depth = x.dimensions()[1], width = out->dimensions()[1];
  const int64_t num_groups = sizes.dimensions()[0], padded = RoundUp(width, backend->kernels.panel_width);
  const auto weight = WeightOf(panels, {groups, code, rounds_input, paired}, num_groups * padded, depth);
  if (!weight || !HasShape(starts, {num_groups}) || out->dimensions()[0] != height) {
    return Error::InvalidArgument("grouped_matmul: the packed weights do not fit the input");
  }
  for (int64_t group = 0; group < num_groups; ++group) {
    const int64_t start = starts.typed_data()[group], size = sizes.typed_data()[group];
    TERCET_CHECK_RANGE("a group's start", start, 0, height);
    TERCET_CHECK_RANGE("a group's size", size, 0, height - start);
    Matmul(*backend, x.typed_data() + start * depth, size, RowsOf(*weight, group * padded, width), Fusion{},
           out->typed_data() + start * width);
  }
  return Error::Success();
}

Error HandleEmbed(AnyBuffer panels, Ints<1> token_ids, ffi::RemainingArgs groups, int64_t code, bool rounds_input,
                  bool paired, int64_t num_outputs, Result<Floats<2>> out) {
  const int64_t count = out->dimensions()[0], depth = out->dimensions()[1];
  const auto weight = WeightOf(panels, {groups, code, rounds_input, paired}, num_outputs, depth);
  if (!weight || !HasShape(token_ids, {count})) {
    return Error::InvalidArgument("embed: the packed weight does not fit the output");
  }
  const int32_t* ids = token_ids.typed_data();
  for (int64_t row = 0; row < count; ++row) TERCET_CHECK_RANGE("a token id", ids[row], 0, num_outputs - 1);
  const auto unpack_row = backend->For(*weight).unpack_row;
  ForEachRow(backend->pool, count, depth, [&](int64_t row) {
    unpack_row(*weight, ids[row], out->typed_data() + row * depth);
  });
  return Error::Success();
}

Error HandleRmsNorm(Floats<2> x, Floats<1> weight, Ints<0> num_rows, float eps, Result<Floats<2>> out) {
  const int64_t size = x.dimensions()[1];
  if (!HasShape(weight, {size}) || out->dimensions()[1] != size) {
    return Error::InvalidArgument("rms_norm: the weight does not fit the input");
  }
  return MapRows(x, num_rows, *out, [&](const float* row, float* result) {
    backend->kernels.rms_norm(row, weight.typed_data(), eps, size, result);
  });
}

Error HandleLayerNorm(Floats<2> x, Floats<1> weight, Floats<1> bias, Ints<0> num_rows, float eps,
                      Result<Floats<2>> out) {
  const int64_t size = x.dimensions()[1];
  if (!HasShape(weight, {size}) || !HasShape(bias, {size}) || out->dimensions()[1] != size) {
    return Error::InvalidArgument("layer_norm: the weight or the bias does not fit the input");
  }
  return MapRows(x, num_rows, *out, [&](const float* row, float* result) {
    backend->kernels.layer_norm(row, weight.typed_data(), bias.typed_data(), eps, size, result);
  });
}

Error HandleSiluAndMul(Floats<2> x, Ints<0> num_rows, Result<Floats<2>> out) {
  const int64_t size = out->dimensions()[1];
  if (x.dimensions()[1] != 2 * size) return Error::InvalidArgument("silu_and_mul: the input's width is odd");
  return MapRows(x, num_rows, *out, [&](const float* row, float* result) {
    backend->kernels.silu_and_mul(row, row + size, size, result);
  });
}

// As for a matmul, a norm's weight or an addend with no elements is absent.
Error HandleAddLowRank(Floats<2> product, Floats<2> x, Floats<1> norm_weight, Floats<2> addend, AnyBuffer a,
                       AnyBuffer b, Ints<3> ranks, Ints<1> slots, Ints<0> num_rows, int64_t layer,
                       ffi::Span<const int64_t> widths, float norm_eps, bool gated, Result<Floats<2>> out) {
  const int64_t height = x.dimensions()[0], depth = x.dimensions()[1], width = product.dimensions()[1];
  const int64_t num_slots = ranks.dimensions()[0], num_layers = ranks.dimensions()[1], parts = widths.size();
  const int64_t rank = b.dimensions().size() == 4 ? b.dimensions()[2] : 1, out_width = out->dimensions()[1];
  const auto dtype = DtypeOf(a);
  const bool is_float = a.element_type() == ffi::F32 || a.element_type() == ffi::F16 || a.element_type() == ffi::BF16;
  if (!is_float || b.element_type() != a.element_type() || rank % kRankStep != 0 ||
      !HasShape(a, {num_slots, num_layers, parts, rank, depth}) ||
      !HasShape(b, {num_slots, num_layers, rank, width}) || ranks.dimensions()[2] != parts) {
    return Error::InvalidArgument("add_low_rank: the bank does not fit the layer");
  }
  const bool has_norm = norm_weight.element_count() > 0, has_addend = addend.element_count() > 0;
  if (!HasShape(product, {height, gated ? 2 * out_width : out_width}) || out->dimensions()[0] != height ||
      !HasShape(slots, {height}) || (has_norm && !HasShape(norm_weight, {depth})) ||
      (has_addend && !HasShape(addend, {height, out_width}))) {
    return Error::InvalidArgument("add_low_rank: the shapes of its rows do not fit together");
  }
  int64_t columns = 0;
  for (const int64_t part : widths) {
    TERCET_CHECK_RANGE("a part's width", part, 0, width);
    columns += part;
  }
  TERCET_CHECK_RANGE("the sum of the parts' widths", columns, width, width);
  TERCET_CHECK_RANGE("the layer", layer, 0, num_layers - 1);
  const int64_t count = *num_rows.typed_data();
  TERCET_CHECK_RANGE("num_rows", count, 0, height);
  for (int64_t row = 0; row < count; ++row) TERCET_CHECK_RANGE("a slot", slots.typed_data()[row], -1, num_slots - 1);
  const int32_t* own_ranks = ranks.typed_data() + layer * parts;
  for (int64_t i = 0; i < num_slots * parts; ++i) {
    TERCET_CHECK_RANGE("a rank", own_ranks[i / parts * num_layers * parts + i % parts], 0, rank);
  }
  const LowRankJob job{
      .a = static_cast<const char*>(a.untyped_data()) + layer * parts * rank * depth * SizeOf(*dtype),
      .b = static_cast<const char*>(b.untyped_data()) + layer * rank * width * SizeOf(*dtype),
      .ranks = own_ranks,
      .dtype = *dtype,
      .num_layers = num_layers,
      .num_parts = parts,
      .max_rank = rank,
      .depth = depth,
      .width = width,
      .widths = widths.begin(),
      .product = product.typed_data(),
      .x = x.typed_data(),
      .fusion = {.norm_weight = has_norm ? norm_weight.typed_data() : nullptr,
                 .norm_eps = norm_eps,
                 .is_gated = gated,
                 .addend = has_addend ? addend.typed_data() : nullptr},
      .out = out->typed_data(),
  };
  AddLowRank(*backend, job, slots.typed_data(), num_slots, count);
  return Error::Success();
}

Error CheckLayout(const AttentionJob& job, int64_t max_seqs, int64_t max_tokens, int64_t num_blocks) {
  TERCET_CHECK_RANGE("num_seqs", job.num_seqs, 0, max_seqs);
  for (int64_t seq = 0; seq < job.num_seqs; ++seq) {
    const int64_t start = job.query_starts[seq], end = job.query_starts[seq + 1];
    TERCET_CHECK_RANGE("an entry of query_starts", start, 0, max_tokens);
    TERCET_CHECK_RANGE("an entry of query_starts", end, start, max_tokens);
    TERCET_CHECK_RANGE("an entry of kv_lens", job.kv_lens[seq], end - start, job.table_width * kBlockSize);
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
  Floats<1> sinks;  // With no elements, there are none.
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
                      Ints<0> num_seqs, Floats<1> sinks, float scale, float soft_cap, int64_t window, bool paired,
                      Result<Floats<3>> out, Result<AnyBuffer> cache) {
  const AttentionCall call{query_starts, kv_lens, block_tables, num_seqs, sinks, scale, soft_cap, window, paired};
  return kAttend(inputs..., call, *out, *cache);
}

template <typename Binding>
auto BindAttention(Binding inputs) {
  return std::move(inputs).template Arg<AnyBuffer>()
      .template Arg<Ints<1>>().template Arg<Ints<1>>().template Arg<Ints<2>>().template Arg<Ints<0>>()
      .template Arg<Floats<1>>().template Attr<float>("scale").template Attr<float>("soft_cap")
      .template Attr<int64_t>("window").template Attr<bool>("paired")
      .template Ret<Floats<3>>().template Ret<AnyBuffer>();
}

// Follows a handler's other arguments with those of a `Packing`.
template <typename Binding>
auto BindPacking(Binding others) {
  return std::move(others).RemainingArgs().template Attr<int64_t>("code").template Attr<bool>("rounds_input")
      .template Attr<bool>("paired");
}

constexpr auto kHandlePlain = HandleAttention<AttendPlain, Floats<3>, Floats<3>, Floats<3>>;
constexpr auto kHandleRotary = HandleAttention<AttendRotary, Floats<3>, Floats<2>, Floats<2>>;
constexpr auto kHandleLatent = HandleAttention<AttendLatent, Floats<3>, Floats<2>>;

}  // namespace

#pragma GCC visibility push(default)

// Names separated by spaces, fastest first.
extern "C" const char* tercet_instruction_sets() {
  static const std::string names = [] {
    std::string joined;
    for (const InstructionSet& each : SupportedInstructionSets()) joined.append(each.name).append(" ");
    return joined;
  }();
  return names.c_str();
}

// Takes one of those names, and returns the width of its weight panels.
extern "C" int tercet_configure(const char* instruction_set, int num_threads, int prefetches_far) {
  for (const InstructionSet& each : SupportedInstructionSets()) {
    if (!backend && std::strcmp(each.name, instruction_set) == 0) {
      backend.emplace(
          Backend{*each.kernels, *each.integers, *new ThreadPool(num_threads), each.amx, prefetches_far != 0});
    }
  }
  return backend.value().kernels.panel_width;
}

extern "C" int tercet_multiplies_pairs() { return MultipliesPairs(backend.value().kernels); }
extern "C" int tercet_pairs_are_faster() { return PairsAreFaster(backend.value().kernels, backend->amx); }
extern "C" int tercet_far_prefetch_is_faster() { return FarPrefetchIsFaster(); }
extern "C" int tercet_has_amx() { return backend.value().amx != nullptr; }

extern "C" int64_t tercet_compact_bytes(int64_t num_panels, int64_t depth) {
  return CompactBytes(backend.value().kernels, num_panels, depth);
}

extern "C" void tercet_compact(const uint16_t* rows, int64_t num_panels, int64_t depth, int is_paired, void* out) {
  Compact(backend.value().kernels, rows, num_panels, depth, is_paired, out);
}

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_matmul, HandleMatmul, BindPacking(ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<AnyBuffer>().Arg<Ints<0>>().Arg<Floats<1>>().Arg<Floats<2>>())
    .Attr<float>("norm_eps").Attr<bool>("gated").Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_embed, HandleEmbed, BindPacking(ffi::Ffi::Bind()
    .Arg<AnyBuffer>().Arg<Ints<1>>()).Attr<int64_t>("num_outputs").Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_rms_norm, HandleRmsNorm, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Floats<1>>().Arg<Ints<0>>().Attr<float>("eps").Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_layer_norm, HandleLayerNorm, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Floats<1>>().Arg<Floats<1>>().Arg<Ints<0>>().Attr<float>("eps").Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_silu_and_mul, HandleSiluAndMul, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Ints<0>>().Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_add_low_rank, HandleAddLowRank, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<1>>().Arg<Floats<2>>().Arg<AnyBuffer>().Arg<AnyBuffer>()
    .Arg<Ints<3>>().Arg<Ints<1>>().Arg<Ints<0>>().Attr<int64_t>("layer").Attr<ffi::Span<const int64_t>>("widths")
    .Attr<float>("norm_eps").Attr<bool>("gated").Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_grouped_matmul, HandleGroupedMatmul, BindPacking(ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<AnyBuffer>().Arg<Ints<1>>().Arg<Ints<1>>()).Ret<Floats<2>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_paged_attention, kHandlePlain,
    BindAttention(ffi::Ffi::Bind().Arg<Floats<3>>().Arg<Floats<3>>().Arg<Floats<3>>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_rotary_attention, kHandleRotary,
    BindAttention(ffi::Ffi::Bind().Arg<Floats<3>>().Arg<Floats<2>>().Arg<Floats<2>>()));
XLA_FFI_DEFINE_HANDLER_SYMBOL(tercet_latent_attention, kHandleLatent,
    BindAttention(ffi::Ffi::Bind().Arg<Floats<3>>().Arg<Floats<2>>()));
// clang-format on

#pragma GCC visibility pop

}  // namespace tercet
