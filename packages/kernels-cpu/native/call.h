// What a kernel is given, whichever framework calls it.
#pragma once

#include <stdint.h>

// The values are those of XLA's data types.
enum Dtype : int64_t { kBf16 = 16 };

// An absent one has no data. Strides count elements, and are 0 along an axis of size 1, which so broadcasts.
struct Tensor {
  char* data;
  int64_t dtype, shape[4], strides[4];
};

struct Call {
  const Tensor* tensors;  // The inputs, and then the outputs.
  const double* numbers;
  int64_t threads;
  // Runs `work(job)` on up to `threads` threads, this one among them. It need not wait for the others.
  void (*share)(const Call& call, void (*work)(void*), void* job, int64_t threads);
  void* pool;
  // What the instruction set has beyond its build of the kernels.
  bool has_vnni, has_amx;
  mutable bool out_of_memory;
};

struct Kernel {
  const char* name;
  void (*run)(const Call&);
};

// Calls `task(data, i)` for each i below `count`, on any of the threads, and waits for all.
void run_tasks(const Call& call, int64_t count, void (*task)(const void*, int64_t), const void* data);

// Null, or what went wrong.
const char* run_kernel(int64_t instruction_set, const char* name, int64_t name_size, Call& call);
