// The causal depthwise convolution, with channels last. The tensors begin with x, the taps, the bias and the segment
// ids. The taps are (size, channels) in f32, and row s multiplies the token s steps back. A number says whether SiLU
// follows.

struct Convolution {
  const Tensor &x, &taps, &bias, &segments;
  const bool has_silu;
  const Size length = x.shape[1], channels = x.shape[2], size = taps.shape[0];

  explicit Convolution(const Call& call)
      : x(call.tensors[0]),
        taps(call.tensors[1]),
        bias(call.tensors[2]),
        segments(call.tensors[3]),
        has_silu(call.numbers[0]) {}

  // How many tokens a tap joins to this one, itself included, going back (-1) or forward (1).
  Size reach(Size b, Size token, Size direction) const {
    Size limit = least(size, direction < 0 ? token + 1 : length - token), count = 1;
    if (!segments.data) return limit;
    while (count < limit &&
           *cell<int32_t>(segments, b, token + count * direction) == *cell<int32_t>(segments, b, token))
      count++;
    return count;
  }

  // Calls `visit(at, n, value, slope)` for each vector of a token's output.
  template <class Visit> INLINE void each_output(Size b, Size token, Visit visit) const {
    const Row input = row(x, b, token), weights = row(cell<float>(taps)), offsets = row(bias);
    const Size seen = reach(b, token, -1), token_stride = x.strides[1], tap_stride = taps.strides[0];
    const bool is_activated = has_silu;
    along(channels, [&](Size at, Size n) INLINED {
      Floats value = offsets ? offsets.get(at, n) : Floats{}, slope = splat(1);
      for (Size s = 0; s < seen; s++)
        value += input.get(at - s * token_stride, n) * weights.get(at + s * tap_stride, n);
      if (is_activated) value = activated(0, value, slope);
      visit(at, n, value, slope);
    });
  }
};

void short_convolution(const Call& call) {
  const Convolution c(call);
  by_rows(call, c.x.shape[0] * c.length, c.channels, [&](Size first, Size last) {
    for (Size i = first; i < last; i++) {
      const Row result = row(call.tensors[4], i / c.length, i % c.length);
      c.each_output(i / c.length, i % c.length,
                    [&](Size at, Size n, Floats value, Floats) INLINED { result.set(at, value, n); });
    }
  });
}

// `sums` is (tasks, size + 1, channels): each task's share of the gradients of the taps, and then of the bias.
void short_convolution_backward(const Call& call) {
  const Convolution c(call);
  const Tensor &dy = call.tensors[4], &dx = call.tensors[5], &sums = call.tensors[6];
  const Size tasks = call.numbers[1], tokens = c.x.shape[0] * c.length, width = padded(c.channels, W);
  in_parallel(call, tasks, [&](Size task) {
    // The gradients before the activation, of this token and of those after it that its taps reach, in a ring.
    Scratch ring(call, c.size * width);
    if (!ring) return;
    if (sums.data) clear(cell<float>(sums, task), (c.size + 1) * c.channels);
    const Size first = tokens * task / tasks, last = tokens * (task + 1) / tasks, size = c.size;
    for (Size i = least(tokens, last + size - 1); i-- > first;) {
      const Size b = i / c.length, token = i % c.length, slot = i % size;
      const Row d_output = row(dy, b, token), result = row(dx, b, token), weights = row(cell<float>(c.taps));
      float *slots = ring, *own = slots + slot * width;
      c.each_output(b, token, [&](Size at, Size n, Floats, Floats slope) INLINED {
        store(own + at, slope * d_output.get(at, n));
      });
      if (i >= last) continue;
      const Size reached = c.reach(b, token, 1), tap_stride = c.taps.strides[0];
      along(c.channels, [&](Size at, Size n) INLINED {
        Floats total = {};
        for (Size s = 0, later = slot; s < reached; s++, later = later + 1 < size ? later + 1 : 0)
          total += load(slots + later * width + at) * weights.get(at + s * tap_stride, n);
        result.set(at, total, n);
      });
      if (!sums.data) continue;
      auto accumulate = [&](Row total, auto factor) INLINED {
        along(c.channels,
              [&](Size at, Size n) INLINED { total.set(at, total.get(at, n) + load(own + at) * factor(at, n), n); });
      };
      accumulate(row(sums, task, size), [](Size, Size) INLINED { return splat(1); });
      for (Size s = 0, seen = c.reach(b, token, -1); s < seen; s++) {
        const Row input = row(c.x, b, token - s);
        accumulate(row(sums, task, s), [&](Size at, Size n) INLINED { return input.get(at, n); });
      }
    }
  });
}
