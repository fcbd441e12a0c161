// A Fusion's bias, GELU and addend as a pass of their own, with the bits that they have within a matmul.
#pragma once

#include "kernel_tables.h"

namespace tercet {

struct EpilogueKernels {
  void (*apply)(const Fusion& fusion, int64_t row, int64_t width, const float* x, float* out);

  static const EpilogueKernels& InUse(const Kernels& kernels);
};

TERCET_DECLARE_TABLES(EpilogueKernels, epilogue)

}  // namespace tercet
