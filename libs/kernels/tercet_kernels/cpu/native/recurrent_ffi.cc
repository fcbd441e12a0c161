// The XLA handlers of recurrent layers. A state is used through its result, which XLA has aliased to the argument.
#include "handlers.h"
#include "recurrent.h"

namespace tercet {
namespace {

// An array, and the first of the columns that are wanted.
struct Projection {
  Floats<2> array;
  int64_t start;

  bool Has(int64_t num_tokens, int64_t width) const {
    return array.dimensions()[0] == num_tokens && start >= 0 && start + width <= array.dimensions()[1];
  }
  Columns columns() const { return {array.typed_data() + start, array.dimensions()[1]}; }
};

struct Blocks {
  Ints<1> query_starts, read, write;

  StateLayout layout() const {
    return {read.dimensions()[0], query_starts.typed_data(), read.typed_data(), write.typed_data()};
  }
};

Error CheckBlocks(const Blocks& blocks, int64_t num_tokens, int64_t num_blocks) {
  const StateLayout layout = blocks.layout();
  if (!HasShape(blocks.query_starts, {layout.num_seqs + 1}) || !HasShape(blocks.write, {num_tokens})) {
    return Error::InvalidArgument("a recurrent layer: the layout's arrays do not fit together");
  }
  for (int64_t seq = 0; seq < layout.num_seqs; ++seq) {
    const int64_t start = layout.query_starts[seq], end = layout.query_starts[seq + 1];
    TERCET_CHECK_RANGE("an entry of query_starts", start, 0, num_tokens);
    TERCET_CHECK_RANGE("an entry of query_starts", end, start, num_tokens);
    TERCET_CHECK_RANGE("a block to read", layout.read[seq], kNoBlock, num_blocks - 1);
    for (int64_t token = start; token < end; ++token) {
      TERCET_CHECK_RANGE("a block to write", layout.write[token], kNoBlock, num_blocks - 1);
    }
  }
  return Error::Success();
}

// A bias with no elements is absent, and so are both gates unless `gated`.
Error HandleCausalConv(Floats<3>, Ints<1> query_starts, Ints<1> read, Ints<1> write, Floats<2> x, Floats<2> input_gate,
                       Floats<2> output_gate, Floats<2> weight, Floats<1> bias, ffi::Span<const int64_t> starts,
                       bool gated, bool silu, Result<Floats<2>> out, Result<Floats<3>> states) {
  const int64_t tokens = out->dimensions()[0], channels = out->dimensions()[1];
  const int64_t num_blocks = states->dimensions()[0], kernel_size = states->dimensions()[1] + 1;
  const bool has_bias = bias.element_count() > 0;
  if (!HasShape(weight, {kernel_size, channels}) || (has_bias && !HasShape(bias, {channels})) ||
      states->dimensions()[2] != channels) {
    return Error::InvalidArgument("causal_conv: the weight, the bias or the state does not fit the input");
  }
  TERCET_CHECK_RANGE("the number of starts", starts.size(), 3, 3);
  const Projection input{x, starts[0]}, before{input_gate, starts[1]}, after{output_gate, starts[2]};
  if (!input.Has(tokens, channels) || (gated && !(before.Has(tokens, channels) && after.Has(tokens, channels)))) {
    return Error::InvalidArgument("causal_conv: the input or a gate lacks its columns");
  }
  const Blocks blocks{query_starts, read, write};
  if (Error error = CheckBlocks(blocks, tokens, num_blocks); error.failure()) return error;
  const ConvJob job{
      .x = input.columns(),
      .input_gate = gated ? before.columns() : Columns{},
      .output_gate = gated ? after.columns() : Columns{},
      .weight = weight.typed_data(),
      .bias = has_bias ? bias.typed_data() : nullptr,
      .kernel_size = kernel_size,
      .channels = channels,
      .applies_silu = silu,
      .states = states->typed_data(),
      .layout = blocks.layout(),
      .out = out->typed_data(),
  };
  CausalConv(*backend, job);
  return Error::Success();
}

// What both rules are told. `mixed` is the convolution's output, which has the queries, keys and values.
struct ScanCall {
  Blocks blocks;
  Floats<2> mixed;
  Projection time_steps;
  Floats<1> a_log, dt_bias;
  Floats<2> out;
  Floats<4> states;
};

// Completes a job that has what is particular to its rule.
Error RunScan(ScanJob job, const ScanCall& call) {
  const auto sizes = call.states.dimensions();
  const int64_t tokens = call.mixed.dimensions()[0], width = call.mixed.dimensions()[1];
  const int64_t heads = sizes[1], key_dim = sizes[2], value_dim = sizes[3], values_width = heads * value_dim;
  const int64_t key_heads = key_dim > 0 ? (width - values_width) / (2 * key_dim) : 0, keys_width = key_heads * key_dim;
  if (key_heads < 1 || values_width < 1 || heads % key_heads != 0 || width != 2 * keys_width + values_width ||
      !HasShape(call.out, {tokens, values_width})) {
    return Error::InvalidArgument("a scan: the channels do not divide into the state's heads");
  }
  const int64_t num_steps = call.dt_bias.dimensions()[0];
  const bool is_delta = job.rule == Rule::kDelta;
  job.decays_by_row = is_delta && num_steps == heads * key_dim;
  if (!HasShape(call.a_log, {heads}) || !(num_steps == heads || job.decays_by_row) ||
      !call.time_steps.Has(tokens, num_steps)) {
    return Error::InvalidArgument("a scan: the decays do not fit the state's heads");
  }
  if (Error error = CheckBlocks(call.blocks, tokens, sizes[0]); error.failure()) return error;
  const Columns mixed{call.mixed.typed_data(), width};
  job.num_heads = heads;
  job.num_key_heads = key_heads;
  job.key_dim = key_dim;
  job.value_dim = value_dim;
  job.queries = mixed.From(is_delta ? 0 : values_width + keys_width);
  job.keys = mixed.From(is_delta ? keys_width : values_width);
  job.values = mixed.From(is_delta ? 2 * keys_width : 0);
  job.time_steps = call.time_steps.columns();
  job.a_log = call.a_log.typed_data();
  job.dt_bias = call.dt_bias.typed_data();
  job.states = call.states.typed_data();
  job.layout = call.blocks.layout();
  job.out = call.out.typed_data();
  Scan(*backend, job);
  return Error::Success();
}

Error HandleDeltaRule(Floats<4>, Ints<1> query_starts, Ints<1> read, Ints<1> write, Floats<2> qkv, Floats<2> a,
                      Floats<1> a_log, Floats<1> dt_bias, int64_t a_start, Floats<2> b, int64_t b_start,
                      float beta_scale, Result<Floats<2>> out, Result<Floats<4>> states) {
  const Projection betas{b, b_start};
  if (!betas.Has(qkv.dimensions()[0], states->dimensions()[1])) {
    return Error::InvalidArgument("gated_delta_rule: b does not fit the state's heads");
  }
  const ScanJob job{.rule = Rule::kDelta,
                    .max_time_step = __builtin_inff(),
                    .betas = betas.columns(),
                    .beta_scale = beta_scale};
  return RunScan(job, {{query_starts, read, write}, qkv, {a, a_start}, a_log, dt_bias, *out, *states});
}

Error HandleMamba2(Floats<4>, Ints<1> query_starts, Ints<1> read, Ints<1> write, Floats<2> xbc, Floats<2> dt,
                   Floats<1> a_log, Floats<1> dt_bias, int64_t dt_start, Floats<1> skips, float dt_min, float dt_max,
                   Result<Floats<2>> out, Result<Floats<4>> states) {
  if (!HasShape(skips, {states->dimensions()[1]})) {
    return Error::InvalidArgument("mamba2_scan: the skips do not fit the state's heads");
  }
  const ScanJob job{.rule = Rule::kMamba2, .min_time_step = dt_min, .max_time_step = dt_max, .skips = skips.typed_data()};
  return RunScan(job, {{query_starts, read, write}, xbc, {dt, dt_start}, a_log, dt_bias, *out, *states});
}

Error HandleGatedNorm(Floats<2> x, Floats<2> gate, Floats<1> weight, Ints<0> num_rows, int64_t gate_start,
                      int64_t group_size, bool norm_before_gate, bool sigmoid, float eps, Result<Floats<2>> out) {
  const int64_t tokens = x.dimensions()[0], width = x.dimensions()[1], count = *num_rows.typed_data();
  const Projection opening{gate, gate_start};
  const bool shares_weight = HasShape(weight, {group_size});
  if (group_size < 1 || width % group_size != 0 || !(shares_weight || HasShape(weight, {width})) ||
      !opening.Has(tokens, width) || !HasShape(*out, {tokens, width})) {
    return Error::InvalidArgument("gated_rms_norm: the groups, the weight or the gate does not fit the input");
  }
  TERCET_CHECK_RANGE("num_rows", count, 0, tokens);
  const GatedNormJob job{
      .x = x.typed_data(),
      .gate = opening.columns(),
      .weight = weight.typed_data(),
      .width = width,
      .group_size = group_size,
      .shares_weight = shares_weight,
      .norms_before_gate = norm_before_gate,
      .gates_by_sigmoid = sigmoid,
      .eps = eps,
      .out = out->typed_data(),
  };
  const auto gated_norm = RecurrentKernels::InUse(backend->kernels).gated_norm;
  ForEachRow(backend->pool, count, width, [&](int64_t token) { gated_norm(job, token); });
  return Error::Success();
}

// The first arguments of a kernel that has a state: the state, and the `Blocks`.
template <size_t kRank>
auto BindState() {
  return ffi::Ffi::Bind().Arg<Floats<kRank>>().template Arg<Ints<1>>().template Arg<Ints<1>>().template Arg<Ints<1>>();
}

auto BindScan() {
  return BindState<4>().Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<1>>().Arg<Floats<1>>().Attr<int64_t>("dt_start");
}

// clang-format off
TERCET_HANDLER(causal_conv, HandleCausalConv, BindState<3>()
    .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<1>>()
    .Attr<ffi::Span<const int64_t>>("starts").Attr<bool>("gated").Attr<bool>("silu").Ret<Floats<2>>().Ret<Floats<3>>());
TERCET_HANDLER(delta_rule_scan, HandleDeltaRule, BindScan()
    .Arg<Floats<2>>().Attr<int64_t>("b_start").Attr<float>("beta_scale").Ret<Floats<2>>().Ret<Floats<4>>());
TERCET_HANDLER(mamba2_scan, HandleMamba2, BindScan()
    .Arg<Floats<1>>().Attr<float>("dt_min").Attr<float>("dt_max").Ret<Floats<2>>().Ret<Floats<4>>());
TERCET_HANDLER(gated_rms_norm, HandleGatedNorm, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Floats<2>>().Arg<Floats<1>>().Arg<Ints<0>>().Attr<int64_t>("gate_start")
    .Attr<int64_t>("group_size").Attr<bool>("norm_before_gate").Attr<bool>("sigmoid").Attr<float>("eps")
    .Ret<Floats<2>>());
// clang-format on

}  // namespace
}  // namespace tercet
