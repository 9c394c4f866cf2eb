// A product of bf16 pairs in AMX's tile registers. Four hold sums, two the left operand and two the right one.
// The emulated build has a model of the instructions, which fails where the processor would.
#if PAIRS

// Its layout is that of LDTILECFG.
struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifdef __AVX512BF16__
// In assembly, since GCC's intrinsics do not tell it that they read memory.
INLINE void configure_tiles(const TileShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes)); }
INLINE void release_tiles() { asm volatile("tilerelease"); }
template <int T> INLINE void zero_tile() { asm volatile("tilezero %%tmm%c0" ::"n"(T)); }

template <int T> INLINE void load_tile(const float* from, Size stride) {
  asm volatile("tileloadd (%0,%1,4), %%tmm%c2" ::"r"(from), "r"(stride), "n"(T) : "memory");
}

template <int T> INLINE void store_tile(float* to, Size stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,4)" ::"r"(to), "r"(stride), "n"(T) : "memory");
}

template <int C, int A, int B> INLINE void multiply_tile() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"n"(C), "n"(A), "n"(B));
}
#else
thread_local struct {
  TileShapes shapes;
  float words[8][16][16];
} tile_unit;

INLINE void configure_tiles(const TileShapes& shapes) {
  for (int t = 0; t < 8; t++)
    if (shapes.rows[t] > 16 || shapes.row_bytes[t] > 64 || !shapes.rows[t] != !shapes.row_bytes[t]) abort();
  tile_unit = {shapes, {}};
}

INLINE void release_tiles() { tile_unit = {}; }

template <int T, class Visit> INLINE void each_tile_row(Visit visit) {
  if (!tile_unit.shapes.rows[T]) abort();
  for (int r = 0; r < tile_unit.shapes.rows[T]; r++) visit(r, tile_unit.words[T][r], tile_unit.shapes.row_bytes[T]);
}

template <int T> void zero_tile() {
  each_tile_row<T>([](int, float* words, int bytes) { memset(words, 0, bytes); });
}

template <int T> void load_tile(const float* from, Size stride) {
  each_tile_row<T>([=](int r, float* words, int bytes) { memcpy(words, from + r * stride, bytes); });
}

template <int T> void store_tile(float* to, Size stride) {
  each_tile_row<T>([=](int r, float* words, int bytes) { memcpy(to + r * stride, words, bytes); });
}

template <int C, int A, int B> void multiply_tile() {
  const TileShapes& shapes = tile_unit.shapes;
  if (shapes.rows[C] != shapes.rows[A] || shapes.row_bytes[C] != shapes.row_bytes[B]) abort();
  if (!shapes.rows[B] || shapes.row_bytes[A] != 4 * shapes.rows[B]) abort();
  each_tile_row<C>([&](int r, float* sums, int) {
    for (int k = 0; k < shapes.rows[B]; k++) {
      Words left = Words{} + load<uint32_t>(tile_unit.words[A][r] + k);
      store(sums, multiply_add<true>(load(sums), left, load<Words>(tile_unit.words[B][k])));
    }
  });
}
#endif

// A block of one or two tiles each way, over `depth` words in steps of `step`.
template <bool Tall, bool Wide> INLINE void multiply_block(const float* a, Size a_row, const float* b, float* c,
                                                           const Product& p, Size depth, Size step, bool adds) {
  float* lower = c + 16 * p.c_row;
  adds ? load_tile<0>(c, p.c_row) : zero_tile<0>();
  if (Wide) adds ? load_tile<1>(c + 16, p.c_row) : zero_tile<1>();
  if (Tall) adds ? load_tile<2>(lower, p.c_row) : zero_tile<2>();
  if (Tall && Wide) adds ? load_tile<3>(lower + 16, p.c_row) : zero_tile<3>();
  for (Size k = 0; k < depth; k += step) {
    load_tile<4>(a + k, a_row), load_tile<6>(b + k * p.b_row, p.b_row), multiply_tile<0, 4, 6>();
    if (Wide) load_tile<7>(b + k * p.b_row + 16, p.b_row), multiply_tile<1, 4, 7>();
    if (Tall) load_tile<5>(a + 16 * a_row + k, a_row), multiply_tile<2, 5, 6>();
    if (Tall && Wide) multiply_tile<3, 5, 7>();
  }
  store_tile<0>(c, p.c_row);
  if (Wide) store_tile<1>(c + 16, p.c_row);
  if (Tall) store_tile<2>(lower, p.c_row);
  if (Tall && Wide) store_tile<3>(lower + 16, p.c_row);
}

// `rows` and `columns` are multiples of 16, and the depth is one of `step`, which is 8 or 16 words. A left operand
// that lies across the summed axis is transposed on the way, since a tile is loaded by rows.
__attribute__((noinline)) void product_in_tiles(const Product& p, Size rows, Size columns, Size step) {
  TileShapes shapes;
  for (int t = 0; t < 8; t++) {
    shapes.rows[t] = t < 6 ? 16 : step;
    shapes.row_bytes[t] = t == 4 || t == 5 ? 4 * step : 64;
  }
  configure_tiles(shapes);
  constexpr Size kDepth = 128;
  alignas(64) float transposed[32 * kDepth];
  for (Size i = 0; i < rows; i += 32)
    for (Size k = 0, each = p.a_depth == 1 ? p.depth : kDepth; k < p.depth; k += each) {
      const Size depth = least(each, p.depth - k), a_row = p.a_depth == 1 ? p.a_row : kDepth;
      const bool is_tall = i + 32 <= rows, adds = p.adds || k;
      const float* a = p.a + i * p.a_row + k * p.a_depth;
      if (p.a_depth != 1) transpose(a, p.a_depth, transposed, kDepth, depth, is_tall ? 32 : 16), a = transposed;
      for (Size j = 0; j < columns; j += 32) {
        const float* b = p.b + k * p.b_row + j;
        float* c = p.c + i * p.c_row + j;
        const bool is_wide = j + 32 <= columns;
        if (is_tall && is_wide) multiply_block<true, true>(a, a_row, b, c, p, depth, step, adds);
        else if (is_tall) multiply_block<true, false>(a, a_row, b, c, p, depth, step, adds);
        else if (is_wide) multiply_block<false, true>(a, a_row, b, c, p, depth, step, adds);
        else multiply_block<false, false>(a, a_row, b, c, p, depth, step, adds);
      }
    }
  release_tiles();
}
#endif

// As `product`. The tiles take what fills them, and the vectors the rows and the depth that are left.
template <bool Paired> INLINE void product_with_tiles(const Call& call, const Product& p, Size rows, Size columns) {
#if PAIRS
  if (Paired) {
    const Size step = p.depth % 16 && p.depth < 32 ? 8 : 16, depth = p.depth - p.depth % step,
               height = rows - rows % 16;
    if (call.has_amx && depth && height) {
      Product tiled = p, deeper = p, lower = p;
      tiled.depth = depth;
      product_in_tiles(tiled, height, columns, step);
      deeper.a += depth * p.a_depth, deeper.b += depth * p.b_row, deeper.depth -= depth, deeper.adds = true;
      if (deeper.depth) product<true>(deeper, height, columns);
      lower.a += height * p.a_row, lower.c += height * p.c_row;
      if (height < rows) product<true>(lower, rows - height, columns);
      return;
    }
  }
#endif
  product<Paired>(p, rows, columns);
}
