// Work for several threads, and its memory.

template <class Task> void in_parallel(const Call& call, Size count, const Task& task) {
  run_tasks(call, count, [](const void* data, Size i) { (*static_cast<const Task*>(data))(i); }, &task);
}

// Calls `task(first, last)` for runs of rows that are each worth waking a thread for, and long, so that
// the processor reads ahead.
template <class Task> void by_rows(const Call& call, Size rows, Size width, const Task& task, Size multiple = 1) {
  Size each = padded(most(parts(1 << 15, most<Size>(width, 1)), rows / (8 * call.threads)), multiple);
  in_parallel(call, parts(rows, each), [&](Size i) { task(i * each, least(rows, (i + 1) * each)); });
}

// Floats that last as long as it does. If there is no room it is false, and the call fails.
struct Scratch {
  void* block;
  float* data;

  // It aligns by itself: glibc cannot give a freed block of posix_memalign's to the next request of that size.
  Scratch(const Call& call, Size count)
      : block(malloc(4 * count + 64)), data(reinterpret_cast<float*>(block ? (uintptr_t(block) + 64) & ~63ull : 0)) {
    if (!block) call.out_of_memory = true;
  }
  Scratch(const Scratch&) = delete;
  ~Scratch() { free(block); }
  operator float*() const { return data; }
};

INLINE void clear(float* x, Size count) { memset(x, 0, 4 * count); }
