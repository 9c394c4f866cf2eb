// Small matrix products, of operands that are packed in words. A word holds one f32, or with `Paired` two bf16 that
// are neighbours along the summed axis. Sums are always f32.

template <bool Paired> INLINE Floats multiply_add(Floats sums, Words a, Words b) {
  if (!Paired) return sums + (Floats)a * (Floats)b;
#ifdef __AVX512BF16__
  return (Floats)_mm512_dpbf16_ps((__m512)sums, (__m512bh)a, (__m512bh)b);
#else
  return sums + (Floats)(a << 16) * (Floats)(b << 16) + (Floats)(a & 0xffff0000) * (Floats)(b & 0xffff0000);
#endif
}

INLINE Floats paired(Floats first, Floats second) {
  return (Floats)(((Words)first + 0x8000) >> 16 | (((Words)second + 0x8000) & 0xffff0000));
}

template <bool Paired> INLINE Size words(Size values) { return Paired ? parts(values, 2) : values; }

// c[i, j] is, or gains, the sum over k of a[i * a_row + k * a_depth] * b[k * b_row + j].
struct Product {
  const float* a;
  Size a_row, a_depth;
  const float* b;
  Size b_row;
  float* c;
  Size c_row, depth;
  bool adds;
};

// Fetches nothing, for operands that are in the cache.
struct NoPrefetch {
  INLINE void advance(Size) {}
};

// Fetches as many bytes as `a` has, spread evenly over a product of so many columns.
struct Prefetch {
  const char* at;
  Size columns;

  INLINE void advance(Size sums) {
    __builtin_prefetch(at, 0, 2);
    at += 4 * sums / columns;
  }
};

template <bool Paired, int Rows, int Vectors, class Ahead>
INLINE void product_tile(const Product& p, Size i, Size j, Ahead& ahead) {
  const float *a = p.a + i * p.a_row, *b = p.b + j;
  float* c = p.c + i * p.c_row + j;
  const Size a_row = p.a_row, a_depth = p.a_depth, b_row = p.b_row, c_row = p.c_row;
  Floats sums[Rows][Vectors] = {};
  auto each_sum = [&](auto visit) INLINED {
    float* at = c;
    UNROLLED for (int r = 0; r < Rows; r++, at += c_row) {
      asm("" : "+r"(at));  // GCC would else keep every sum's address on the stack, which a shallow product feels.
      UNROLLED for (int v = 0; v < Vectors; v++)
        visit(sums[r][v], at + v * W);
    }
  };
  if (p.adds) each_sum([](Floats& x, float* at) INLINED { x = load(at); });
  Size left = p.depth;
  do {
    Words right[Vectors];
    UNROLLED for (int v = 0; v < Vectors; v++)
      right[v] = load<Words>(b + v * W);
    UNROLLED for (int r = 0; r < Rows; r++) {
      Words each = Words{} + load<uint32_t>(a + r * a_row);
      UNROLLED for (int v = 0; v < Vectors; v++)
        sums[r][v] = multiply_add<Paired>(sums[r][v], each, right[v]);
    }
    a += a_depth, b += b_row;
    ahead.advance(Rows * Vectors * W);
  } while (--left);
  each_sum([](Floats& x, float* at) INLINED { store(at, x); });
}

// `columns` is a multiple of W. The tiles fill the registers: 32 with AVX-512, and else at least 16.
template <bool Paired, int Vectors = W == 16 ? 4 : 2, class Ahead = NoPrefetch>
__attribute__((noinline)) void product(const Product& p, Size rows, Size columns, Size j = 0, Ahead ahead = {}) {
  constexpr int Rows = Vectors * 4 < W || Vectors == 1 ? 12 : 6;
  for (; j + Vectors * W <= columns; j += Vectors * W) {
    Size i = 0;
    // Two tiles of 4 rows are faster than one of 6 and two of one.
    const Size tall = Rows == 6 && rows % 6 == 2 ? rows - 8 : rows;
    for (; i + Rows <= tall; i += Rows) product_tile<Paired, Rows, Vectors>(p, i, j, ahead);
    for (; i + 4 <= rows; i += 4) product_tile<Paired, 4, Vectors>(p, i, j, ahead);
    for (; i < rows; i++) product_tile<Paired, 1, Vectors>(p, i, j, ahead);
  }
  if constexpr (Vectors > 1)
    if (j < columns) product<Paired, Vectors / 2>(p, rows, columns, j, ahead);
}

// Of words. Both sizes are multiples of 4.
void transpose(const float* from, Size from_row, float* to, Size to_row, Size rows, Size columns) {
  typedef uint32_t Four __attribute__((vector_size(16)));
  auto low = [](Four a, Four b) INLINED { return Four{a[0], b[0], a[1], b[1]}; };
  auto high = [](Four a, Four b) INLINED { return Four{a[2], b[2], a[3], b[3]}; };
  for (Size i = 0; i < rows; i += 4)
    for (Size j = 0; j < columns; j += 4) {
      Four x[4];
      UNROLLED for (int r = 0; r < 4; r++)
        x[r] = load<Four>(from + (i + r) * from_row + j);
      Four a = low(x[0], x[2]), b = low(x[1], x[3]), c = high(x[0], x[2]), d = high(x[1], x[3]);
      Four y[] = {low(a, b), high(a, b), low(c, d), high(c, d)};
      UNROLLED for (int r = 0; r < 4; r++)
        store(to + (j + r) * to_row + i, y[r]);
    }
}

// Rows of `width` values, of which there are `count`. They are packed as `height` rows, with zeros to fill up.
struct Rows {
  Row first;
  Size stride, count, width;

  INLINE Floats get(Size i, Size at) const {
    return i < count ? first.get(i * stride + at, least<Size>(W, width - at)) : Floats{};
  }

  INLINE void prefetch(Size i) const {
    Size bytes = first.is_bf16 ? 2 : 4;
    for (Size at = 0; i < count && at < width * bytes; at += 64)
      __builtin_prefetch(first.data + i * stride * bytes + at);
  }

  // So many values of a row are bf16 in whole vectors, and are packed as they are.
  INLINE Size ready(Size i) const { return first.is_bf16 && i < count ? width - width % W : 0; }

  // A processor does not see by itself that the next rows will follow.
  INLINE Halves halves(Size i, Size at) const {
    __builtin_prefetch(first.data + 2 * ((i + 8) * stride + at));
    return load<Halves>(first.data + 2 * (i * stride + at));
  }

  // For a product that sums along each row.
  template <bool Paired> void pack_along(float* to, Size height) const {
    const Rows own = *this;
    const Row result = {reinterpret_cast<char*>(to), Paired};
    for (Size i = 0, size = padded(width, W); i < height; i++) {
      Size at = 0;
      for (Size end = Paired ? own.ready(i) : 0; at < end; at += W)
        store(result.data + 2 * (i * size + at), own.halves(i, at));
      for (; at < size; at += W) result.set(i * size + at, own.get(i, at));
    }
  }

  // For one that sums across rows. Unless they are paired, that is the same.
  template <bool Paired> void pack_across(float* to, Size height) const {
    if (!Paired) return pack_along<false>(to, height);
    const Rows own = *this;
    for (Size i = 0, size = padded(width, W); i < height; i += 2, to += size) {
      Size at = 0;
      for (Size end = own.ready(i + 1); at < end; at += W)
        store(to + at, (Words)widened(own.halves(i, at)) >> 16 | (Words)widened(own.halves(i + 1, at)));
      for (; at < size; at += W) store(to + at, paired(own.get(i, at), own.get(i + 1, at)));
    }
  }
};

INLINE Rows part(const Tensor& x, Size first, Size count, Size start, Size width) {
  Row corner = row(x, first);
  corner.data += start * (corner.is_bf16 ? 2 : 4);
  return {corner, x.strides[0], least(count, x.shape[0] - first), least(width, x.shape[1] - start)};
}

INLINE Rows whole(const Tensor& x) { return part(x, 0, x.shape[0], 0, x.shape[1]); }
