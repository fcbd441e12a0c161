// Biases, GELU and residual sums. Each number is computed alone, so its bits do not depend on the patch.
#include "../epilogue.h"

#include "math.h"

namespace tercet {
namespace {

// Both forms of GELU are x p(x), where p(-x) = 1 - p(x). That is max(x, 0) - |x| p(-|x|), which needs no division.
// These polynomials are fitted to log2 p(-t) for t up to kFitEnd, and give GELU within 2e-7.
constexpr float kFitEnd = 6;
constexpr float kExactFit[] = {2.50341727e-5f, -6.99163938e-4f, 7.85380043e-3f, -5.30703142e-2f,
                               -0.459014058f,  -1.15112889f,    -0.999999523f};
constexpr float kTanhFit[] = {-2.47644493e-5f, 4.13334637e-4f, -2.27658753e-3f, 3.29826958e-3f, 4.51526046e-3f,
                              -4.99022268e-2f, -0.459597141f,  -1.15107155f,    -1.00000048f};

template <size_t kTerms>
TERCET_INLINE Vec GeluByFit(Vec x, const float (&fit)[kTerms]) {
  const Vec size = Vec(Words(x) & 0x7fffffff), t = size < kFitEnd ? size : Splat(kFitEnd);
  Vec series = Splat(fit[0]);
  TERCET_UNROLL for (size_t i = 1; i < kTerms; ++i) series = Fma(series, t, Splat(fit[i]));
  return Fma(-t, Exp2OfNegative(series), Max(Vec{}, x));
}

template <typename Activation>
void ApplyWith(Epilogue epilogue, Patch patch, const float* x, float* out, Activation activation) {
  for (int64_t row = patch.first_row; row < patch.end_row; ++row) {
    for (int64_t column = patch.first_column; column < patch.end_column; column += kLanes) {
      const int64_t index = row * patch.width + column, left = patch.end_column - column;
      Vec value = LoadUpTo(x + index, left);
      if (epilogue.bias) value += LoadUpTo(epilogue.bias + column, left);
      value = activation(value);
      if (epilogue.addend) value += LoadUpTo(epilogue.addend + index, left);
      StoreUpTo(out + index, value, left);
    }
  }
}

void Apply(const Epilogue& epilogue, const Patch& patch, const float* x, float* out) {
  switch (epilogue.gelu) {
    case Gelu::kNone:
      return ApplyWith(epilogue, patch, x, out, [](Vec value) { return value; });
    case Gelu::kExact:
      return ApplyWith(epilogue, patch, x, out, [](Vec value) { return GeluByFit(value, kExactFit); });
    case Gelu::kTanh:
      return ApplyWith(epilogue, patch, x, out, [](Vec value) { return GeluByFit(value, kTanhFit); });
  }
}

}  // namespace

const EpilogueKernels TERCET_TABLE = {.apply = Apply};

}  // namespace tercet
