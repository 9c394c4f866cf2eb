// The gradients of low-rank adapters. Their products are too narrow for a library to pack, so this reads a block of
// each wide matrix once, and does all that it has to with it inside the cache.

constexpr Size kTokens = PAIRS ? 96 : 48, kFeatures = 256;

// Some rows of `result` are those of `base`, if there is one, plus `low` by `matrix`. Both are packed.
template <bool Paired> void add_product(const Call& call, const float* low, Size depth, const float* matrix,
                                        const Tensor& base, const Tensor& result, Size first, Size count) {
  constexpr Size kRows = Paired ? 48 : 12;  // Vectors take 6 or 12 rows at a time, and tiles 16.
  alignas(64) float tile[kRows * kFeatures];
  const Size width = result.shape[1], size = padded(width, W);
  for (Size i = 0; i < count; i += kRows)
    for (Size start = 0; start < width; start += kFeatures) {
      Size rows = least(kRows, count - i);
      product_with_tiles<Paired>(call, {low + i * depth, depth, 1, matrix + start, size, tile, kFeatures, depth, false},
                                 rows, least(kFeatures, size - start));
      for (Size r = 0; r < rows; r++) {
        const Row from = row(base, first + i + r), to = row(result, first + i + r);
        along(least(kFeatures, width - start), [&](Size at, Size n) INLINED {
          if (from.is_bf16) __builtin_prefetch(from.data + 2 * (start + at + kFeatures));
          Floats term = load(tile + r * kFeatures + at);
          to.set(start + at, from ? from.get(start + at, n) + term : term, n);
        });
      }
    }
}

// Its tensors are low, x, dx, each adapter's dy, A and B, the new dx, and each adapter's gradients of A and B. Its
// numbers count the adapters, and give their scales. Each thread sums the gradients of its own tokens.
template <bool Paired> struct Adapters {
  struct Layer {
    const Tensor *dy, *a, *b, *d_a, *d_b;
    float scale;
    // Where its ranks begin in `low`, and with each adapter's filled up to vectors; and where its B does among all.
    Size column, place, rank, offset;
  } layers[8];

  const Call& call;
  const Tensor &low = call.tensors[0], &x = call.tensors[1];
  Size count = call.numbers[0], width = padded(x.shape[1], W), ranks = 0, ups = 0;

  explicit Adapters(const Call& call) : call(call) {
    for (Size i = 0, column = 0; i < count; column += layers[i++].a->shape[0]) {
      const Tensor *given = call.tensors + 3 + 3 * i, *found = call.tensors + 4 + 3 * count + 2 * i;
      Size rank = padded(given[1].shape[0], W);
      layers[i] = {given, given + 1, given + 2, found, found + 1, float(call.numbers[1 + i]), column, ranks, rank, ups};
      ranks += rank, ups += padded(given[2].shape[0], W) * rank;
    }
  }

  // The Bs and then the As lie alike in `packed`, in words, and in each thread's `sums`.
  void run() const {
    Size size = ups + ranks * width, blocks = parts(x.shape[0], kTokens), tasks = least(blocks, call.threads);
    Scratch packed(call, words<Paired>(size)), sums(call, tasks * size);
    if (call.out_of_memory) return;
    in_parallel(call, 2 * count, [&](Size i) {
      const Layer& it = layers[i / 2];
      if (i % 2) whole(*it.a).template pack_across<Paired>(packed + words<Paired>(ups + it.place * width), it.rank);
      else whole(*it.b).template pack_across<Paired>(packed + words<Paired>(it.offset), padded(it.b->shape[0], W));
    });
    in_parallel(call, tasks, [&](Size task) {
      Scratch memory(call, kTokens * (3 * ranks + 2 * kFeatures));
      if (!memory) return;
      clear(sums + task * size, size);
      for (Size i = x.shape[0] * task / tasks, end = x.shape[0] * (task + 1) / tasks; i < end; i += kTokens)
        block(i, least(kTokens, end - i), packed, sums + task * size, memory);
    });
    in_parallel(call, 2 * count, [&](Size i) {
      const Layer& it = layers[i / 2];
      const Tensor& to = i % 2 ? *it.d_a : *it.d_b;
      const float* from = sums + (i % 2 ? ups + it.place * width : it.offset);
      for (Size r = 0, stride = padded(to.shape[1], W); r < to.shape[0]; r++)
        along(to.shape[1], [&](Size at, Size n) INLINED {
          Floats total = {};
          for (Size task = 0; task < tasks; task++) total += load(from + task * size + r * stride + at);
          row(to, r).set(at, i % 2 ? total : total * it.scale, n);
        });
    });
  }

  void block(Size first, Size tokens, const float* packed, float* sums, float* memory) const {
    float *d_low = memory, *narrow = d_low + kTokens * ranks, *spare = narrow + kTokens * ranks;
    float *wide = spare + kTokens * ranks, *across = Paired ? wide + kTokens * kFeatures : wide;
    const Size height = padded(tokens, 2), depth = words<Paired>(height);
    for (const Layer* it = layers; it < layers + count; it++) {
      part(low, first, tokens, it->column, it->a->shape[0]).template pack_across<Paired>(narrow, height);
      for (Size start = 0; start < it->b->shape[0]; start += kFeatures) {
        Rows dy = part(*it->dy, first, tokens, start, kFeatures);
        Size size = padded(dy.width, W), each = words<Paired>(size), at = it->offset + start * it->rank;
        dy.pack_along<Paired>(wide, height);
        if (Paired) dy.pack_across<true>(across, height);
        product_with_tiles<Paired>(
            call, {wide, each, 1, packed + words<Paired>(at), it->rank, d_low + it->place, ranks, each, start > 0},
            tokens, it->rank);
        product_with_tiles<Paired>(call, {across, 1, size, narrow, it->rank, sums + at, it->rank, depth, true}, size,
                                   it->rank);
      }
      for (Size i = 0; i < tokens; i++)
        for (float *at = d_low + i * ranks + it->place, *end = at + it->rank; at < end; at += W)
          store(at, load(at) * it->scale);
    }
    Rows slopes = {row(d_low), ranks, tokens, ranks};
    slopes.pack_along<Paired>(spare, tokens), slopes.pack_across<Paired>(narrow, height);
    add_product<Paired>(call, spare, words<Paired>(ranks), packed + words<Paired>(ups), call.tensors[2],
                        call.tensors[3 + 3 * count], first, tokens);
    for (Size start = 0; start < width; start += kFeatures) {
      Size size = least(kFeatures, width - start);
      part(x, first, tokens, start, kFeatures).template pack_across<Paired>(wide, height);
      product_with_tiles<Paired>(call, {narrow, 1, ranks, wide, size, sums + ups + start, width, depth, true}, ranks,
                                 size);
    }
  }
};

void adapter_gradients(const Call& call) {
  PAIRS&& call.tensors[0].dtype == kBf16 ? Adapters<PAIRS>(call).run() : Adapters<false>(call).run();
}
