// Matmuls in bf16 that read a weight as it is stored. A task packs a panel of it into the second cache, and streams the
// other operand past that where it lies. Sums are f32 until they are stored.

constexpr Size kBf16Panel = 4 * W;
// The most words of the summed axis that a panel holds, and the rows that meet it at a time.
constexpr Size kPanelDepth = 1536, kStreamedRows = 24;

// The left operand. It is copied only if its rows are not whole words.
struct Bf16Rows {
  const float* words = nullptr;
  Size stride = 0, width = 0;
  // For each row, whether it is all zeros, as those of padding are.
  const bool* is_zero = nullptr;

  static bool is_in_words(Rows x) { return x.width % 2 == 0 && x.stride % 2 == 0; }
  static Size floats(Rows x) { return parts(x.count, 4) + (is_in_words(x) ? 0 : x.count * padded(x.width, W) / 2); }

  Bf16Rows() = default;

  Bf16Rows(const Call&, Rows x, float* memory)
      : words(reinterpret_cast<float*>(x.first.data)),
        stride(x.stride / 2),
        width(x.width),
        is_zero(reinterpret_cast<bool*>(memory)) {
    if (!is_in_words(x)) {
      float* copied = memory + parts(x.count, 4);
      x.pack_along<true>(copied, x.count);
      words = copied, stride = padded(width, W) / 2;
    }
    for (Size i = 0, depth = parts(width, 2); i < x.count; i++) {
      Size at = 0;
      while (at < depth && !(load<uint32_t>(words + i * stride + at) & 0x7fff7fff)) at++;
      reinterpret_cast<bool*>(memory)[i] = at == depth;
    }
  }

  INLINE bool are_zeros(Size first, Size count) const { return !memchr(is_zero + first, false, count); }
};

// `scale` times a left operand by a weight, which is summed along its rows or else `across` them.
struct Bf16Term {
  const Bf16Rows* left;
  const Weight* weight;
  bool across;
  float scale;

  // Some features of a row of the weight, in bf16. `spare` has room for them in f32.
  INLINE void expand(Size i, Size start, Size count, float* to, float* spare) const {
    const Row result = {reinterpret_cast<char*>(to), true};
    if (scale == 1) return weight->expand(i, result, true, start, start + count);
    weight->expand(i, row(spare), true, start, start + count);
    along(count, [&](Size at, Size n) INLINED { result.set(at, row(spare).get(at, n) * scale, n); });
  }

  // So many values of the summed axis, for so many columns of the result. `spare` has room for 6 rows of words.
  void pack(Size start, Size length, Size first, Size columns, float* panel, float* spare) const {
    const Size depth = parts(length, 2), size = padded(columns, W);
    if (across) {
      clear(spare, kBf16Panel);
      const Rows two = {{reinterpret_cast<char*>(spare), true}, kBf16Panel, 2, size};
      for (Size i = 0; i < 2 * depth; i++) {
        float* own = spare + i % 2 * kBf16Panel / 2;
        weight->prefetch(start + i + 12, first, columns);
        i < length ? expand(start + i, first, columns, own, spare + kBf16Panel) : clear(own, kBf16Panel / 2);
        if (i % 2) two.pack_across<true>(panel + i / 2 * size, 2);
      }
      return;
    }
    const Size stride = padded(depth, 4);
    for (Size j = 0; j < size; j++) {
      float* own = spare + j % 4 * stride;
      Size known = j < columns ? length : 0;
      clear(own + known / 2, stride - known / 2);
      weight->prefetch(first + j + 2, start, length);
      if (known) expand(first + j, start, length, own, spare + 4 * stride);
      if (j % 4 == 3) transpose(spare, stride, panel + j - 3, size, 4, stride);
    }
  }
};

// A matrix that becomes the sum of some terms.
struct Bf16Sum {
  using Left = Bf16Rows;
  using Term = Bf16Term;
  static constexpr Size kColumns = kBf16Panel;

  Rows result;
  const Bf16Term* terms;
  Size count;

  // The words of a term's summed axis that lie in the panel.
  struct Piece {
    const Bf16Rows* left;
    Size start, depth;
    const float* packed;
  };

  void compute(const Call& call, Size first_column, Size first_row, Size last_row) const {
    const Size columns = least(kColumns, result.width - first_column), size = padded(columns, W);
    Size total = 0;
    for (Size i = 0; i < count; i++) total += padded(parts(terms[i].left->width, 2), W);
    const Size room = least(total, kPanelDepth);
    // If the panel is filled more than once, every row's sums are kept meanwhile.
    const Size kept_rows = total > room ? last_row - first_row : 0;
    Scratch memory(call, (room + kept_rows + kStreamedRows) * size + 6 * most(room, kColumns));
    if (!memory) return;
    float *panel = memory, *sums = panel + room * size, *spare = sums + (kept_rows + kStreamedRows) * size;
    Piece pieces[kMostLayers];
    Size packed = 0, used = 0;
    bool adds = false;
    auto sweep = [&](bool is_last) {
      for (Size i = first_row; i < last_row; i += kStreamedRows) {
        const Size rows = least(kStreamedRows, last_row - i);
        float* own = kept_rows ? sums + (i - first_row) * size : sums;
        if (is_last) prefetch_result(i, rows, first_column, columns);
        multiply(pieces, packed, i, rows, size, own, adds);
        for (Size r = 0; r < rows && is_last; r++) copy(row(own + r * size), place(i + r, first_column), columns);
      }
      packed = used = 0, adds = true;
    };
    for (const Bf16Term* term = terms; term < terms + count; term++)
      for (Size start = 0, length; start < term->left->width; start += length) {
        if (used == room) sweep(false);
        length = least(term->left->width - start, 2 * (room - used));
        term->pack(start, length, first_column, columns, panel + used * size, spare);
        pieces[packed++] = {term->left, start / 2, parts(length, 2), panel + used * size};
        used += padded(parts(length, 2), W);
      }
    sweep(true);
  }

  INLINE Row place(Size i, Size column) const {
    const Row first = result.first;
    return {first.data + (i * result.stride + column) * (first.is_bf16 ? 2 : 4), first.is_bf16};
  }

  INLINE void prefetch_result(Size first, Size rows, Size column, Size columns) const {
    for (Size i = first; i < first + rows; i++)
      for (char *at = place(i, column).data, *end = place(i, column + columns).data; at < end; at += 64)
        __builtin_prefetch(at, 1);
  }

  static INLINE void multiply(const Piece* pieces, Size count, Size i, Size rows, Size size, float* sums, bool adds) {
    for (const Piece* piece = pieces; piece < pieces + count; piece++) {
      const Bf16Rows& left = *piece->left;
      if (left.are_zeros(i, rows)) continue;
      const float* a = left.words + i * left.stride + piece->start;
      Prefetch next_rows = {reinterpret_cast<const char*>(a + rows * left.stride), size};
      product<true>({a, left.stride, 1, piece->packed, size, sums, size, piece->depth, adds}, rows, size, 0, next_rows);
      adds = true;
    }
    if (!adds) clear(sums, rows * size);
  }
};
