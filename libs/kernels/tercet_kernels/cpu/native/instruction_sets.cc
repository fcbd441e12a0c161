#include "instruction_sets.h"

#if defined(__x86_64__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif

namespace tercet {

#if defined(__x86_64__)
namespace {

// Linux 5.16 and later let a process use AMX once it has asked to.
bool MayUseAmx() {
  constexpr unsigned kBfloat16AndTiles = 1 << 22 | 1 << 24;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (edx & kBfloat16AndTiles) == kBfloat16AndTiles &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

}  // namespace
#elif defined(__aarch64__)
// Bits of AT_HWCAP2. The headers of Linux before 5.6 lack them.
constexpr unsigned long kHasI8mm = 1 << 13, kHasBfloat16 = 1 << 14;
#endif

std::vector<InstructionSet> SupportedInstructionSets() {
  std::vector<InstructionSet> supported;
#if defined(__x86_64__)
  // Older versions of Clang know neither of these by name.
  unsigned eax, ebx, ecx, edx;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  const bool has_avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & bit_AVXVNNI);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c) {
    if (__builtin_cpu_supports("avx512bw")) {
      if (__builtin_cpu_supports("avx512vnni")) {
        if (MultipliesPairs(kernels_avx512) && MayUseAmx()) {
          supported.push_back({"avx512-amx", &kernels_avx512, &integers_avx512_dot, &kernels_amx});
        }
        supported.push_back({"avx512-vnni", &kernels_avx512, &integers_avx512_dot});
      }
      supported.push_back({"avx512", &kernels_avx512, &integers_avx512});
    }
    if (has_avx_vnni) supported.push_back({"avx2-vnni", &kernels_avx2, &integers_avx2_dot});
    supported.push_back({"avx2", &kernels_avx2, &integers_avx2});
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) {
    if (getauxval(AT_HWCAP2) & kHasI8mm) supported.push_back({"neon-i8mm", &kernels_neon, &integers_neon_i8mm});
    supported.push_back({"neon-dotprod", &kernels_neon, &integers_neon_dot});
  }
  supported.push_back({"neon", &kernels_neon, &integers_neon});
#endif
  supported.push_back({"portable", &kernels_portable, &integers_portable});
  return supported;
}

// On AMD's Zen 5, the processor's own prefetching falls behind as soon as there is arithmetic between the reads.
bool FarPrefetchIsFaster() {
#if defined(__x86_64__)
  constexpr unsigned kZen5Family = 26;
  unsigned eax, ebx, ecx, edx;
  return __builtin_cpu_is("amd") && __get_cpuid(1, &eax, &ebx, &ecx, &edx) &&
         (eax >> 8 & 0xf) + (eax >> 20 & 0xff) >= kZen5Family;
#else
  return false;
#endif
}

#if defined(__x86_64__)

bool MultipliesPairs(const Kernels& kernels) {
  return &kernels == &kernels_avx512 && __builtin_cpu_supports("avx512bf16");
}

// AMD's Zen 4 multiplies pairs at twice the rate of float32. Without AMX, Intel's processors are slower with them.
bool PairsAreFaster(const Kernels& kernels, bool has_amx) {
  return MultipliesPairs(kernels) && (has_amx || __builtin_cpu_is("amd"));
}

#elif defined(__aarch64__)

bool MultipliesPairs(const Kernels& kernels) {
  return &kernels == &kernels_neon && (getauxval(AT_HWCAP2) & kHasBfloat16);
}

// BFDOT has been neither timed nor measured for perplexity, and it rounds otherwise than x86-64 does.
bool PairsAreFaster(const Kernels&, bool) { return false; }

#else

bool MultipliesPairs(const Kernels&) { return false; }
bool PairsAreFaster(const Kernels&, bool) { return false; }

#endif

}  // namespace tercet
