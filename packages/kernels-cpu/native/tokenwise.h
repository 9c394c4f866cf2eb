// Norms, rotary embeddings and gated activations. Each reads its inputs from memory once.

struct Normed {
  Row x;
  float mean = 0, inverse;

  INLINE Normed(Row x, Size width, const double* numbers) : x(x) {
    if (numbers[0]) mean = sum_along(width, [&](Size at, Size n) INLINED { return x.get(at, n); }) / width;
    float squares = sum_along(width, [&](Size at, Size n) INLINED { return centered(at, n) * centered(at, n); });
    inverse = 1 / sqrtf(squares / width + float(numbers[1]));
  }

  INLINE Floats centered(Size at, Size n) const {
    Floats value = x.get(at, n) - mean;
    return n == W ? value : lanes() < int32_t(n) ? value : Floats{};
  }

  INLINE Floats get(Size at, Size n) const { return centered(at, n) * inverse; }
};

// The numbers say whether the mean is subtracted, and give eps and what is added to the weight.
void norm(const Call& call) {
  const Tensor &x = call.tensors[0], &y = call.tensors[3];
  by_rows(call, x.shape[0], x.shape[1], [&](Size first, Size last) {
    const Row weight = row(call.tensors[1]), bias = row(call.tensors[2]);
    const Size width = x.shape[1];
    const float base = call.numbers[2];
    for (Size i = first; i < last; i++) {
      Normed normed(row(x, i), width, call.numbers);
      Row result = row(y, i);
      along(width, [&](Size at, Size n) INLINED {
        Floats value = weight ? normed.get(at, n) * (weight.get(at, n) + base) : normed.get(at, n);
        result.set(at, bias ? value + bias.get(at, n) : value, n);
      });
    }
  });
}

// `sums` is (tasks, 2, width): each task's share of the gradients of the weight and the bias.
void norm_backward(const Call& call) {
  const Tensor &x = call.tensors[0], &dy = call.tensors[2], &dx = call.tensors[3], &sums = call.tensors[4];
  Size tasks = call.numbers[3];
  in_parallel(call, tasks, [&](Size task) {
    const Row weight = row(call.tensors[1]);
    const Size width = x.shape[1];
    const float base = call.numbers[2];
    Row d_weight = row(sums, task, 0), d_bias = row(sums, task, 1);
    if (sums.data) clear(cell<float>(sums, task), 2 * width);
    for (Size i = x.shape[0] * task / tasks; i < x.shape[0] * (task + 1) / tasks; i++) {
      Normed normed(row(x, i), width, call.numbers);
      Row slope = row(dy, i), result = row(dx, i);
      auto scaled = [&](Size at, Size n)
                        INLINED { return weight ? slope.get(at, n) * (weight.get(at, n) + base) : slope.get(at, n); };
      float turn = sum_along(width, [&](Size at, Size n) INLINED { return scaled(at, n) * normed.get(at, n); }) / width;
      float shift = call.numbers[0] ? sum_along(width, scaled) / width : 0;
      if (d_weight)
        along(width, [&](Size at, Size n) INLINED {
          d_weight.set(at, d_weight.get(at, n) + slope.get(at, n) * normed.get(at, n), n);
          d_bias.set(at, d_bias.get(at, n) + slope.get(at, n), n);
        });
      along(width, [&](Size at, Size n) INLINED {
        result.set(at, (scaled(at, n) - shift - normed.get(at, n) * turn) * normed.inverse, n);
      });
    }
  });
}

// The numbers say whether pairs are neighbours, and give the sign of the angles: the backward pass turns back.
void rotary(const Call& call) {
  const Tensor &x = call.tensors[0], &cos = call.tensors[1], &sin = call.tensors[2], &y = call.tensors[3];
  Size pairs = cos.shape[2], width = x.shape[3], length = x.shape[1];
  float sign = call.numbers[1];
  by_rows(call, x.shape[0] * length, x.shape[2] * width, [=](Size first, Size last) {
    for (Size i = first; i < last; i++) {
      Size b = i / length, token = i % length;
      Row cosines = row(cos, b, token), sines = row(sin, b, token);
      for (Size h = 0; h < x.shape[2]; h++) {
        Row from = row(x, b, token, h), to = row(y, b, token, h);
        if (call.numbers[0])
          along(2 * pairs, [&](Size at, Size n) INLINED {
            Floats own = from.get(at, n), c = cosines.get(at / 2, n / 2), s = sines.get(at / 2, n / 2) * sign, turned;
            UNROLLED for (int j = 0; j < W; j++)
              turned[j] = own[j] * c[j / 2] + own[j ^ 1] * (j & 1 ? s[j / 2] : -s[j / 2]);
            to.set(at, turned, n);
          });
        else
          along(pairs, [&](Size at, Size n) INLINED {
            Floats a = from.get(at, n), other = from.get(pairs + at, n), c = cosines.get(at, n),
                   s = sines.get(at, n) * sign;
            to.set(at, a * c - other * s, n), to.set(pairs + at, other * c + a * s, n);
          });
        along(width - 2 * pairs,
              [&](Size at, Size n) INLINED { to.set(2 * pairs + at, from.get(2 * pairs + at, n), n); });
      }
    }
  });
}

// An activation is x times some share of 1. `kind` counts as meshwright.kernels.activations does.
INLINE Floats activated(int kind, Floats x, Floats& slope) {
  Floats share, growth = {};
  if (kind == 0) {
    share = sigmoid(x), growth = share * (1 - share);
  } else if (kind == 1) {  // Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7.
    Floats t = 1 / (1 + 0.3275911f * 0.70710678f * magnitude(x)), bell = exponential(-0.5f * x * x);
    Floats tail = 0.5f * bell * t *
                  (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    share = x < 0 ? tail : 1 - tail, growth = 0.39894228f * bell;
  } else if (kind == 2) {
    share = sigmoid(1.59576912f * x * (1 + 0.044715f * x * x));
    growth = share * (1 - share) * 1.59576912f * (1 + 3 * 0.044715f * x * x);
  } else {
    slope = x <= 0 ? Floats{} : splat(1);
    return x <= 0 ? Floats{} : x;
  }
  slope = share + x * growth;
  return x * share;
}

// With `dy`, it is the backward pass.
void gate(const Call& call) {
  const Tensor* t = call.tensors;
  int kind = call.numbers[0];
  by_rows(call, t[0].shape[0], t[0].shape[1], [=](Size first, Size last) {
    for (Size i = first; i < last; i++) {
      Row gate = row(t[0], i), up = row(t[1], i), dy = row(t[2], i), result = row(t[3], i), d_up = row(t[4], i);
      along(t[0].shape[1], [&](Size at, Size n) INLINED {
        Floats slope, value = activated(kind, gate.get(at, n), slope);
        if (!dy) return result.set(at, value * up.get(at, n), n);
        result.set(at, dy.get(at, n) * up.get(at, n) * slope, n), d_up.set(at, dy.get(at, n) * value, n);
      });
    }
  });
}
