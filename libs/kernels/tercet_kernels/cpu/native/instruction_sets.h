// Which of the compiled kernels this processor runs.
#pragma once

#include <vector>

#include "kernels.h"

namespace tercet {

struct InstructionSet {
  const char* name;  // As TERCET_CPU_ISA spells it.
  const Kernels* kernels;
  const IntegerKernels* integers;
  const AmxKernels* amx = nullptr;
};

// Fastest first.
std::vector<InstructionSet> SupportedInstructionSets();

// Whether these kernels can multiply paired weights on this processor.
bool MultipliesPairs(const Kernels& kernels);
// Whether that is also faster than float32. It goes by the kind of processor and never by a timing, since it changes
// the results, and so must be the same at every start.
bool PairsAreFaster(const Kernels& kernels, bool has_amx);

// Whether matmuls are faster on this processor with MatmulJob's `prefetches_far`.
bool FarPrefetchIsFaster();

}  // namespace tercet
