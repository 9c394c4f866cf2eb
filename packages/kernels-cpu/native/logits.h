constexpr int32_t kIgnored = -(1 << 30);

// The cross-entropy of a tile of logits, which is a part of the vocabulary. The result may overwrite the products.
//
// Forward, `found` gets each token's peak, its total of exp(logit - peak), and three things of its target: the logit,
// that term times the slope in the product, and the slope. `result`, if there is one, gets the other terms times their
// slopes. Backward, `given` has each token's log-sum-exp, its gradient and that of the target's logit, and `result`
// gets the gradient of the products. A token whose target is kIgnored gets zeros.
void logits(const Call& call) {
  const Tensor* t = call.tensors;
  const Tensor &products = t[0], &targets = t[2], &given = t[3], &found = t[5];
  Row bias = row(t[1]);
  Size width = products.shape[1];
  float scale = call.numbers[0], softcap = call.numbers[1];
  by_rows(call, products.shape[0], width, [=](Size first, Size last) {
    for (Size i = first; i < last; i++) {
      Row x = row(products, i), result = row(t[4], i);
      if (*cell<int32_t>(targets, i) == kIgnored) {
        const float nothing[5] = {-3e38f};
        if (result) along(width, [&](Size at, Size n) INLINED { result.set(at, Floats{}, n); });
        if (found.data) memcpy(cell<float>(found, i), nothing, sizeof nothing);
        continue;
      }
      Floats slope, total = {}, top = splat(-INFINITY);
      auto logit = [&](Size at, Size n) INLINED {
        Floats value = (bias ? x.get(at, n) + bias.get(at, n) : x.get(at, n)) * scale;
        slope = cap_softly(value, softcap) * scale;
        return n == W ? value : lanes() < int32_t(n) ? value : splat(-INFINITY);
      };
      Size target = *cell<int32_t>(targets, i);
      bool is_here = target >= 0 && target < width;
      float picked = is_here ? logit(target, 1)[0] : 0, target_slope = is_here ? slope[0] : 0;
      const float* own = given.data ? cell<float>(given, i) : nullptr;
      if (!own) along(width, [&](Size at, Size n) INLINED { top = most(logit(at, n), top); });
      float peak = own ? own[0] : most(largest(top), -3e38f), factor = own ? own[1] : 1;
      along(width, [&](Size at, Size n) INLINED {
        Floats term = exponential(logit(at, n) - peak);
        total += term;
        if (result) result.set(at, term * slope * factor, n);
      });
      float term = is_here ? exponential(splat(picked - peak))[0] : 0;
      if (is_here && result) result.set(target, splat(own ? (term * factor + own[2]) * target_slope : 0), 1);
      float all[] = {peak, sum(total), picked, term * target_slope, target_slope};
      if (!own) memcpy(cell<float>(found, i), all, sizeof all);
    }
  });
}
