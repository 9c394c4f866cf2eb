// A few queries over a dense or paged cache.

// In place. There must be room for whole vectors. The sink is a further logit, or -inf for none.
void softmax(float* x, Size count, float softcap, float sink) {
  Floats top = splat(sink), total = {};
  along(count, [&](Size at, Size n) INLINED {
    Floats score = row(x).get(at, n);
    cap_softly(score, softcap);
    store(x + at, score = lanes() < int32_t(n) ? score : splat(-INFINITY));
    top = most(score, top);
  });
  float peak = largest(top);
  for (Size at = 0; at < count; at += W) store(x + at, exponential(load(x + at) - peak)), total += load(x + at);
  float inverse = 1 / (sum(total) + expf(sink - peak));
  for (Size at = 0; at < count; at += W) store(x + at, load(x + at) * inverse);
}

// The scores of one query with a run of keys. It calls `fetch` for every four.
template <class Fetch> INLINE void score_keys(const float* query, Rows keys, float scale, float* scores, Fetch fetch) {
  for (Size j = 0; j < keys.count; j += 4) {
    fetch();
    Floats totals[4] = {};
    along(keys.width, [&](Size at, Size n) INLINED {
      UNROLLED for (int r = 0; r < 4; r++)
        totals[r] += load(query + at) * keys.first.get(least(j + r, keys.count - 1) * keys.stride + at, n);
    });
    UNROLLED for (int r = 0; r < 4; r++)
      if (j + r < keys.count) scores[j + r] = sum(totals[r]) * scale;
  }
}

// Adds a run of values, each times its weight, to so many whole vectors of `mixed` from `at` on.
template <int Vectors, class Fetch>
INLINE void mix_vectors(const float* weights, Rows values, Size at, Size count, float* mixed, Fetch fetch) {
  Floats sums[Vectors];
  UNROLLED for (int v = 0; v < Vectors; v++)
    sums[v] = load(mixed + at + v * W);
  for (Size j = 0; j < values.count; j++) {
    fetch();
    UNROLLED for (int v = 0; v < Vectors; v++)
      sums[v] += weights[j] * values.first.get(j * values.stride + at + v * W, count);
  }
  UNROLLED for (int v = 0; v < Vectors; v++)
    store(mixed + at + v * W, sums[v]);
}

template <class Fetch> INLINE void mix_values(const float* weights, Rows values, float* mixed, Fetch fetch) {
  constexpr int kVectors = W == 16 ? 4 : 8;  // So many sums, that none waits for its last term.
  Size at = 0;
  for (; at + kVectors * W <= values.width; at += kVectors * W)
    mix_vectors<kVectors>(weights, values, at, W, mixed, fetch);
  for (; at < values.width; at += W)
    mix_vectors<1>(weights, values, at, least<Size>(W, values.width - at), mixed, fetch);
}

// Fetches a run of the cache in the order of its addresses, a little at a time. The processor cannot guess the next
// page.
struct RunFetcher {
  const char *row = nullptr, *at = nullptr;
  Size row_bytes = 0, stride = 0, rows = 0;

  RunFetcher(Rows first_head, Size head_stride, Size heads) {
    Size bytes = first_head.first.is_bf16 ? 2 : 4;
    row = at = first_head.first.data;
    row_bytes = ((heads - 1) * head_stride + first_head.width) * bytes;
    stride = first_head.stride * bytes;
    rows = heads == 1 || head_stride == first_head.width ? first_head.count : 0;
  }

  INLINE void advance(Size lines) {
    for (; lines && rows; lines--) {
      __builtin_prefetch(at, 0, 2);
      if ((at += 64) >= row + row_bytes) at = row += stride, rows--;
    }
  }
};

// `sinks` is (key heads, query heads of each), or absent.
void decode_attention(const Call& call) {
  const Tensor* t = call.tensors;
  const Tensor &q = t[0], &k = t[1], &v = t[2], &lengths = t[3], &pages = t[4], &sinks = t[5], &output = t[6];
  Size window = call.numbers[0], queries = q.shape[1], size = k.shape[1];
  Size capacity = pages.data ? pages.shape[1] * size : size, longest = 0;
  float scale = call.numbers[1], softcap = call.numbers[2];
  auto length = [=](Size b) { return least<Size>(*cell<int32_t>(lengths, b), capacity); };
  for (Size b = 0; b < q.shape[0]; b++) longest = most(longest, length(b));
  Size group = q.shape[2] / k.shape[2], width = q.shape[3], value_width = v.shape[3];
  Size weight_row = padded(longest, W), query_row = padded(width, W), mixed_row = padded(value_width, W);
  // A task reads its heads of the cache once, for all of their query heads. With all heads, it reads whole pages.
  Size key_heads = q.shape[0] * queries >= 4 * call.threads ? k.shape[2] : 1;
  Size heads = key_heads * group, tasks_of_a_query = k.shape[2] / key_heads;
  by_rows(call, q.shape[0] * queries * tasks_of_a_query, longest * heads * width, [=](Size first, Size last) {
    Scratch memory(call, heads * (weight_row + query_row + mixed_row));
    if (!memory) return;
    float *weights = memory, *own = weights + heads * weight_row, *mixed = own + heads * query_row;
    for (Size i = first; i < last; i++) {
      Size b = i / tasks_of_a_query / queries, query = i / tasks_of_a_query % queries;
      Size first_head = i % tasks_of_a_query * key_heads;
      Size end = most<Size>(0, length(b) - queries + query + 1), begin = window ? most<Size>(0, end - window) : 0;
      // The first head's run of the cache from `key` on, which lies in one page and fits the processor's.
      auto run_at = [&](const Tensor& x, Size key) {
        Size page = pages.data ? least<Size>(most(*cell<int32_t>(pages, b, key / size), 0), k.shape[0] - 1) : b;
        Size count = least(least<Size>(32, end - key), size - key % size);
        return Rows{row(x, page, key % size, first_head), x.strides[1], count, x.shape[3]};
      };
      // Calls `visit(query head, place, rows, fetcher of the next run)` for each run.
      auto each_run = [&](const Tensor& x, auto visit) {
        for (Size key = begin; key < end;) {
          Rows rows = run_at(x, key);
          Size place = key - begin;
          key += rows.count;
          const Tensor& following = key < end ? x : v;
          RunFetcher next(run_at(following, key < end ? key : begin), following.strides[2], key_heads);
          for (Size h = 0; h < heads; h++) {
            visit(h, place, rows, next);
            if ((h + 1) % group == 0) rows.first.data += x.strides[2] * (rows.first.is_bf16 ? 2 : 4);
          }
        }
      };
      Size lines = parts(most(width, value_width) * (k.dtype == kBf16 ? 2 : 4), 64 * group);  // For each key and head.
      Rows{row(q, b, query, first_head * group), q.strides[2], heads, width}.pack_along<false>(own, heads);
      each_run(k, [&](Size h, Size place, Rows keys, RunFetcher& next) INLINED {
        float* scores = weights + h * weight_row + place;
        score_keys(own + h * query_row, keys, scale, scores, [&]() INLINED { next.advance(4 * lines); });
      });
      for (Size h = 0; h < heads; h++) {
        float sink = sinks.data ? *cell<float>(sinks, first_head + h / group, h % group) : -INFINITY;
        softmax(weights + h * weight_row, end - begin, softcap, sink);
      }
      clear(mixed, heads * mixed_row);
      each_run(v, [&](Size h, Size place, Rows values, RunFetcher& next) INLINED {
        const float* own_weights = weights + h * weight_row + place;
        mix_values(own_weights, values, mixed + h * mixed_row, [&]() INLINED { next.advance(lines); });
      });
      for (Size h = 0; h < heads; h++)
        copy(row(mixed + h * mixed_row), row(output, b, query, first_head * group + h), value_width);
    }
  });
}
