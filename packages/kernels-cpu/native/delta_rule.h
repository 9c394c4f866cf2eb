// The gated delta rule in chunks (Yang et al., 2024, arXiv:2412.06464), all in f32. A task takes one head of one
// sequence, whose state stays in the cache. With S the state before a chunk, and D[i, j] the decay from token j to i:
//
//   R = v - from_start * (k S)
//   U = beta * (R - strictly_lower(k k' * D) U), by forward substitution
//   output = from_start * (q S) + (q k' * D) U
//   next S = from_start[-1] * S + k' (to_end * U)
//
// A document begins with a decay of 0. Decays are products and never quotients, so nothing at all passes that.

constexpr Size kSteps = 32;  // The tokens of a chunk.

// Its columns are whole vectors. Its rows are a vector apart, or those of a column would share few sets of the cache.
struct Matrix {
  float* data;
  Size columns, stride = columns + W;

  INLINE float* operator[](Size i) const { return data + i * stride; }
};

// The first `rows` of c are, or gain, those of a b, where `depth` terms are summed.
void multiply_into(Matrix c, Matrix a, Matrix b, Size rows, Size depth, bool adds = false) {
  product<false>({a.data, a.stride, 1, b.data, b.stride, c.data, c.stride, depth, adds}, rows, c.columns);
}

// The first `rows` of c gain those of a' b.
void add_transposed_product(Matrix c, Matrix a, Matrix b, Size rows, Size depth) {
  product<false>({a.data, 1, a.stride, b.data, b.stride, c.data, c.stride, depth, true}, rows, c.columns);
}

void transpose_into(Matrix to, Matrix from, Size rows) {
  transpose(from.data, from.stride, to.data, to.stride, padded(rows, 4), from.columns);
}

// Row i of `to` is that of `from`, times `factor(i)`.
template <class Factor> INLINE void scale_rows(Matrix to, Matrix from, Size rows, Factor factor) {
  for (Size i = 0; i < rows; i++) {
    const float each = factor(i), *source = from[i];
    float* target = to[i];
    for (Size at = 0; at < from.columns; at += W) store(target + at, each * load(source + at));
  }
}

INLINE float inner_product(const float* a, const float* b, Size size) {
  return sum_along(size, [&](Size at, Size) INLINED { return load(a + at) * load(b + at); });
}

// A smaller decay is far under f32's rounding, and its products would be subnormal and slow.
template <class T> INLINE T flushed(T decay) { return decay < 1e-18f ? T{} : decay; }

// One head of one sequence, and the chunk of it that was loaded last. The tensors begin with q, k, v, log_decay, beta,
// segment_ids and initial_state. The numbers are the scale, and the eps of the norms or 0 for none.
struct DeltaHead {
  const Tensor* t;
  const Size b, h, key_head = h / (t[2].shape[2] / t[0].shape[2]);
  const Size length = t[0].shape[1], key_dim = t[0].shape[3], value_dim = t[2].shape[3];
  const Size key_width = padded(key_dim, W), value_width = padded(value_dim, W);
  const float scale, eps;
  float* free_memory;
  const Matrix q = matrix(kSteps, key_width), k = matrix(kSteps, key_width), k_transposed = matrix(key_width, kSteps);
  const Matrix decays = matrix(kSteps, kSteps), overlaps = matrix(kSteps, kSteps), scores = matrix(kSteps, kSteps);
  const Matrix updates = matrix(kSteps, value_width), spare = matrix(kSteps, value_width);
  float beta[kSteps], from_start[kSteps], q_factors[kSteps], k_factors[kSteps];
  Size first = 0, count = 0;

  // `memory` is zeros, and has room for `floats`, and for the further matrices that a pass takes.
  DeltaHead(const Call& call, Size task, float* memory)
      : t(call.tensors),
        b(task / t[2].shape[2]),
        h(task % t[2].shape[2]),
        scale(call.numbers[0]),
        eps(call.numbers[1]),
        free_memory(memory) {}

  static Size floats(Size rows, Size columns) { return padded(rows, W) * (padded(columns, W) + W); }
  static Size floats(const Tensor* t) {
    Size keys = t[0].shape[3], values = t[2].shape[3];
    return 2 * floats(kSteps, keys) + floats(keys, kSteps) + 3 * floats(kSteps, kSteps) + 2 * floats(kSteps, values);
  }

  Matrix matrix(Size rows, Size columns) {
    Matrix result = {free_memory, columns};
    free_memory += floats(rows, columns);
    return result;
  }

  float to_end(Size i) const { return decays[count - 1][i]; }
  float whole_decay() const { return from_start[count - 1]; }

  // A processor does not see by itself that the same head of the next tokens will follow.
  void read(const Tensor& x, Size head, Matrix to) const {
    const Size width = x.shape[3], ahead = 8 * x.strides[1] * (x.dtype == kBf16 ? 2 : 4);
    for (Size i = 0; i < count; i++) {
      const Row from = row(x, b, first + i, head);
      for (Size byte = 0; byte < width * (from.is_bf16 ? 2 : 4); byte += 64)
        __builtin_prefetch(from.data + ahead + byte);
      along(width, [&](Size at, Size n) INLINED { store(to[i] + at, from.get(at, n)); });
    }
  }

  void read_normalized(const Tensor& x, Matrix to, float* factors, float further) const {
    read(x, key_head, to);
    for (Size i = 0; i < count; i++) factors[i] = eps ? 1 / sqrtf(inner_product(to[i], to[i], key_width) + eps) : 1;
    scale_rows(to, to, count, [&](Size i) { return factors[i] * further; });
  }

  // (left k') * D. The zeros of D also hide what an earlier and longer chunk has left in `k_transposed`.
  void decayed_products(Matrix result, Matrix left) const {
    multiply_into({result.data, padded(count, W), result.stride}, left, k_transposed, count, key_dim);
    for (Size i = 0; i < count; i++)
      for (Size at = 0; at < kSteps; at += W) store(result[i] + at, load(result[i] + at) * load(decays[i] + at));
  }

  void load_keys(Size chunk) {
    first = chunk * kSteps, count = least(kSteps, length - first);
    for (Size i = 0, token = first; i < count; i++, token++) {
      bool begins = t[5].data && token && *cell<int32_t>(t[5], b, token) != *cell<int32_t>(t[5], b, token - 1);
      float decay = begins ? 0 : flushed(expf(*cell<float>(t[3], b, token, h)));
      beta[i] = *cell<float>(t[4], b, token, h);
      from_start[i] = i ? flushed(from_start[i - 1] * decay) : decay;
      for (Size at = 0; at < kSteps; at += W) {
        Floats earlier = i ? flushed(load(decays[i - 1] + at) * decay) : Floats{};
        store(decays[i] + at, lanes() == int32_t(i - at) ? splat(1) : earlier);
      }
    }
    read_normalized(t[1], k, k_factors, 1);
    transpose_into(k_transposed, k, count);
    decayed_products(overlaps, k);
    for (Size i = 0; i < count; i++) overlaps[i][i] = 0;
  }

  void load_queries() {
    read_normalized(t[0], q, q_factors, scale);
    decayed_products(scores, q);
  }

  void find_residuals(Matrix residuals, Matrix state) const {
    read(t[2], h, spare);
    multiply_into(residuals, k, state, count, key_dim);
    for (Size i = 0; i < count; i++)
      for (Size at = 0; at < value_width; at += W)
        store(residuals[i] + at, load(spare[i] + at) - from_start[i] * load(residuals[i] + at));
  }

  void find_updates(Matrix residuals) const {
    for (Size i = 0; i < count; i++) {
      Matrix recalled = {spare.data, value_width};
      if (i) multiply_into(recalled, {overlaps[i], kSteps}, updates, 1, i);
      for (Size at = 0; at < value_width; at += W)
        store(updates[i] + at, beta[i] * (load(residuals[i] + at) - (i ? load(recalled[0] + at) : Floats{})));
    }
  }

  void advance(Matrix next_state, Matrix state) const {
    scale_rows(spare, updates, count, [&](Size i) { return to_end(i); });
    scale_rows(next_state, state, key_dim, [&](Size) { return whole_decay(); });
    add_transposed_product(next_state, k, spare, key_dim, count);
  }

  void read_state(const Tensor& x, Matrix to) const {
    for (Size i = 0; i < key_dim && x.data; i++) copy(row(x, b, h, i), row(to[i]), value_dim);
  }

  void write_state(Matrix from, const Tensor& x) const {
    for (Size i = 0; i < key_dim && x.data; i++) copy(row(from[i]), row(x, b, h, i), value_dim);
  }
};

// The results are the output, and perhaps the last state.
void gated_delta_rule(const Call& call) {
  const Tensor* t = call.tensors;
  const Size keys = t[0].shape[3], values = t[2].shape[3];
  const Size floats = DeltaHead::floats(t) + DeltaHead::floats(keys, values) + DeltaHead::floats(kSteps, values);
  in_parallel(call, t[2].shape[0] * t[2].shape[2], [&](Size task) {
    Scratch memory(call, floats);
    if (!memory) return;
    clear(memory, floats);
    DeltaHead d(call, task, memory);
    const Matrix state = d.matrix(d.key_width, d.value_width), rows = d.matrix(kSteps, d.value_width);
    d.read_state(t[6], state);
    for (Size chunk = 0; chunk * kSteps < d.length; chunk++) {
      d.load_keys(chunk);
      d.load_queries();
      d.find_residuals(rows, state);
      d.find_updates(rows);
      multiply_into(rows, d.q, state, d.count, keys);
      scale_rows(rows, rows, d.count, [&](Size i) { return d.from_start[i]; });
      multiply_into(rows, d.scores, d.updates, d.count, d.count, true);
      for (Size i = 0; i < d.count; i++) copy(row(rows[i]), row(t[7], d.b, d.first + i, d.h), values);
      d.advance(state, state);
    }
    d.write_state(state, t[8]);
  });
}

// After the inputs come the gradients of the output and perhaps of the last state. The results are those of q and k
// for each value head, of v, log_decay and beta, and perhaps of the first state.
struct DeltaGradients : DeltaHead {
  const Matrix d_state = matrix(key_width, value_width), state_transposed = matrix(value_width, key_width);
  const Matrix d_output = matrix(kSteps, value_width), d_written = matrix(kSteps, value_width);
  const Matrix updates_transposed = matrix(value_width, kSteps);
  const Matrix dq = matrix(kSteps, key_width), dk = matrix(kSteps, key_width), dk_later = matrix(kSteps, key_width);
  const Matrix d_scores = matrix(kSteps, kSteps), d_overlaps = matrix(kSteps, kSteps);

  using DeltaHead::DeltaHead;

  static Size floats(const Tensor* t) {
    Size keys = t[0].shape[3], values = t[2].shape[3];
    Size (*of)(Size, Size) = DeltaHead::floats;
    return DeltaHead::floats(t) + of(keys, values) + of(values, keys) + 2 * of(kSteps, values) + of(values, kSteps) +
           3 * of(kSteps, keys) + 2 * of(kSteps, kSteps);
  }

  // The gradient of beta * R, by back substitution.
  void find_d_written() const {
    multiply_into(d_written, k, d_state, count, key_dim);
    scale_rows(d_written, d_written, count, [&](Size i) { return to_end(i); });
    add_transposed_product(d_written, scores, d_output, count, count);
    for (Size i = count; i--;) {
      if (i + 1 < count)
        add_transposed_product({d_written[i], value_width}, {overlaps[i + 1] + i, kSteps}, {spare[i + 1], value_width},
                               1, count - i - 1);
      scale_rows({spare[i], value_width}, {d_written[i], value_width}, 1, [&](Size) { return -beta[i]; });
    }
  }

  // Turns the gradient of the state after the chunk into that of the state before it, and writes those of the tokens.
  void step_back(Matrix state, Matrix residuals) const {
    read(t[7], h, d_output);
    find_d_written();
    transpose_into(updates_transposed, updates, count);
    multiply_into(d_scores, d_output, updates_transposed, count, value_dim);
    multiply_into(d_overlaps, d_written, updates_transposed, count, value_dim);
    for (Size i = 0; i < count; i++)
      *cell<float>(t[13], b, first + i, h) =
          inner_product(d_written[i], residuals[i], value_width) - inner_product(d_overlaps[i], overlaps[i], kSteps);
    scale_rows(d_overlaps, d_overlaps, count, [&](Size i) { return -beta[i]; });
    scale_rows(d_written, d_written, count, [&](Size i) { return beta[i]; });
    for (Size i = 0; i < count; i++) copy(row(d_written[i]), row(t[11], b, first + i, h), value_dim);

    // From here on, these two are the gradients of q S and of k S.
    scale_rows(d_output, d_output, count, [&](Size i) { return from_start[i]; });
    scale_rows(d_written, d_written, count, [&](Size i) { return -from_start[i]; });
    transpose_into(state_transposed, state, key_dim);
    multiply_into(dq, d_output, state_transposed, count, value_dim);
    multiply_into(dk, d_written, state_transposed, count, value_dim);
    transpose_into(state_transposed, d_state, key_dim);
    scale_rows(spare, updates, count, [&](Size i) { return to_end(i); });
    multiply_into(dk_later, spare, state_transposed, count, value_dim);
    write_d_log_decay(state);

    for (Size i = 0; i < count; i++) {
      for (Size at = 0; at < key_width; at += W) store(dk[i] + at, load(dk[i] + at) + load(dk_later[i] + at));
      for (Size at = 0; at < kSteps; at += W) {
        store(d_scores[i] + at, load(d_scores[i] + at) * load(decays[i] + at));
        store(d_overlaps[i] + at, load(d_overlaps[i] + at) * load(decays[i] + at));
      }
      d_overlaps[i][i] = 0;
    }
    for (Size i = 0; i < count; i++)
      for (Size j = 0; j < i; j++) d_overlaps[j][i] = d_overlaps[i][j];
    multiply_into(dq, d_scores, k, count, count, true);
    multiply_into(dk, d_overlaps, k, count, count, true);
    add_transposed_product(dk, d_scores, q, count, count);
    write_normalized(dq, t[0], q_factors, scale, t[9]);
    write_normalized(dk, t[1], k_factors, 1, t[10]);

    scale_rows(d_state, d_state, key_dim, [&](Size) { return whole_decay(); });
    add_transposed_product(d_state, q, d_output, key_dim, count);
    add_transposed_product(d_state, k, d_written, key_dim, count);
  }

  // A token's log_decay is in each decay that passes it: from before it, to it or beyond.
  void write_d_log_decay(Matrix state) const {
    float from_token[kSteps] = {}, from_state = 0;
    for (Size i = 0; i < key_dim; i++) from_state += inner_product(state[i], d_state[i], value_width);
    from_state *= whole_decay();
    for (Size j = 0; j < count; j++) from_token[j] = inner_product(k[j], dk_later[j], key_width);
    for (Size i = count; i--;) {
      from_state += inner_product(q[i], dq[i], key_width) + inner_product(k[i], dk[i], key_width);
      Floats passing = {};
      for (Size at = 0; at < kSteps; at += W) {
        Floats sums = load(from_token + at) + load(d_scores[i] + at) * load(scores[i] + at) +
                      load(d_overlaps[i] + at) * load(overlaps[i] + at);
        store(from_token + at, sums);
        passing += lanes() < int32_t(i - at) ? sums : Floats{};
      }
      *cell<float>(t[12], b, first + i, h) = from_state + sum(passing);
    }
  }

  // The gradient of `x`, from that of what `read_normalized` made of it.
  void write_normalized(Matrix gradient, const Tensor& x, const float* factors, float further, const Tensor& to) const {
    for (Size i = 0; i < count; i++) {
      const Row input = row(x, b, first + i, key_head), result = row(to, b, first + i, h);
      auto term = [&](Size at, Size n) INLINED { return input.get(at, n) * load(gradient[i] + at); };
      const float factor = factors[i], turn = eps ? sum_along(key_dim, term) * factor * factor : 0;
      along(key_dim, [&](Size at, Size n) INLINED {
        result.set(at, (load(gradient[i] + at) - turn * input.get(at, n)) * (factor * further), n);
      });
    }
  }
};

// Nothing was saved but the inputs: a first sweep finds each chunk's S and R again, for this head alone.
void gated_delta_rule_backward(const Call& call) {
  const Tensor* t = call.tensors;
  const Size chunks = parts(t[0].shape[1], kSteps), heads = t[2].shape[0] * t[2].shape[2];
  const Size state_floats = DeltaHead::floats(t[0].shape[3], t[2].shape[3]);
  const Size chunk_floats = state_floats + DeltaHead::floats(kSteps, t[2].shape[3]);
  const Size floats = DeltaGradients::floats(t) + chunks * chunk_floats,
             tasks = least(heads, most<Size>(call.threads, 1));
  Size next_head = 0;
  // A task takes one head after another, so that its memory is mapped and cleared only once.
  in_parallel(call, tasks, [&](Size) {
    Scratch memory(call, floats);
    if (!memory) return;
    clear(memory, floats);
    for (Size head; (head = __atomic_fetch_add(&next_head, 1, __ATOMIC_RELAXED)) < heads;) {
      clear(memory, DeltaGradients::floats(t) + state_floats);
      DeltaGradients d(call, head, memory);
      auto state = [&](Size chunk) { return Matrix{d.free_memory + chunk * chunk_floats, d.value_width}; };
      auto residuals = [&](Size chunk) { return Matrix{state(chunk).data + state_floats, d.value_width}; };
      d.read_state(t[6], state(0));
      for (Size chunk = 0; chunk < chunks; chunk++) {
        d.load_keys(chunk);
        d.find_residuals(residuals(chunk), state(chunk));
        if (chunk + 1 == chunks) break;
        d.find_updates(residuals(chunk));
        d.advance(state(chunk + 1), state(chunk));
      }
      d.read_state(t[8], d.d_state);
      for (Size chunk = chunks; chunk--;) {
        d.load_keys(chunk);
        d.load_queries();
        d.find_updates(residuals(chunk));
        d.step_back(state(chunk), residuals(chunk));
      }
      d.write_state(d.d_state, t[14]);
    }
  });
}
