// What follows a matmul in a layer with biases, as encoders and vision towers have.
#pragma once

#include "kernel_tables.h"

namespace tercet {

enum class Gelu { kNone, kExact, kTanh };  // As cpu/encoder_ops.py numbers them.

// The result is gelu(x + bias) + addend. Each part may be absent.
struct Epilogue {
  const float* bias;  // [width]
  Gelu gelu;
  const float* addend;  // [rows, width]
};

// Some rows and columns of an array that is `width` wide.
struct Patch {
  int64_t width, first_row, end_row, first_column, end_column;
};

struct EpilogueKernels {
  // `out` may be `x`.
  void (*apply)(const Epilogue& epilogue, const Patch& patch, const float* x, float* out);

  static const EpilogueKernels& InUse(const Kernels& kernels);
};

TERCET_DECLARE_TABLES(EpilogueKernels, epilogue)

}  // namespace tercet
