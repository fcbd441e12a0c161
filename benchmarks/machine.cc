// Prints how many bytes a second this machine reads, and how many float32 operations it does, on all cores.
// Usage: machine THREADS BYTES. Compile it for the processor at hand, with contraction on.
#include <sched.h>
#include <sys/mman.h>

#include <algorithm>
#include <barrier>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16, kChains = 24;
#elif defined(__AVX__)
constexpr int kLanes = 8, kChains = 12;
#else
constexpr int kLanes = 4, kChains = 16;
#endif
using Vec = float __attribute__((vector_size(4 * kLanes)));

constexpr int kPasses = 40;
constexpr long kFmaRounds = 4'000'000;
volatile float sink, one = 1;

template <int kCount>
void Consume(const Vec (&sums)[kCount]) {
  Vec total = {};
  for (const Vec& sum : sums) total += sum;
  for (int lane = 0; lane < kLanes; ++lane) sink = total[lane];
}

// Processors differ in how many streams, and how much prefetching, get the most from memory.
template <int kStreams, int kAheadBytes>
void Read(const Vec* data, size_t count) {
  constexpr int kRun = 128 / sizeof(Vec);
  Vec sums[kStreams * kRun] = {};
  const size_t length = count / kStreams;
  for (size_t i = 0; i + kRun <= length; i += kRun) {
#pragma GCC unroll 64
    for (int j = 0; j < kStreams * kRun; ++j) {
      const Vec* next = data + j / kRun * length + i + j % kRun;
      if (kAheadBytes && j * sizeof(Vec) % 64 == 0) __builtin_prefetch(next + kAheadBytes / sizeof(Vec));
      sums[j] += *next;
    }
  }
  Consume(sums);
}

void MultiplyAndAdd() {
  const Vec factor = Vec{} + one / 2, term = Vec{} + one;
  Vec sums[kChains];
  for (int j = 0; j < kChains; ++j) sums[j] = term * float(j);
  for (long round = 0; round < kFmaRounds; ++round) {
#pragma GCC unroll 24
    for (int j = 0; j < kChains; ++j) sums[j] = sums[j] * factor + term;
  }
  Consume(sums);
}

// The median seconds of a pass in which every thread, on a core of its own, runs work(thread).
template <typename Work>
double Time(int num_threads, Work work) {
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  std::vector<std::chrono::steady_clock::time_point> marks;
  std::barrier meeting(num_threads, [&]() noexcept { marks.push_back(std::chrono::steady_clock::now()); });
  std::vector<std::jthread> threads;
  for (int thread = 0, core = 0; thread < num_threads; ++thread, ++core) {
    while (!CPU_ISSET(core, &allowed)) ++core;
    threads.emplace_back([&, thread, core] {
      cpu_set_t own{};
      CPU_SET(core, &own);
      sched_setaffinity(0, sizeof own, &own);
      for (int pass = 0; pass <= kPasses; ++pass) {
        meeting.arrive_and_wait();
        if (pass < kPasses) work(thread);
      }
    });
  }
  threads.clear();
  std::vector<double> seconds;
  for (int pass = 0; pass < kPasses; ++pass) {
    seconds.push_back(std::chrono::duration<double>(marks[pass + 1] - marks[pass]).count());
  }
  std::sort(seconds.begin(), seconds.end());
  return seconds[kPasses / 2];
}

}  // namespace

int main(int, char** argv) {
  const int num_threads = std::atoi(argv[1]);
  const size_t share = std::atol(argv[2]) / sizeof(Vec) / num_threads, size = share * sizeof(Vec) * num_threads;
  void* memory = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) return std::perror("mmap"), 1;
  madvise(memory, size, MADV_HUGEPAGE);
  std::memset(memory, 0x3c, size);

  double read_seconds = 1e9;
  for (auto read : {Read<1, 0>, Read<1, 4096>, Read<2, 0>, Read<2, 2048>, Read<4, 0>, Read<4, 1024>}) {
    const auto work = [&](int thread) { read(static_cast<Vec*>(memory) + thread * share, share); };
    read_seconds = std::min(read_seconds, Time(num_threads, work));
  }
  const double fma_seconds = Time(num_threads, [](int) { MultiplyAndAdd(); });
  std::printf("%.0f %.0f\n", size / read_seconds, 2.0 * kLanes * kChains * kFmaRounds * num_threads / fma_seconds);
}
