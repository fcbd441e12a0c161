#include "../epilogue.h"

#include "gelu.h"

namespace tercet {
namespace {

void Apply(const Fusion& fusion, int64_t row, int64_t width, const float* x, float* out) {
  for (int64_t column = 0; column < width; column += kLanes) {
    const int64_t index = row * width + column, left = width - column;
    Vec value[] = {LoadUpTo(x + index, left)};
    if (fusion.bias) *value += LoadUpTo(fusion.bias + column, left);
    ApplyGelu(fusion.gelu, value);
    if (fusion.addend) *value += LoadUpTo(fusion.addend + index, left);
    StoreUpTo(out + index, *value, left);
  }
}

}  // namespace

const EpilogueKernels TERCET_TABLE = {.apply = Apply};

}  // namespace tercet
