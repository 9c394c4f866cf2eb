// The matmuls of linear layers that share an input, with their adapters. `Sum` is Int16Sum or Bf16Sum.

constexpr Size kMostRowsInATask = 1536, kFewestRowsInATask = 96;

// A task has a panel of one sum. Those panels that do not go round the threads evenly are split by rows, and each part
// packs its panel again.
template <class Sum> void compute_sums(const Call& call, const Sum* sums, Size count) {
  Size panels = 0, rows = count ? sums->result.count : 0;
  for (Size i = 0; i < count; i++) panels += parts(sums[i].result.width, Sum::kColumns);
  if (!panels || !rows) return;
  const Size height = padded(parts(rows, parts(rows, kMostRowsInATask)), kTileRows);
  const Size blocks = panels * parts(rows, height), left_over = blocks % call.threads, whole = blocks - left_over;
  const Size wanted = left_over && call.threads % left_over == 0 ? call.threads / left_over : call.threads;
  const Size each = padded(most(parts(height, wanted), kFewestRowsInATask), kTileRows), pieces = parts(height, each);
  in_parallel(call, whole + left_over * pieces, [&](Size task) {
    const bool is_split = task >= whole;
    const Size block = is_split ? whole + (task - whole) / pieces : task, top = block / panels * height;
    const Size first = is_split ? top + (task - whole) % pieces * each : top;
    const Size last = least(least(rows, top + height), is_split ? first + each : rows);
    const Sum* sum = sums;
    Size panel = block % panels;
    for (; panel * Sum::kColumns >= sum->result.width; sum++) panel -= parts(sum->result.width, Sum::kColumns);
    if (first < last) sum->compute(call, panel * Sum::kColumns, first, last);
  });
}

// Its tensors are x, each layer's weight, A and B, each layer's output, and all adapters' x A^T side by side. Its
// numbers count the layers, and give each one's weight and then each one's scale. A layer may lack A and B.
template <class Sum> void linear_forward(const Call& call) {
  using Left = typename Sum::Left;
  constexpr Size kLayer = Weight::kTensors + 2;
  const Size count = call.numbers[0];
  const Tensor &x = call.tensors[0], *outputs = call.tensors + 1 + count * kLayer, &low = outputs[count];
  const double* scales = call.numbers + 1 + count * Weight::kNumbers;
  const Size rows = x.shape[0], width = x.shape[1];
  auto adapter = [&](Size i) { return call.tensors + 1 + i * kLayer + Weight::kTensors; };
  auto rank = [&](Size i) { return adapter(i)->data ? adapter(i)->shape[0] : 0; };

  Rows low_parts[kMostLayers];
  Size floats = Left::floats(whole(x));
  for (Size i = 0, column = 0; i < count; column += rank(i++)) {
    low_parts[i] = rank(i) ? part(low, 0, rows, column, rank(i)) : Rows{{}, 0, rows, 0};
    floats += Left::floats(low_parts[i]);
  }
  Scratch memory(call, floats);
  if (!memory) return;
  Left input(call, whole(x), memory), lows[kMostLayers];
  Weight weights[kMostLayers][2];
  typename Sum::Term terms[kMostLayers][2];
  Sum sums[kMostLayers];

  for (Size i = 0; i < count; i++) {
    weights[i][0] = Weight(*adapter(i));
    terms[i][0] = {&input, weights[i], false, 1};
    sums[i] = {low_parts[i], terms[i], 1};
  }
  compute_sums(call, sums, count);
  if (call.out_of_memory) return;

  float* unused = memory + Left::floats(whole(x));
  for (Size i = 0; i < count; unused += Left::floats(low_parts[i++])) {
    if (rank(i)) lows[i] = Left(call, low_parts[i], unused);
    weights[i][0] = Weight(call.tensors + 1 + i * kLayer, call.numbers + 1 + i * Weight::kNumbers, width);
    weights[i][1] = Weight(adapter(i)[1]);
    terms[i][1] = {lows + i, weights[i] + 1, false, float(scales[i])};
    sums[i] = {whole(outputs[i]), terms[i], 2};
  }
  compute_sums(call, sums, count);
}

// Its tensors are each layer's dy and weight, and dx. Its numbers count the layers, and give each one's weight.
template <class Sum> void linear_backward(const Call& call) {
  using Left = typename Sum::Left;
  constexpr Size kLayer = 1 + Weight::kTensors;
  const Size count = call.numbers[0];
  const Tensor& dx = call.tensors[count * kLayer];
  auto dy = [&](Size i) { return whole(call.tensors[i * kLayer]); };

  Size floats = 0;
  for (Size i = 0; i < count; i++) floats += Left::floats(dy(i));
  Scratch memory(call, floats);
  if (!memory) return;
  Left slopes[kMostLayers];
  Weight weights[kMostLayers];
  typename Sum::Term terms[kMostLayers];
  float* unused = memory;
  for (Size i = 0; i < count; unused += Left::floats(dy(i++))) {
    slopes[i] = Left(call, dy(i), unused);
    weights[i] = Weight(call.tensors + i * kLayer + 1, call.numbers + 1 + i * Weight::kNumbers, dx.shape[1]);
    terms[i] = {slopes + i, weights + i, true, 1};
  }
  Sum sum = {whole(dx), terms, count};
  compute_sums(call, &sum, 1);
}

void fused_linear(const Call& call) {
#if PAIRS
  if (call.tensors->dtype == kBf16) return linear_forward<Bf16Sum>(call);
#endif
  linear_forward<Int16Sum>(call);
}

void fused_linear_backward(const Call& call) {
#if PAIRS
  if (call.tensors->dtype == kBf16) return linear_backward<Bf16Sum>(call);
#endif
  linear_backward<Int16Sum>(call);
}

#if PAIRS
// Its tensors are dy and x in bf16, and dy^T x. dy is transposed first, and x then stands for a weight.
void weight_gradient(const Call& call) {
  const Tensor &dy = call.tensors[0], &x = call.tensors[1];
  constexpr Size kTokens = 2 * W, kOutputs = 4 * W;
  const Size tokens = dy.shape[0], outputs = dy.shape[1], stride = parts(tokens, kTokens) * W + W;
  Scratch transposed(call, padded(outputs, W) * stride), memory(call, parts(outputs, 4));
  if (call.out_of_memory) return;
  by_rows(
      call, outputs, tokens,
      [&](Size first, Size last) {
        alignas(64) float pairs[W * kOutputs];
        for (Size token = 0; token < tokens; token += kTokens)
          for (Size at = first; at < last; at += kOutputs) {
            const Size size = padded(least(kOutputs, last - at), W);
            part(dy, token, kTokens, at, kOutputs).pack_across<true>(pairs, kTokens);
            transpose(pairs, size, transposed + at * stride + token / 2, stride, W, size);
          }
      },
      kOutputs);
  Bf16Rows left(call, {{reinterpret_cast<char*>(transposed.data), true}, 2 * stride, outputs, padded(tokens, 2)},
                memory);
  left.width = tokens;
  Weight right(x);
  Bf16Term term = {&left, &right, true, 1};
  Bf16Sum sum = {whole(call.tensors[2]), &term, 1};
  compute_sums(call, &sum, 1);
}
#endif
