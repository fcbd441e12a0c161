// GELU, in both of its forms. Each number is computed alone.
#pragma once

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

// The vectors go through each step together, so that no multiply-add waits for the one before it.
template <size_t kCount, size_t kTerms>
TERCET_INLINE void GeluByFit(Vec (&x)[kCount], const float (&fit)[kTerms]) {
  Vec t[kCount], series[kCount];
  TERCET_UNROLL for (size_t i = 0; i < kCount; ++i) {
    const Vec size = Vec(Words(x[i]) & 0x7fffffff);
    t[i] = size < kFitEnd ? size : Splat(kFitEnd), series[i] = Splat(fit[0]);
  }
  TERCET_UNROLL for (size_t term = 1; term < kTerms; ++term) {
    TERCET_UNROLL for (size_t i = 0; i < kCount; ++i) series[i] = Fma(series[i], t[i], Splat(fit[term]));
  }
  TERCET_UNROLL for (size_t i = 0; i < kCount; ++i) x[i] = Fma(-t[i], Exp2OfNegative(series[i]), Max(Vec{}, x[i]));
}

template <size_t kCount>
TERCET_INLINE void ApplyGelu(Gelu form, Vec (&x)[kCount]) {
  if (form == Gelu::kExact) GeluByFit(x, kExactFit);
  if (form == Gelu::kTanh) GeluByFit(x, kTanhFit);
}

}  // namespace
}  // namespace tercet
