// The XLA handlers of attention without a cache, and of GELU.
#include "encoder_attention.h"
#include "handlers.h"
#include "instruction_sets.h"

namespace tercet {
namespace {

// A window of zero is none.
Error HandleEncoderAttention(Floats<2> qkv, Ints<1> starts, float scale, int64_t window, bool paired,
                             Result<Floats<3>> out) {
  const int64_t tokens = out->dimensions()[0], heads = out->dimensions()[1], head_dim = out->dimensions()[2];
  const int64_t kv_heads = head_dim > 0 ? (qkv.dimensions()[1] / head_dim - heads) / 2 : 0;
  if (kv_heads < 1 || heads % kv_heads != 0 || !HasShape(qkv, {tokens, (heads + 2 * kv_heads) * head_dim})) {
    return Error::InvalidArgument("encoder_attention: the shapes of q, k and v do not fit together");
  }
  if (paired && !(head_dim % 2 == 0 && MultipliesPairs(backend->kernels))) {
    return Error::InvalidArgument("encoder_attention: these heads cannot be paired");
  }
  TERCET_CHECK_RANGE("the window", window, 0, INT32_MAX);
  TERCET_CHECK_RANGE("the number of starts", starts.element_count(), 1, INT32_MAX);
  const std::span<const int32_t> bounds(starts.typed_data(), starts.element_count());
  for (size_t i = 0; i < bounds.size(); ++i) {
    TERCET_CHECK_RANGE("an entry of starts", bounds[i], i ? bounds[i - 1] : 0, i ? tokens : 0);
  }
  EncoderAttention(*backend, {qkv.typed_data(), out->typed_data(), heads, kv_heads, head_dim, scale,
                              window ? window : INT32_MAX, paired, bounds});
  return Error::Success();
}

Error HandleGelu(Floats<2> x, Ints<0> num_rows, int64_t gelu, Result<Floats<2>> out) {
  const int64_t height = x.dimensions()[0], width = x.dimensions()[1], count = *num_rows.typed_data();
  if (!HasShape(*out, {height, width})) return Error::InvalidArgument("gelu: the output does not fit the input");
  TERCET_CHECK_RANGE("num_rows", count, 0, height);
  TERCET_CHECK_RANGE("the form of GELU", gelu, int64_t(Gelu::kExact), int64_t(Gelu::kTanh));
  ApplyToRows(*backend, {.gelu = Gelu(gelu)}, x.typed_data(), count, width, out->typed_data());
  return Error::Success();
}

// clang-format off
TERCET_HANDLER(encoder_attention, HandleEncoderAttention, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Ints<1>>().Attr<float>("scale").Attr<int64_t>("window").Attr<bool>("paired")
    .Ret<Floats<3>>());
TERCET_HANDLER(gelu, HandleGelu, ffi::Ffi::Bind()
    .Arg<Floats<2>>().Arg<Ints<0>>().Attr<int64_t>("gelu").Ret<Floats<2>>());
// clang-format on

}  // namespace
}  // namespace tercet
