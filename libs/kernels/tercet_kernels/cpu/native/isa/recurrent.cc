// The kernels of recurrent layers. It is compiled once for each instruction set (build_hook.py).
#include "../recurrent.h"

#include "convolution.h"
#include "gates.h"
#include "scan.h"

namespace tercet {

const RecurrentKernels TERCET_TABLE = {.convolve = Convolve, .scan = ScanHead, .gated_norm = GatedNorm};

}  // namespace tercet
