// Flash attention (Dao, 2023, arXiv:2307.08691). The keys and values of each head are packed once, for all threads.

template <bool Paired> struct Flash : Attention {
  const Call& call;
  // The words of a packed row, and those of them that are summed.
  Size key_row = words<Paired>(width), value_row = words<Paired>(value_width);
  Size key_depth = words<Paired>(q.shape[3]), value_depth = words<Paired>(v.shape[3]);
  Size widest = most(width, value_width);

  explicit Flash(const Call& call) : Attention(call.tensors, call.numbers), call(call) {}

  // Calls `pack(keys, values, place)` for runs of each head, where `place` counts the rows before them.
  template <class Pack> void each_run(Pack pack) const {
    Size each = 256, runs = parts(height, each);
    in_parallel(call, batch * key_heads * runs, [&](Size i) {
      Size head = i / runs, b = head / key_heads, h = head % key_heads, first = i % runs * each;
      pack(rows(k, b, h, first, each), rows(v, b, h, first, each), head * height + first, least(each, height - first));
    });
  }

  // Writes the block's rows of `x` from their transpose.
  void unpack(const Block& block, const float* transposed, Size size, float* spare, const Tensor& x) const {
    transpose(transposed, kQueries, spare, size, size, kQueries);
    for (Size i = 0; i < block.count; i++)
      copy(row(spare + i * size), row(x, block.b, block.first + i, block.h), x.shape[3]);
  }

  void forward() const {
    Size all = batch * key_heads * height;
    Scratch all_keys(call, all * key_row), all_values(call, all * value_row);
    if (call.out_of_memory) return;
    each_run([&](Rows keys, Rows values, Size place, Size count) {
      keys.pack_along<Paired>(all_keys + place * key_row, count);
      values.pack_across<Paired>(all_values + place * value_row, count);
    });
    in_parallel(call, batch * heads * blocks, [&](Size i) {
      Size head = i / blocks, place = head / group * height;
      forward(Block(*this, head / heads, head % heads, blocks - 1 - i % blocks), all_keys + place * key_row,
              all_values + place * value_row);
    });
  }

  void forward(const Block& block, const float* packed_keys, const float* values) const {
    const Tensor &output = call.tensors[9], &lse = call.tensors[10], &statistics = call.tensors[11];
    Scratch memory(call, kQueries * (widest + key_row + value_width + kKeys));
    if (!memory) return;
    float *spare = memory, *queries = spare + kQueries * widest, *mixed = queries + kQueries * key_row;
    float* tile = mixed + kQueries * value_width;
    rows(q, block.b, block.h, block.first, kQueries).template pack_along<Paired>(spare, kQueries);
    transpose(spare, key_row, queries, kQueries, kQueries, key_row);
    clear(mixed, kQueries * value_width);
    Size columns = padded(block.count, W);
    Floats peaks[kQueries / W], totals[kQueries / W] = {};
    for (Floats& peak : peaks) peak = splat(-INFINITY);
    for (Keys next = block.tile_from(block.begin); next.count; next = block.tile_from(next.first + next.count)) {
      Size key = next.first, count = next.count;
      product_with_tiles<Paired>(
          call, {packed_keys + key * key_row, key_row, 1, queries, kQueries, tile, kQueries, key_depth, false}, count,
          columns);
      bool is_plain = scale > 0 && block.is_plain(key, count);
      for (Size at = 0; at < columns; at += W)
        weigh(block, is_plain, key, count, at, tile + at, peaks[at / W], totals[at / W], mixed + at);
      product_with_tiles<Paired>(
          call, {values + key * value_row, 1, value_width, tile, kQueries, mixed, kQueries, words<Paired>(count), true},
          v.shape[3], columns);
    }
    for (Size at = 0; at < columns; at += W) {
      Floats total = totals[at / W], inverse = total == 0 ? Floats{} : 1 / total, peak = peaks[at / W];
      for (Size d = 0; d < v.shape[3]; d++) store(mixed + d * kQueries + at, load(mixed + d * kQueries + at) * inverse);
      for (Size i = 0; i < least<Size>(W, block.count - at); i++) {
        *cell<float>(lse, block.b, block.first + at + i, block.h) = peak[i] + logf(total[i]);
        // Apart, since their sum would lose the total beside a huge bias.
        float* kept = cell<float>(statistics, block.b, block.h, block.first + at + i);
        kept[0] = total[i] == 0 ? 0 : peak[i], kept[1] = inverse[i];
      }
    }
    unpack(block, mixed, value_width, spare, output);
  }

  // One step of the online softmax, for a vector of queries. The tile's products become packed weights.
  INLINE void weigh(const Block& block, bool is_plain, Size key, Size count, Size at, float* tile, Floats& peak,
                    Floats& total, float* mixed) const {
    Floats tops[2] = {splat(-INFINITY), splat(-INFINITY)};
    if (!is_plain && scale > 0 && block.needs_only_sight()) {
      const Sight sees = block.sight(at);
      for (Size j = 0; j < count; j++)
        store(tile + j * kQueries, sees(key + j) ? load(tile + j * kQueries) : splat(-INFINITY));
      is_plain = true;
    }
    for (Size j = 0; j < count && !is_plain; j++) {
      Floats x = load(tile + j * kQueries);
      block.score(x, key + j, at);
      store(tile + j * kQueries, x);
    }
    for (Size j = 0; j < count; j += 2) {
      UNROLLED for (int i = 0; i < 2; i++)
        tops[i] = most(load(tile + (j + i) * kQueries), tops[i]);
    }
    float factor = is_plain ? scale : 1;
    Floats top = most(most(tops[0], tops[1]) * factor, peak), base = top == -INFINITY ? Floats{} : top;
    Floats fade = exponential(peak - base), added = {};
    const bool drops = dropout;
    for (Size j = 0; j < count; j += 2) {
      Floats p[2];
      UNROLLED for (int i = 0; i < 2; i++)
        p[i] = exponential(load(tile + (j + i) * kQueries) * factor - base);
      added += p[0] + p[1];
      if (drops) p[0] *= block.kept(key + j, at), p[1] *= block.kept(key + j + 1, at);
      if (Paired) store(tile + j / 2 * kQueries, paired(p[0], p[1]));
      else store(tile + j * kQueries, p[0]), store(tile + (j + 1) * kQueries, p[1]);
    }
    peak = top, total = total * fade + added;
    for (Size d = 0, n = v.shape[3]; d < n; d++) store(mixed + d * kQueries, load(mixed + d * kQueries) * fade);
  }

  // A head's blocks are dealt to several tasks, which sum the gradients of its keys apart. No sum depends on timing.
  void backward() const {
    const Tensor &dk = call.tensors[14], &dv = call.tensors[15], &d_bias = call.tensors[16];
    Size all = batch * key_heads * height, both = width + value_width, splits = 1;
    while (splits < group * blocks && batch * key_heads * splits % call.threads &&
           batch * key_heads * splits < 8 * call.threads)
      splits++;
    Scratch all_keys(call, all * key_row * (1 + Paired)), all_values(call, all * value_row),
        sums(call, all * both * splits);
    if (call.out_of_memory) return;
    float* keys_across = all_keys + all * key_row * Paired;
    each_run([&](Rows keys, Rows values, Size place, Size count) {
      keys.pack_along<Paired>(all_keys + place * key_row, count);
      values.pack_along<Paired>(all_values + place * value_row, count);
      if (Paired) keys.pack_across<true>(keys_across + place * key_row, count);
    });
    if (d_bias.data) clear(cell<float>(d_bias), batch * heads * d_bias.shape[2] * d_bias.shape[3]);
    in_parallel(call, batch * key_heads * splits, [&](Size i) {
      Size head = i / splits, place = head * height;
      float* own = sums + i * height * both;
      clear(own, height * both);
      for (Size unit = i % splits; unit < group * blocks; unit += splits)
        backward(Block(*this, head / key_heads, head % key_heads * group + unit % group, unit / group),
                 all_keys + place * key_row, keys_across + place * key_row, all_values + place * value_row, own,
                 own + height * width);
    });
    by_rows(call, batch * key_heads * keys, both * splits, [&](Size first, Size last) {
      for (Size i = first; i < last; i++) {
        Size head = i / keys, key = i % keys;
        auto gather = [&](const Tensor& to, const float* from) {
          along(to.shape[3], [&](Size at, Size n) INLINED {
            Floats total = {};
            for (Size split = 0; split < splits; split++)
              total += load(from + (head * splits + split) * height * both + at);
            row(to, head / key_heads, key, head % key_heads).set(at, total, n);
          });
        };
        gather(dk, sums + key * width), gather(dv, sums + height * width + key * value_width);
      }
    });
  }

  void backward(const Block& block, const float* keys_along, const float* keys_across, const float* values, float* dk,
                float* dv) const {
    const Tensor* t = call.tensors;
    const Tensor &output = t[9], &statistics = t[10], &d_output = t[11], &d_lse = t[12], &dq = t[13];
    Scratch memory(call, kQueries * (2 * key_row + 2 * value_row + widest + width + kKeys * (2 + Paired)));
    if (!memory) return;
    float *queries = memory, *queries_across = queries + kQueries * key_row,
          *slopes = queries_across + kQueries * key_row;
    float *slopes_across = slopes + kQueries * value_row, *spare = slopes_across + kQueries * value_row;
    float *mixed = spare + kQueries * widest, *tile = mixed + kQueries * width, *d_tile = tile + kQueries * kKeys;
    // The weights and their gradients, for the sums over queries. Unless they are paired, the tiles themselves serve.
    float *weights = Paired ? d_tile + kQueries * kKeys : tile,
          *d_weights = Paired ? weights + kQueries * kKeys / 2 : d_tile;
    auto pack = [&](const Tensor& x, Size size, float* transposed, float* across) {
      Rows own = rows(x, block.b, block.h, block.first, kQueries);
      own.pack_along<Paired>(across, kQueries);
      transpose(across, size, transposed, kQueries, kQueries, size);
      if (Paired) own.pack_across<true>(across, kQueries);
    };
    pack(q, key_row, queries, queries_across), pack(d_output, value_row, slopes, slopes_across);
    clear(mixed, kQueries * width);
    float peaks[kQueries] = {}, inverses[kQueries] = {}, deltas[kQueries] = {};
    for (Size i = 0; i < block.count; i++) {
      Size query = block.first + i;
      Row y = row(output, block.b, query, block.h), dy = row(d_output, block.b, query, block.h);
      Floats total = {};
      along(v.shape[3], [&](Size at, Size n) INLINED { total += y.get(at, n) * dy.get(at, n); });
      const float* kept = cell<float>(statistics, block.b, block.h, query);
      peaks[i] = kept[0], inverses[i] = kept[1], deltas[i] = sum(total) - *cell<float>(d_lse, block.b, query, block.h);
    }
    Size columns = padded(block.count, W), depth = words<Paired>(block.count), tile_row = words<Paired>(kQueries);
    for (Size i = block.count; i < kQueries; i++) peaks[i] = INFINITY;
    for (Keys next = block.tile_from(block.begin); next.count; next = block.tile_from(next.first + next.count)) {
      Size key = next.first, count = next.count;
      product_with_tiles<Paired>(
          call, {keys_along + key * key_row, key_row, 1, queries, kQueries, tile, kQueries, key_depth, false}, count,
          columns);
      product_with_tiles<Paired>(
          call, {values + key * value_row, value_row, 1, slopes, kQueries, d_tile, kQueries, value_depth, false}, count,
          columns);
      auto pull_back = [&](bool is_plain, bool hides) INLINED {
        const float factor = scale;
        for (Size at = 0; at < columns; at += W) {
          const Sight sees = block.sight(at);
          Floats peak = load(peaks + at), inverse = load(inverses + at), delta = load(deltas + at);
          for (Size j = 0; j < count; j += 2) {
            Floats ds[2];
            UNROLLED for (int i = 0; i < 2; i++) {
              Size place = (j + i) * kQueries + at;
              Floats x = load(tile + place), slope = splat(factor), kept = splat(1);
              if (is_plain) x = hides ? (sees(key + j + i) ? x * factor : splat(-INFINITY)) : x * factor;
              else slope = block.score(x, key + j + i, at);
              if (!is_plain && dropout) kept = block.kept(key + j + i, at);
              Floats p = exponential(x - peak) * inverse;
              ds[i] = p * (load(d_tile + place) * kept - delta);
              if (!is_plain && t[16].data) add_to_bias(block, key + j + i, at, ds[i]);
              Row{reinterpret_cast<char*>(weights), Paired}.set(place, p * kept);
              Row{reinterpret_cast<char*>(d_weights), Paired}.set(place, ds[i] *= slope);
            }
            if (Paired) store(d_tile + j / 2 * kQueries + at, paired(ds[0], ds[1]));
          }
        }
      };
      if (!dropout && block.is_plain(key, count)) pull_back(true, false);
      else if (!dropout && block.needs_only_sight()) pull_back(true, true);
      else pull_back(false, false);
      product_with_tiles<Paired>(
          call, {weights, tile_row, 1, slopes_across, value_width, dv + key * value_width, value_width, depth, true},
          count, value_width);
      product_with_tiles<Paired>(
          call, {d_weights, tile_row, 1, queries_across, width, dk + key * width, width, depth, true}, count, width);
      product_with_tiles<Paired>(
          call, {keys_across + key * key_row, 1, width, d_tile, kQueries, mixed, kQueries, words<Paired>(count), true},
          q.shape[3], columns);
    }
    unpack(block, mixed, width, spare, dq);
  }

  // Its gradient has a row for each query, or if the bias has one row, for each 16 queries. So no tasks share one.
  __attribute__((noinline)) void add_to_bias(const Block& block, Size key, Size at, Floats ds) const {
    for (Size i = 0; i < least<Size>(W, block.count - at) && key < keys; i++)
      *cell<float>(call.tensors[16], block.b, block.h, (block.first + at + i) / (bias.shape[2] > 1 ? 1 : 16), key) +=
          ds[i];
  }
};

void attention(const Call& call) {
  if (PAIRS && call.tensors[0].dtype == kBf16) Flash<PAIRS>(call).forward();
  else Flash<false>(call).forward();
}

void attention_backward(const Call& call) {
  if (PAIRS && call.tensors[0].dtype == kBf16) Flash<PAIRS>(call).backward();
  else Flash<false>(call).backward();
}
