// Lets a group of kernels have a table and a unit of its own.
//
// build_hook.py compiles each isa/NAME.cc once for every instruction set. The unit defines `const Table TERCET_TABLE`.
#pragma once

#include "kernels.h"

#if defined(__x86_64__)
#define TERCET_TABLE_IN_USE(name, kernels) \
  (&kernels == &kernels_avx512 ? name##_avx512 : &kernels == &kernels_avx2 ? name##_avx2 : name##_portable)
#elif defined(__aarch64__)
#define TERCET_TABLE_IN_USE(name, kernels) (&kernels == &kernels_neon ? name##_neon : name##_portable)
#else
#define TERCET_TABLE_IN_USE(name, kernels) name##_portable
#endif

// Declares the builds of isa/`name`.cc, and `Table::InUse(kernels)`, which picks that of the same instruction set.
// The table declares `static const Table& InUse(const Kernels&)`.
#define TERCET_DECLARE_TABLES(Table, name)                                     \
  extern const Table name##_avx512, name##_avx2, name##_neon, name##_portable; \
  inline const Table& Table::InUse([[maybe_unused]] const Kernels& kernels) { return TERCET_TABLE_IN_USE(name, kernels); }
