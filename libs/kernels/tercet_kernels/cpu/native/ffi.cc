// The library's set-up, and the XLA handlers of matmuls, norms and LoRA.
#include <algorithm>
#include <cstring>
#include <optional>
#include <string>
#include <unordered_map>

#include "handlers.h"
#include "instruction_sets.h"
#include "low_rank.h"
#include "operations.h"

namespace tercet {
namespace {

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

// A bias with no elements is absent too.
Error HandleBiasedMatmul(Floats<2> x, AnyBuffer panels, Ints<0> num_rows, Floats<1> norm_weight, Floats<1> bias,
                         Floats<2> addend, ffi::RemainingArgs groups, int64_t code, bool rounds_input, bool paired,
                         float norm_eps, int64_t gelu, Result<Floats<2>> out) {
  const int64_t depth = x.dimensions()[1], height = out->dimensions()[0], width = out->dimensions()[1];
  const auto weight = WeightOf(panels, {groups, code, rounds_input, paired}, width, depth);
  if (!weight) return Error::InvalidArgument("biased_matmul: the packed weight does not fit the input");
  const auto data_of = [](const auto& buffer) { return buffer.element_count() > 0 ? buffer.typed_data() : nullptr; };
  if ((data_of(norm_weight) && !HasShape(norm_weight, {depth})) || (data_of(bias) && !HasShape(bias, {width})) ||
      (data_of(addend) && !HasShape(addend, {height, width}))) {
    return Error::InvalidArgument("biased_matmul: the norm's weight, the bias or the addend has the wrong shape");
  }
  const int64_t count = *num_rows.typed_data();
  TERCET_CHECK_RANGE("num_rows", count, 0, std::min(x.dimensions()[0], height));
  TERCET_CHECK_RANGE("the form of GELU", gelu, int64_t(Gelu::kNone), int64_t(Gelu::kTanh));
  const Fusion fusion{.norm_weight = data_of(norm_weight),
                      .norm_eps = norm_eps,
                      .addend = data_of(addend),
                      .bias = data_of(bias),
                      .gelu = Gelu(gelu)};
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

// For each of the ids, the first index that has the same.
std::vector<int64_t> FirstOccurrences(const int32_t* ids, int64_t count) {
  std::unordered_map<int32_t, int64_t> seen;
  std::vector<int64_t> firsts(count);
  for (int64_t i = 0; i < count; ++i) firsts[i] = seen.try_emplace(ids[i], i).first->second;
  return firsts;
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
  // Unpacking a row reads its whole panel. So a repeated id, as of a position or of padding, is copied instead.
  const std::vector<int64_t> firsts = FirstOccurrences(ids, count);
  const auto unpack_row = backend->For(*weight).unpack_row;
  float* const rows = out->typed_data();
  ForEachRow(backend->pool, count, depth, [&](int64_t row) {
    if (firsts[row] == row) unpack_row(*weight, ids[row], rows + row * depth);
  });
  ForEachRow(backend->pool, count, depth, [&](int64_t row) {
    if (firsts[row] != row) std::copy_n(rows + firsts[row] * depth, depth, rows + row * depth);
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

// Follows a handler's other arguments with those of a `Packing`.
template <typename Binding>
auto BindPacking(Binding others) {
  return std::move(others).RemainingArgs().template Attr<int64_t>("code").template Attr<bool>("rounds_input")
      .template Attr<bool>("paired");
}

// clang-format off
TERCET_HANDLER(matmul, HandleMatmul, BindPacking(ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<AnyBuffer>().Arg<Ints<0>>().Arg<Floats<1>>().Arg<Floats<2>>())
    .Attr<float>("norm_eps").Attr<bool>("gated").Ret<Floats<2>>());
TERCET_HANDLER(biased_matmul, HandleBiasedMatmul, BindPacking(ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<AnyBuffer>().Arg<Ints<0>>().Arg<Floats<1>>().Arg<Floats<1>>().Arg<Floats<2>>())
    .Attr<float>("norm_eps").Attr<int64_t>("gelu").Ret<Floats<2>>());
TERCET_HANDLER(embed, HandleEmbed, BindPacking(ffi::Ffi::Bind()
    .Arg<AnyBuffer>().Arg<Ints<1>>()).Attr<int64_t>("num_outputs").Ret<Floats<2>>());
TERCET_HANDLER(rms_norm, HandleRmsNorm, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Floats<1>>().Arg<Ints<0>>().Attr<float>("eps").Ret<Floats<2>>());
TERCET_HANDLER(layer_norm, HandleLayerNorm, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Floats<1>>().Arg<Floats<1>>().Arg<Ints<0>>().Attr<float>("eps").Ret<Floats<2>>());
TERCET_HANDLER(silu_and_mul, HandleSiluAndMul, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Ints<0>>().Ret<Floats<2>>());
TERCET_HANDLER(add_low_rank, HandleAddLowRank, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<1>>().Arg<Floats<2>>().Arg<AnyBuffer>().Arg<AnyBuffer>()
    .Arg<Ints<3>>().Arg<Ints<1>>().Arg<Ints<0>>().Attr<int64_t>("layer").Attr<ffi::Span<const int64_t>>("widths")
    .Attr<float>("norm_eps").Attr<bool>("gated").Ret<Floats<2>>());
TERCET_HANDLER(grouped_matmul, HandleGroupedMatmul, BindPacking(ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<AnyBuffer>().Arg<Ints<1>>().Arg<Ints<1>>()).Ret<Floats<2>>());
// clang-format on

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

// The handlers, by index. The name past the last is null.
extern "C" const char* tercet_handler_name(size_t index) {
  return index < Handlers().size() ? Handlers()[index].name : nullptr;
}
extern "C" XLA_FFI_Handler* tercet_handler(size_t index) { return Handlers()[index].call; }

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

#pragma GCC visibility pop

}  // namespace tercet
