// Reads quantized weights: into a dense matrix, or straight into a product with a few rows.

// No weight has the last. It is 4 bits, read as pairs of bf16.
enum Format { kDense, kNibbles, kInt8, kFp8, kPairs };
constexpr int kChunk = 32, kAhead = 2048;
// Added to a format whose blocks have zero points.
constexpr int kZeroPoints = 8;
// That share an input in one call.
constexpr Size kMostLayers = 8;

// The 16 levels of a 4-bit format, in the registers that look them up.
struct Levels {
  float values[16];
#if defined(__AVX2__) && LANES == 8
  __m256i bytes[4];  // Shuffles of bytes are several times faster than those of floats.
#endif

  Levels() = default;

  explicit Levels(const double* numbers) {
    for (int i = 0; i < 16; i++) values[i] = numbers[i];
#if defined(__AVX2__) && LANES == 8
    for (int i = 0; i < 128; i++) reinterpret_cast<char*>(bytes)[i] = reinterpret_cast<char*>(values + i % 16)[i / 32];
#endif
  }

  // In each run of so many values, `read` gives the even ones and then the odd ones.
  static constexpr int kRun = W == 16 ? 32 : W == 8 ? 8 : 2;

  INLINE void read(const uint8_t* codes, Floats* to) const {
#if defined(__AVX512F__)
    __m512i both = _mm512_cvtepu8_epi32(load<__m128i>(codes));
    to[0] = (Floats)_mm512_permutexvar_ps(_mm512_srli_epi32(both, 4), load<__m512>(values));
    to[1] = (Floats)_mm512_permutexvar_ps(both, load<__m512>(values));
#elif defined(__AVX2__) && LANES == 8
    __m256i both = _mm256_broadcastsi128_si256(load<__m128i>(codes));
    __m256i indices = _mm256_srlv_epi64(both, _mm256_setr_epi64x(4, 4, 0, 0)) & _mm256_set1_epi8(15), b[4];
    UNROLLED for (int i = 0; i < 4; i++)
      b[i] = _mm256_shuffle_epi8(bytes[i], indices);
    __m256i low[] = {_mm256_unpacklo_epi8(b[0], b[1]), _mm256_unpackhi_epi8(b[0], b[1])};
    __m256i high[] = {_mm256_unpacklo_epi8(b[2], b[3]), _mm256_unpackhi_epi8(b[2], b[3])};
    UNROLLED for (int i = 0; i < 2; i++) {
      to[2 * i] = (Floats)_mm256_unpacklo_epi16(low[i], high[i]);
      to[2 * i + 1] = (Floats)_mm256_unpackhi_epi16(low[i], high[i]);
    }
#else
    float found[kChunk];
    for (int i = 0; i < kChunk / 2; i++)
      found[place(2 * i)] = values[codes[i] >> 4], found[place(2 * i + 1)] = values[codes[i] & 15];
    memcpy(to, found, sizeof found);
#endif
  }

  // For `read_pairs`: a block's values in bf16, and twice over, since the lookup reads 5 bits.
  INLINE Words in_bf16(float factor, float zero = 0) const {
    Floats scaled = (load(values) - zero) * factor;
#ifdef __AVX512BF16__
    return (Words)_mm512_cvtne2ps_pbh((__m512)scaled, (__m512)scaled);
#else
    Halves twice[] = {narrowed(scaled), narrowed(scaled)};
    return load<Words>(twice);
#endif
  }

  // By the low 4 bits of each half of each word.
  static INLINE Words look_up(Words indices, Words table) {
#ifdef __AVX512BF16__
    return (Words)_mm512_permutexvar_epi16((__m512i)indices, (__m512i)table);
#else
    uint16_t levels[2 * W];
    store(levels, table);
    for (int i = 0; i < W; i++) indices[i] = levels[indices[i] & 15] | uint32_t(levels[indices[i] >> 16 & 15]) << 16;
    return indices;
#endif
  }

  // A chunk in order, in one vector.
  static INLINE Words read_pairs(const uint8_t* codes, Words table) {
#ifdef __AVX512BF16__
    __m512i twice = _mm512_shuffle_epi8(_mm512_broadcast_i32x4(load<__m128i>(codes)), (__m512i)(lanes() * 0x01010101));
    return look_up((Words)_mm512_srlv_epi16(twice, _mm512_set1_epi32(4)), table);
#else
    Words bytes = (Words)widened(load<Bytes>(codes)) & 255;
    return look_up(bytes >> 4 | bytes << 16, table);
#endif
  }

  static constexpr Size place(Size i) { return i - i % kRun + i % kRun / 2 + i % 2 * (kRun / 2); }

  static INLINE void put_in_order(Floats* x) {
#if defined(__AVX512F__)
    __m512i from = (__m512i)(lanes() / 2 + lanes() % 2 * 16), later = (__m512i)((Ints)from + 8);
    __m512 even = (__m512)x[0], odd = (__m512)x[1];
    x[0] = (Floats)_mm512_permutex2var_ps(even, from, odd), x[1] = (Floats)_mm512_permutex2var_ps(even, later, odd);
#elif defined(__AVX2__) && LANES == 8
    UNROLLED for (int i = 0; i < 4; i++)
      x[i] = _mm256_permutevar8x32_ps(x[i], _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#else
    float found[kChunk];
    memcpy(found, x, sizeof found);
    for (int i = 0; i < kChunk; i++) x[i / W][i % W] = found[place(i)];
#endif
  }
};

// E4M3 codes, each with its sign extended.
INLINE Floats fp8_levels(Ints codes) {
  Ints size = codes & 127;
  Floats subnormal = __builtin_convertvector(size, Floats) * 0x1p-9f, normal = (Floats)((size << 20) + (120 << 23));
  Floats magnitude = size < 8 ? subnormal : size == 127 ? splat(NAN) : normal;
  return (Floats)((Ints)magnitude | (codes & INT32_MIN));
}

// Its tensors are the codes, the scales, and their table or else the zero points. Its numbers are the format, the block
// size and the levels.
struct Weight {
  Tensor codes, scales, third;
  int format;
  bool has_zero_points;
  const float* scale_table;
  Size block, width;
  Levels levels;
  // The features that are read a chunk at a time.
  Size chunked;

  static constexpr int kTensors = 3, kNumbers = 18;

  Weight() = default;

  explicit Weight(const Tensor& dense) : codes(dense), format(kDense) {}

  Weight(const Tensor* t, const double* n, Size width)
      : codes(t[0]),
        scales(t[1]),
        third(t[2]),
        format(int(n[0]) % kZeroPoints),
        has_zero_points(n[0] >= kZeroPoints),
        scale_table(has_zero_points ? nullptr : cell<float>(third)),
        block(n[1]),
        width(width),
        levels(n + 2),
        chunked(block % kChunk && block < width ? 0 : width - width % kChunk) {}

  INLINE float scale(Size i, Size j) const {
    return scale_table ? scale_table[*cell<uint8_t>(scales, i, j)] : *cell<float>(scales, i, j);
  }

  INLINE float zero_point(Size i, Size j) const { return has_zero_points ? *cell<int8_t>(third, i, j) : 0; }

  template <int Kind> static constexpr Size byte_of(Size at) { return Kind == kInt8 || Kind == kFp8 ? at : at >> 1; }

  INLINE float level(const uint8_t* own, Size at) const {
    if (format == kNibbles) return levels.values[own[at / 2] >> (at & 1 ? 0 : 4) & 15];
    if (format == kInt8) return int8_t(own[at]);
    uint32_t size = own[at] & 127, bits = (size << 20) + (120 << 23);
    return (size < 8 ? size * 0x1p-9f : size == 127 ? NAN : load<float>(&bits)) * (own[at] & 128 ? -1 : 1);
  }

  template <int Kind> static INLINE void read(const Levels& levels, const uint8_t* own, Size at, Floats* to) {
    if (Kind == kNibbles) return levels.read(own + (at >> 1), to);
    UNROLLED for (int v = 0; v < kChunk / W; v++) {
      Ints bytes = widened(load<Bytes>(own + at + v * W));
      to[v] = Kind == kFp8 ? fp8_levels(bytes) : __builtin_convertvector(bytes, Floats);
    }
  }

  template <int Kind> INLINE void expand_chunks(Size i, Row to, bool in_order, Size start, Size stop) const {
    const uint8_t* own = cell<uint8_t>(codes, i);
    const Levels known = levels;
    for (Size at = start, j = uint32_t(start) / uint32_t(block); at < stop; j++) {
      float factor = scale(i, j), zero = zero_point(i, j);
      Words table = Kind == kPairs ? known.in_bf16(factor, zero) : Words{};
      __builtin_prefetch(own + byte_of<Kind>(at) + kAhead);
      for (Size end = least((j + 1) * block, stop); at < end; at += kChunk) {
        if (Kind == kPairs) {
          store(to.data + 2 * (at - start), Levels::read_pairs(own + (at >> 1), table));
          continue;
        }
        Floats x[kChunk / W];
        read<Kind>(known, own, at, x);
        if (Kind == kNibbles && in_order) Levels::put_in_order(x);
        UNROLLED for (int v = 0; v < kChunk / W; v++)
          to.set(at - start + v * W, (x[v] - zero) * factor);
      }
    }
  }

  bool in_pairs(Row other) const { return PAIRS && format == kNibbles && other.is_bf16; }

  // The features of a row from `start`, which is a multiple of kChunk, up to `stop`, which is one too or the width.
  // Unless it is `in_order` or in pairs, chunks of 4 bits stay as `Levels::read` gives them.
  void expand(Size i, Row to, bool in_order, Size start, Size stop) const {
    if (format == kDense) return copy(part(codes, i, 1, start, stop - start).first, to, stop - start);
    Size rest = most(start, least(chunked, stop));
    if (in_pairs(to)) expand_chunks<kPairs>(i, to, in_order, start, rest);
    else if (format == kNibbles) expand_chunks<kNibbles>(i, to, in_order, start, rest);
    else if (format == kFp8) expand_chunks<kFp8>(i, to, in_order, start, rest);
    else expand_chunks<kInt8>(i, to, in_order, start, rest);
    // Blocks of less than a chunk, as NVFP4's, still hold whole vectors.
    for (; format == kNibbles && uint32_t(block) % W == 0 && rest + kChunk <= stop; rest += kChunk) {
      Floats x[kChunk / W];
      levels.read(cell<uint8_t>(codes, i) + rest / 2, x), Levels::put_in_order(x);
      UNROLLED for (int v = 0; v < kChunk / W; v++) {
        Size j = uint32_t(rest + v * W) / uint32_t(block);
        to.set(rest - start + v * W, (x[v] - zero_point(i, j)) * scale(i, j));
      }
    }
    if (rest == stop) return;
    Size j = rest / block, end = (j + 1) * block;
    along(stop - rest, [&](Size at, Size n) INLINED {
      Floats x = {};
      for (Size lane = 0; lane < n; lane++) {
        if (rest + at + lane == end) j++, end += block;
        x[lane] = (level(cell<uint8_t>(codes, i), rest + at + lane) - zero_point(i, j)) * scale(i, j);
      }
      to.set(rest - start + at, x, n);
    });
  }

  // Fetches the codes of so many features of a row.
  INLINE void prefetch(Size i, Size start, Size count) const {
    const Size bits = format == kDense ? (codes.dtype == kBf16 ? 16 : 32) : format == kNibbles ? 4 : 8;
    const char* own = codes.data + i * codes.strides[0] * most<Size>(bits / 8, 1);
    for (Size at = start * bits / 8, end = (start + count) * bits / 8; at < end; at += 64) __builtin_prefetch(own + at);
  }

  // `Chunks` are read at a time, and divide the blocks. With two sums, neither waits long for the other.
  template <int Kind, int Chunks, bool HasZeroPoints = false> INLINE float dot(Size i, Row input) const {
    const float* x = reinterpret_cast<float*>(input.data);
    const uint8_t* own = cell<uint8_t>(codes, i);
    const Levels known = levels;
    const float* table = scale_table;
    const char* factors = scales.data + offset(scales, i) * (table ? 1 : 4);
    Floats total = {}, factor = {}, zero = {};
    for (Size at = 0, j = 0, next = 0, end = chunked, each = block; at < end; at += Chunks * kChunk) {
      __builtin_prefetch(own + byte_of<Kind>(at) + kAhead);
      if (at == next) {
        factor = splat(table ? table[uint8_t(factors[j])] : load<float>(factors + 4 * j));
        if (HasZeroPoints) zero = splat(zero_point(i, j));
        j++, next += each;
      }
      Floats w[Chunks * kChunk / W];
      UNROLLED for (int c = 0; c < Chunks; c++)
        read<Kind>(known, own, at + c * kChunk, w + c * kChunk / W);
      if (HasZeroPoints) UNROLLED
        for (int v = 0; v < Chunks * kChunk / W; v++) w[v] -= zero;
      Floats sums[] = {w[0] * load(x + at), w[1] * load(x + at + W)};
      UNROLLED for (int v = 2; v < Chunks * kChunk / W; v++)
        sums[v % 2] += w[v] * load(x + at + v * W);
      total += (sums[0] + sums[1]) * factor;
    }
    return sum(total) + rest(i, input);
  }

  // With the usual blocks, so many features are read two blocks at a time, in the order of `deal`. That halves the
  // shuffles, which bound the loop.
  Size dealt() const { return block == 2 * kChunk && !has_zero_points ? chunked - chunked % (4 * kChunk) : 0; }

  void deal(Row from, Row to) const {
    memcpy(to.data, from.data, 2 * width);
    for (Size at = 0; at < dealt(); at += 4 * kChunk)
      for (Size i = 0; i < kChunk; i++) UNROLLED
        for (int c = 0; c < 4; c++) memcpy(to.data + 2 * (at + c * kChunk + i), from.data + 2 * (at + 4 * i + c), 2);
  }

  template <bool HasTable> INLINE float dot_pairs(Size i, Row x) const {
    const uint8_t* own = cell<uint8_t>(codes, i);
    const char* factors = scales.data + offset(scales, i) * (HasTable ? 1 : 4);
    auto factor = [&, known = scale_table](Size j)
                      INLINED { return splat(HasTable ? known[uint8_t(factors[j])] : load<float>(factors + 4 * j)); };
    const Words pairs = levels.in_bf16(1);
    Floats total = {};
    Size at = 0, j = 0;
    for (Size end = dealt(); at < end; at += 4 * kChunk, j += 2) {
      __builtin_prefetch(own + (at >> 1) + kAhead);
      Words four = load<Words>(own + (at >> 1));
      Floats some = {};
      UNROLLED for (int c = 0; c < 4; c++)
        some = multiply_add<true>(some, Levels::look_up(four >> 4 * (c ^ 1), pairs),
                                  load<Words>(x.data + 2 * (at + c * kChunk)));
      total += some * (lanes() < W / 2 ? factor(j) : factor(j + 1));
    }
    for (; at < chunked; j++) {
      Floats some = {};
      Words table = has_zero_points ? levels.in_bf16(1, zero_point(i, j)) : pairs;
      for (Size end = least(at + block, chunked); at < end; at += kChunk)
        some = multiply_add<true>(some, Levels::read_pairs(own + (at >> 1), table), load<Words>(x.data + 2 * at));
      total += some * factor(j);
    }
    return sum(total) + rest(i, x);
  }

  INLINE float rest(Size i, Row x) const {
    float total = 0;
    for (Size at = chunked; at < width; at++) {
      Size j = at / block;
      total += (level(cell<uint8_t>(codes, i), at) - zero_point(i, j)) * scale(i, j) * x.get(at, 1)[0];
    }
    return total;
  }

  __attribute__((noinline)) float dot(Size i, Row x) const {
    if (in_pairs(x)) return scale_table ? dot_pairs<true>(i, x) : dot_pairs<false>(i, x);
    if (has_zero_points) return format == kNibbles ? dot<kNibbles, 1, true>(i, x) : dot<kInt8, 1, true>(i, x);
    if (format == kFp8) return dot<kFp8, 1>(i, x);
    if ((block | chunked) % (2 * kChunk)) return format == kNibbles ? dot<kNibbles, 1>(i, x) : dot<kInt8, 1>(i, x);
    return format == kNibbles ? dot<kNibbles, 2>(i, x) : dot<kInt8, 2>(i, x);
  }
};

// The first number counts the weights, whose rows follow one another in the result.
void dequantize(const Call& call) {
  Size count = call.numbers[0];
  const Tensor& result = call.tensors[count * Weight::kTensors];
  by_rows(call, result.shape[0], result.shape[1], [&](Size first, Size last) {
    for (Size w = 0, start = 0; w < count; start += call.tensors[w++ * Weight::kTensors].shape[0]) {
      Weight weight(call.tensors + w * Weight::kTensors, call.numbers + 1 + w * Weight::kNumbers, result.shape[1]);
      for (Size i = most(first, start); i < least(last, start + weight.codes.shape[0]); i++)
        weight.expand(i - start, row(result, i), true, 0, weight.width);
    }
  });
}

// The rows of a weight that meet the transposed input at a time.
constexpr Size kRows = 12;

// The rows of an input as so many columns, with zeros to fill up.
template <bool Paired> void pack_transposed(const Call& call, Rows inputs, float* to, Size columns) {
  Size depth = words<Paired>(padded(inputs.width, W));
  if (!Paired && !inputs.first.is_bf16 && inputs.count == columns && inputs.width == depth)
    return transpose(reinterpret_cast<float*>(inputs.first.data), inputs.stride, to, columns, columns, depth);
  Scratch along_rows(call, columns * depth);
  if (call.out_of_memory) return;
  inputs.pack_along<Paired>(along_rows, columns);
  transpose(along_rows, depth, to, columns, columns, depth);
}

// Each of the `rows` of `sums` becomes a column of `y`, from `start` on.
INLINE void store_transposed(const float* sums, Size rows, Size columns, const Tensor& y, Size start) {
  if (y.dtype != kBf16 && rows % 4 == 0 && y.shape[0] % 4 == 0)
    return transpose(sums, columns, cell<float>(y) + start, y.strides[0], rows, y.shape[0]);
  for (Size j = 0; j < y.shape[0]; j++)
    along(rows, [&](Size at, Size n) INLINED {
      Floats found = {};
      for (Size i = 0; i < n; i++) found[i] = sums[(at + i) * columns + j];
      row(y, j).set(start + at, found, n);
    });
}

// Puts the first rows of a transposed input into the order of `Levels::read`.
void mix_rows(const Call& call, float* x, Size rows, Size columns) {
  Scratch run(call, Levels::kRun * columns);
  for (Size at = 0; run && at < rows; at += Levels::kRun) {
    memcpy(run, x + at * columns, 4 * Levels::kRun * columns);
    for (Size i = 0; i < Levels::kRun; i++)
      memcpy(x + (at + Levels::place(i)) * columns, run + i * columns, 4 * columns);
  }
}

// Some rows of the weight at a time are expanded inside the cache, and meet the transposed input there.
template <bool Paired> void multiply_tiles(const Call& call, const Weight& weight, Rows inputs) {
  bool is_mixed = !Paired && weight.format == kNibbles;
  const Tensor& y = call.tensors[4];
  Size columns = padded(y.shape[0], W), depth = words<Paired>(padded(weight.width, W));
  Scratch transposed(call, columns * depth);
  pack_transposed<Paired>(call, inputs, transposed, columns);
  if (is_mixed && !call.out_of_memory) mix_rows(call, transposed, weight.chunked, columns);
  if (call.out_of_memory) return;
  Size stride = depth + 16;  // Rows a power of two apart would compete for the same lines of the cache.
  by_rows(
      call, y.shape[1], weight.width / 4,
      [&](Size first, Size last) {
        Scratch dense(call, kRows * stride), sums(call, kRows * columns);
        if (!dense || !sums) return;
        for (Size i = 0; i < kRows; i++) clear(dense + i * stride + depth - words<Paired>(W), words<Paired>(W));
        for (Size start = first; start < last; start += kRows) {
          Size rows = least(kRows, last - start);
          for (Size i = 0; i < rows; i++)
            weight.expand(start + i, {reinterpret_cast<char*>(dense + i * stride), Paired}, false, 0, weight.width);
          product<Paired>({dense, stride, 1, transposed, columns, sums, columns, depth, false}, rows, columns);
          store_transposed(sums, rows, columns, y, start);
        }
      },
      kRows);
}

void multiply(const Call& call) {
  const Tensor &x = call.tensors[0], &y = call.tensors[4];
  Weight weight(call.tensors + 1, call.numbers, x.shape[1]);
  Size count = x.shape[0], size = padded(weight.width, W);
  bool in_pairs = weight.in_pairs(row(x)), in_tiles = count > 3 || !weight.chunked;
  if (in_tiles) {
    Rows rows = {row(x), x.strides[0], count, weight.width};
    if (PAIRS && x.dtype == kBf16) return multiply_tiles<PAIRS>(call, weight, rows);
    return multiply_tiles<false>(call, weight, rows);
  }
  Scratch inputs(call, count * size), spare(call, size);
  if (call.out_of_memory) return;
  auto input = [&](Size j) { return Row{reinterpret_cast<char*>(inputs + j * size), in_pairs}; };
  for (Size j = 0; j < count; j++) {
    if (in_pairs) {
      weight.deal(row(x, j), input(j));
      continue;
    }
    copy(row(x, j), row(spare), weight.width);
    Size mixed = weight.format == kNibbles ? weight.chunked : 0;
    for (Size at = 0; at < mixed; at += kChunk) UNROLLED
      for (int i = 0; i < kChunk; i++) inputs[j * size + at + Levels::place(i)] = spare[at + i];
    memcpy(inputs + j * size + mixed, spare + mixed, 4 * (weight.width - mixed));
  }
  by_rows(
      call, y.shape[1], weight.width / 8,
      [&](Size first, Size last) {
        along(last - first, [&](Size at, Size n) {
          for (Size j = 0; j < count; j++) {
            float found[W] = {};
            for (Size i = 0; i < n; i++) found[i] = weight.dot(first + at + i, input(j));
            row(y, j).set(first + at, load(found), n);
          }
        });
      },
      W);
}
