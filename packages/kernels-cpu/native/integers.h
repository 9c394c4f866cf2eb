// Matmuls in 16-bit integers, of which a processor without bf16 multiplies twice as many in a cycle as of f32.
//
// The summed axis is cut into runs. Each row's run, on either side, is scaled to a 2-norm of at most kNorm, and
// rounded. By the Cauchy-Schwarz inequality no sum can then leave an int32, so a tile stays in its registers for a
// whole run. A result is off by about 2e-4 of a typical one. It does not depend on the other rows, or on the threads.

constexpr Size kRun = 576;
constexpr float kNorm = 46300;  // Under 2^15.5 by more than rounding can add.
// A tile has these rows, and the columns of one strip. A task has a panel of strips.
constexpr Size kTileRows = W == 16 ? 12 : W == 8 ? 6 : 4, kStrip = 2 * W, kPanel = W == 16 ? 64 : 32;
// So many runs of a panel are packed at a time, and stay in the second cache.
constexpr Size kPackedRuns = 4;

// A word holds two values that are W apart on the summed axis, which takes no shuffle.
INLINE Size int16_words(Size values) { return padded(values, 2 * W) / 2; }

INLINE Words int16_pairs(Floats first, Floats second) {
  return ((Words)(first + kRounder) & 0xffff) | (Words)(second + kRounder) << 16;
}

// The factors that make integers of values with this largest magnitude. They are found in two passes, since the
// squares of the values themselves could leave f32's range. NaN and infinity make the step NaN.
struct Int16Scale {
  Floats inverse_peak, squares = splat(0x1p-60f);

  explicit Int16Scale(Floats peak) : inverse_peak(peak < 0x1p-100f ? Floats{} : 1 / peak) {}

  INLINE void add(Floats x) { x *= inverse_peak, squares += x * x; }

  // What the largest magnitude becomes.
  static INLINE float top(float squares) { return least(32767.f, kNorm / sqrtf(squares)); }
};

// Rounds one run of a row, which has zeros up to a multiple of 2 W. Returns the value of one step.
INLINE float round_along(const float* x, Size words, float* to) {
  Floats peaks[2] = {};
  for (Size at = 0; at < 2 * words; at += 2 * W) {
    UNROLLED for (int i = 0; i < 2; i++)
      peaks[i] = most(magnitude(load(x + at + i * W)), peaks[i]);
  }
  float peak = largest(most(peaks[0], peaks[1]));
  Int16Scale even(splat(peak)), odd = even;
  for (Size at = 0; at < 2 * words; at += 2 * W) even.add(load(x + at)), odd.add(load(x + at + W));
  float top = Int16Scale::top(sum(even.squares + odd.squares));
  Floats factor = even.inverse_peak * top;
  for (Size at = 0; at < words; at += W)
    store(to + at, int16_pairs(load(x + 2 * at) * factor, load(x + 2 * at + W) * factor));
  return peak / top;
}

// The same for W columns of a panel, into those of a strip.
INLINE Floats round_across(const float* x, Size words, float* to) {
  Floats peaks[2] = {};
  for (Size i = 0; i < 2 * words; i += 2) {
    UNROLLED for (int j = 0; j < 2; j++)
      peaks[j] = most(magnitude(load(x + (i + j) * kPanel)), peaks[j]);
  }
  Floats peak = most(peaks[0], peaks[1]), top;
  Int16Scale even(peak), odd = even;
  for (Size i = 0; i < 2 * words; i += 2) even.add(load(x + i * kPanel)), odd.add(load(x + (i + 1) * kPanel));
  for (int lane = 0; lane < W; lane++) top[lane] = Int16Scale::top(even.squares[lane] + odd.squares[lane]);
  Floats factor = even.inverse_peak * top;
  for (Size word = 0; word < words; word++) {
    const float* first = x + (word + word / W * W) * kPanel;
    store(to + word * kStrip, int16_pairs(load(first) * factor, load(first + W * kPanel) * factor));
  }
  return peak / top;
}

// A summed axis, in runs that are about equal.
struct Runs {
  Size size, count = parts(size, kRun), each = count ? padded(parts(size, count), kChunk) : 0;

  INLINE Size length(Size run) const { return least(each, size - run * each); }
};

// The left operand. It is rounded once, for all threads, and lies run after run.
struct Int16Rows {
  Runs runs = {0};
  Size height = 0, stride = 0;
  float *words = nullptr, *steps = nullptr;

  static Size floats(Rows x) {
    Runs runs = {x.width};
    return runs.count * padded(x.count, kTileRows) * (int16_words(runs.each) + 1);
  }

  Int16Rows() = default;

  Int16Rows(const Call& call, Rows x, float* memory)
      : runs{x.width},
        height(padded(x.count, kTileRows)),
        stride(int16_words(runs.each)),
        words(memory),
        steps(memory + runs.count * height * stride) {
    by_rows(call, height, x.width, [&](Size first, Size last) {
      alignas(64) float filled[kRun];
      for (Size i = first; i < last; i++)
        for (Size run = 0; run < runs.count; run++) {
          Size start = run * runs.each, length = runs.length(run), count = int16_words(length);
          const float* from = filled;
          if (i < x.count && length == 2 * count) from = reinterpret_cast<float*>(x.first.data) + i * x.stride + start;
          else
            for (Size at = 0; at < 2 * count; at += W) store(filled + at, x.get(i, start + at));
          steps[run * height + i] = round_along(from, count, words + (run * height + i) * stride);
        }
    });
  }
};

// In assembly, since GCC would reorder the sums until they spill, and so that VNNI needs no build of its own.
template <bool Vnni> INLINE void add_pairs(Words (&sums)[2], const float* pair, const Words (&right)[2]) {
#ifdef __AVX2__
  Words left, spare;
  asm volatile("vbroadcastss %1, %0" : "=v"(left) : "m"(*pair));
  if constexpr (Vnni) {
    UNROLLED for (int v = 0; v < 2; v++) {
      if constexpr (W == 16) asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums[v]) : "v"(left), "v"(right[v]));
      else asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums[v]) : "x"(left), "x"(right[v]));
    }
  } else {
    asm volatile("vpmaddwd %4, %2, %3; vpmaddwd %5, %2, %2; vpaddd %3, %0, %0; vpaddd %2, %1, %1"
                 : "+v"(sums[0]), "+v"(sums[1]), "+&v"(left), "=&v"(spare)
                 : "v"(right[0]), "v"(right[1]));
  }
#else
  auto low = [](Words x) INLINED { return (Words)((Ints)(x << 16) >> 16); };
  auto high = [](Words x) INLINED { return (Words)((Ints)x >> 16); };
  Words left = Words{} + load<uint32_t>(pair);
  UNROLLED for (int v = 0; v < 2; v++)
    sums[v] += low(left) * low(right[v]) + high(left) * high(right[v]);
#endif
}

// One run of a panel of the right operand, strip after strip, and the run of the left one that it meets.
struct Int16Panel {
  alignas(64) float words[kPanel * kRun / 2], steps[kPanel];
  const float *left, *left_steps;
  Size stride, depth;

  INLINE float* strip(Size column) { return words + column / kStrip * kStrip * depth + column % kStrip; }

  // Adds a tile of the product to `totals`.
  template <bool Vnni> __attribute__((noinline)) void add_tile(Size i, Size j, Floats (*totals)[2]) {
    uint32_t any_step = 0;
    UNROLLED for (int r = 0; r < kTileRows; r++)
      any_step |= load<uint32_t>(left_steps + i + r);
    if (!any_step) return;  // The rows are all zeros, as those of padding are.
    const Size a_row = stride;
    const float *a = left + i * a_row, *b = strip(j), *end = b + depth * kStrip;
    Words sums[kTileRows][2] = {};
    do {
      const Words right[] = {load<Words>(b), load<Words>(b + W)};
      UNROLLED for (int r = 0; r < kTileRows; r++)
        add_pairs<Vnni>(sums[r], a + r * a_row, right);
      a++, b += kStrip;
    } while (b < end);
    UNROLLED for (int r = 0; r < kTileRows; r++) {
      UNROLLED for (int v = 0; v < 2; v++)
        totals[r][v] += __builtin_convertvector((Ints)sums[r][v], Floats) * load(steps + j + v * W) * left_steps[i + r];
    }
  }
};

// `scale` times a left operand by a weight, which is summed along its rows or else `across` them.
struct Int16Term {
  const Int16Rows* left;
  const Weight* weight;
  bool across;
  float scale;

  // `dense` has room for a run of a panel.
  void pack(Size run, Size first, Size columns, float* dense, Int16Panel& panel) const {
    Size start = run * left->runs.each, length = left->runs.length(run), depth = int16_words(length);
    panel.left = left->words + run * left->height * left->stride, panel.left_steps = left->steps + run * left->height;
    panel.stride = left->stride, panel.depth = depth;
    if (across) {
      if (columns < kPanel || length < 2 * depth) clear(dense, 2 * depth * kPanel);
      for (Size i = 0; i < length; i++) {
        weight->prefetch(start + i + 12, first, columns);
        weight->expand(start + i, row(dense + i * kPanel), true, first, first + columns);
      }
      for (Size j = 0; j < padded(columns, kStrip); j += W)
        store(panel.steps + j, round_across(dense + j, depth, panel.strip(j)) * scale);
      return;
    }
    float* rounded = dense + kRun;
    for (Size j = 0; j < padded(columns, kStrip); j++) {
      Size known = j < columns ? length : 0;
      weight->prefetch(first + j + 2, start, length);
      if (known) weight->expand(first + j, row(dense), true, start, start + length);
      clear(dense + known, 2 * depth - known);
      panel.steps[j] = round_along(dense, depth, rounded + j % 4 * depth) * scale;
      if (j % 4 == 3) transpose(rounded, depth, panel.strip(j - 3), kStrip, 4, depth);
    }
  }
};

// An f32 matrix that becomes the sum of some terms.
struct Int16Sum {
  using Left = Int16Rows;
  using Term = Int16Term;
  static constexpr Size kColumns = kPanel;

  Rows result;
  const Int16Term* terms;
  Size count;

  void compute(const Call& call, Size first_column, Size first_row, Size last_row) const {
    Scratch memory(call, kPanel * kRun + kPackedRuns * sizeof(Int16Panel) / 4);
    if (!memory) return;
    auto* panels = reinterpret_cast<Int16Panel*>(memory + kPanel * kRun);
    Size columns = least(kPanel, result.width - first_column), packed = 0;
    bool adds = false;
    auto sweep = [&] {
      for (Size i = first_row; i < last_row; i += kTileRows)
        for (Size j = 0; j < columns; j += kStrip) tile(call, panels, packed, i, j, first_column + j, adds);
      packed = 0, adds = true;
    };
    for (const Int16Term* term = terms; term < terms + count; term++)
      for (Size run = 0; run < term->left->runs.count; run++) {
        if (packed == kPackedRuns) sweep();
        term->pack(run, first_column, columns, memory, panels[packed++]);
      }
    sweep();
  }

  INLINE void tile(const Call& call, Int16Panel* panels, Size packed, Size i, Size j, Size column, bool adds) const {
    float* corner = reinterpret_cast<float*>(result.first.data) + i * result.stride + column;
    const Size rows = least(kTileRows, result.count - i), width = least(kStrip, result.width - column);
    for (Size r = 0; r < rows; r++) __builtin_prefetch(corner + r * result.stride + width - 1, 1);
    Floats totals[kTileRows][2];
    UNROLLED for (int r = 0; r < kTileRows; r++)
      totals[r][0] = totals[r][1] = Floats{};
    for (Int16Panel* panel = panels; panel < panels + packed; panel++)
      call.has_vnni ? panel->add_tile<true>(i, j, totals) : panel->add_tile<false>(i, j, totals);
    for (Size r = 0; r < rows; r++) {
      const Row to = row(corner + r * result.stride);
      along(width, [&](Size at, Size n)
                       INLINED { to.set(at, adds ? to.get(at, n) + totals[r][at / W] : totals[r][at / W], n); });
    }
  }
};
