// The C interface, the choice of instruction set, and the threads. It is compiled for any processor.
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#ifdef __x86_64__
#include <cpuid.h>
#endif

#include "call.h"

extern const Kernel portable_kernels[], avx2_kernels[], avx512_kernels[], avx512_bf16_kernels[];

namespace {

// In the order of INSTRUCTION_SETS in library.py.
enum Set { kPortable, kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx };

#if defined(__x86_64__) && !defined(EMULATED)
// Linux lets a process use the tile registers only once it has asked.
bool may_use_amx() {
  unsigned a, b, c, d;
  const unsigned tiles_and_bf16 = 1u << 24 | 1u << 22;
  if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || (d & tiles_and_bf16) != tiles_and_bf16) return false;
#ifdef __linux__
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

// A bit for each set. Older compilers have no name for the features that are read from CPUID here.
unsigned find_sets() {
#define HAS(feature) bool(__builtin_cpu_supports(feature))
  __builtin_cpu_init();
  unsigned a, b, c, d;
  bool avx2 = HAS("avx2") && HAS("fma"), avx2_vnni = avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
  bool avx512 = HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl");
  bool vnni = avx512 && HAS("avx512vnni"), bf16 = vnni && HAS("avx512bf16");
  return 1 << kPortable | avx2 << kAvx2 | avx2_vnni << kAvx2Vnni | avx512 << kAvx512 | vnni << kAvx512Vnni |
         bf16 << kAvx512Bf16 | (bf16 && may_use_amx()) << kAmx;
}
#elif defined(EMULATED)
unsigned find_sets() { return ~0u; }
#else
unsigned find_sets() { return 1 << kPortable; }
#endif

const unsigned sets_at_hand = find_sets();

// Null if this processor lacks the set.
const Kernel* kernels_of(int64_t set) {
  if (!(sets_at_hand >> set & 1)) return nullptr;
#if defined(__x86_64__) || defined(EMULATED)
  if (set >= kAvx512Bf16) return avx512_bf16_kernels;
  if (set >= kAvx512) return avx512_kernels;
  if (set >= kAvx2) return avx2_kernels;
#endif
  return portable_kernels;
}

// A helper that starts late finds no task left, and perhaps no caller. The last thread to leave frees this.
struct Job {
  void (*task)(const void*, int64_t);
  const void* data;
  int64_t count, next, done, users;
};

int64_t add(int64_t* counter, int64_t amount) { return __atomic_fetch_add(counter, amount, __ATOMIC_ACQ_REL); }

void leave(Job* job) {
  if (add(&job->users, -1) == 1) free(job);
}

void work(void* shared) {
  Job* job = static_cast<Job*>(shared);
  for (int64_t i; (i = add(&job->next, 1)) < job->count; add(&job->done, 1)) job->task(job->data, i);
  leave(job);
}

// The pool is GOMP_parallel of the OpenMP that PyTorch has loaded, so these are its threads.
void share_with_openmp(const Call& call, void (*)(void*), void* shared, int64_t threads) {
  // A team may be smaller than was asked for, and has ended when this returns, so each member counts itself.
  auto join = [](void* job) { add(&static_cast<Job*>(job)->users, 1), work(job); };
  reinterpret_cast<void (*)(void (*)(void*), void*, unsigned, unsigned)>(call.pool)(join, shared, threads, 0);
  add(&static_cast<Job*>(shared)->users, -threads);
}

void share_with_new_threads(const Call&, void (*)(void*), void* job, int64_t threads) {
  for (pthread_t thread; --threads;) {
    if (pthread_create(&thread, nullptr, [](void* job) -> void* { return work(job), nullptr; }, job)) work(job);
    else pthread_detach(thread);
  }
  work(job);
}

}  // namespace

void run_tasks(const Call& call, int64_t count, void (*task)(const void*, int64_t), const void* data) {
  int64_t threads = count < call.threads ? count : call.threads;
  Job* job = threads > 1 ? static_cast<Job*>(malloc(sizeof(Job))) : nullptr;
  if (!job) {
    for (int64_t i = 0; i < count; i++) task(data, i);
    return;
  }
  *job = {task, data, count, 0, 0, threads + 1};
  call.share(call, work, job, threads);
  while (__atomic_load_n(&job->done, __ATOMIC_ACQUIRE) < count) sched_yield();
  leave(job);
}

const char* run_kernel(int64_t set, const char* name, int64_t size, Call& call) {
  const Kernel* kernel = kernels_of(set);
  if (!kernel) return "this processor lacks the instructions that the program was compiled for";
  while (kernel->name && (strncmp(kernel->name, name, size) || kernel->name[size])) kernel++;
  if (!kernel->name) return "the library is of another version. Install meshwright-kernels-cpu again";
  call.has_vnni = set == kAvx2Vnni || set >= kAvx512Vnni, call.has_amx = set == kAmx;
  kernel->run(call);
  return call.out_of_memory ? "out of memory" : nullptr;
}

#pragma GCC visibility push(default)

extern "C" int meshwright_has(int set) { return kernels_of(set) != nullptr; }

extern "C" const char* meshwright_run(int set, const char* name, const Tensor* tensors, const double* numbers,
                                      int threads, void* openmp) {
  Call call = {tensors, numbers, threads, openmp ? share_with_openmp : share_with_new_threads, openmp};
  return run_kernel(set, name, strlen(name), call);
}
