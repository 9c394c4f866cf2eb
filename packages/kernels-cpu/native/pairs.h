// Which keys a block of queries sees, and their scores. A tile of scores is (keys, queries): each query has a lane,
// so the softmax needs no sum across lanes.

constexpr Size kQueries = W == 4 ? 16 : 4 * W, kKeys = 96;

// What `segments` and `key_segments` hold along their third axis. A call has the first one, two or three.
enum Id { kSegment, kBranch, kPosition };

// The tensors and numbers that both passes begin with. Positions are far from overflowing an int32.
struct Attention {
  const Tensor &q, &k, &v, &bias, &mask, &segments, &key_segments, &states;
  bool causal, has_branches, has_positions;
  Size window, position_window, shift;  // A window counts either indices or positions. The other is 0.
  float scale, softcap, dropout;
  int32_t least_draw;
  Size batch = q.shape[0], length = q.shape[1], heads = q.shape[2], keys = k.shape[1], key_heads = k.shape[2];
  Size group = heads / key_heads, blocks = parts(length, kQueries), height = padded(keys, 2);
  Size width = padded(q.shape[3], W), value_width = padded(v.shape[3], W);

  Attention(const Tensor* t, const double* n)
      : q(t[0]),
        k(t[1]),
        v(t[2]),
        bias(t[3]),
        mask(t[4]),
        segments(t[5]),
        key_segments(t[6]),
        states(t[7]),
        causal(n[0]),
        has_branches(segments.shape[2] > kBranch),
        has_positions(segments.shape[2] > kPosition),
        window(has_positions ? 0 : n[1]),
        position_window(has_positions ? n[1] : 0),
        shift(t[8].data ? *cell<int32_t>(t[8]) : Size(n[2])),
        scale(n[3]),
        softcap(n[4]),
        dropout(n[5]),
        least_draw(n[6]) {}

  static Rows rows(const Tensor& x, Size b, Size h, Size first, Size count) {
    return {row(x, b, first, h), x.strides[1], least(count, x.shape[1] - first), x.shape[3]};
  }
};

// The keys of a tile. Both numbers are even, and a count of 0 means that no tile is left.
struct Keys {
  Size first, count;
};

// Which of a vector of queries see a key, by order, window and segment. Its fields stay in registers.
struct Sight {
  Ints positions, segments;
  const int32_t* key_segments;
  Size stride, keys;
  int32_t least_ahead, window;

  INLINE Ints operator()(Size key) const {
    if (key >= keys) return Ints{};
    Ints ahead = positions - int32_t(key), seen = (ahead >= least_ahead) & (ahead < window);
    return key_segments ? seen & (segments == key_segments[key * stride]) : seen;
  }
};

struct Block {
  const Attention& a;
  Size b, h, first, count;
  Size begin = 0, end = a.keys;  // No other key is seen. `begin` is even.
  int32_t segments[kQueries] = {}, states[kQueries] = {};
  int32_t branches[kQueries], positions[kQueries];  // Set only if the call has branches.

  Block(const Attention& a, Size b, Size h, Size block)
      : a(a), b(b), h(h), first(block * kQueries), count(least(kQueries, a.length - first)) {
    if (a.causal) end = least(end, first + count + a.shift);
    if (a.window) begin = most<Size>(0, first + a.shift - a.window + 1);
    for (Size i = 0; i < count && a.states.data; i++) states[i] = *cell<int32_t>(a.states, b, h, first + i);
    if (a.segments.data) {
      for (Size i = 0; i < kQueries; i++) segments[i] = *cell<int32_t>(a.segments, b, first + least(i, count - 1));
      for (Size start = begin; begin < end && ((begin > start && same(begin, begin - 1)) || !has(begin));) begin++;
      for (Size stop = end; begin < end && ((end < stop && same(end - 1, end)) || !has(end - 1));) end--;
    }
    for (Size i = 0; i < kQueries && a.has_branches; i++) {
      Size query = first + least(i, count - 1);
      branches[i] = *cell<int32_t>(a.segments, b, query, kBranch);
      positions[i] = a.has_positions ? *cell<int32_t>(a.segments, b, query, kPosition) : 0;
    }
    begin = begin < end ? begin & ~1 : end;
  }

  int32_t segment(Size key) const { return *cell<int32_t>(a.key_segments, b, key); }
  int32_t branch(Size key) const { return *cell<int32_t>(a.key_segments, b, key, kBranch); }
  int32_t position(Size key) const { return *cell<int32_t>(a.key_segments, b, key, kPosition); }
  bool same(Size key, Size other) const { return segment(key) == segment(other); }

  bool has(Size key) const {
    bool found = false;
    for (Size i = 0; i < count; i++) found |= segments[i] == segment(key);
    return found;
  }

  // The next tile, from an even key on.
  INLINE Keys tile_from(Size key) const {
    if (key >= end) return {key, 0};
    return a.has_branches ? tile_among_branches(key) : Keys{key, padded(least(kKeys, end - key), 2)};
  }

  // It begins and ends at keys that some query may see, so the other branches between them and the prefix are skipped.
  __attribute__((noinline)) Keys tile_among_branches(Size from) const {
    Size known = -1;
    int32_t nearest = 0;  // What `least_position` gives for the key `known`, and for all of its segment and branch.
    auto is_seen = [&](Size key) INLINED {
      if (known < 0 || !same(key, known) || branch(key) != branch(known)) known = key, nearest = least_position(key);
      return nearest != INT32_MAX && (!a.has_positions || Size(nearest) - position(key) < a.position_window);
    };
    while (from < end && !is_seen(from)) from++;
    if (from == end) return {end, 0};
    Size start = from & ~1, stop = least(start + kKeys, end);
    while (!is_seen(stop - 1)) stop--;
    return {start, padded(stop - start, 2)};
  }

  // Among the queries whose segment and branch let them see this key. INT32_MAX if there is none.
  int32_t least_position(Size key) const {
    int32_t found = INT32_MAX, its_segment = segment(key), its_branch = branch(key);
    for (Size i = 0; i < kQueries; i++) {
      bool sees = (segments[i] == its_segment) & ((its_branch == 0) | (branches[i] == its_branch));
      found = least(found, sees ? positions[i] : INT32_MAX);
    }
    return found;
  }

  // Whether the branches, and the window over their positions, hide none of these keys from any query.
  __attribute__((noinline)) bool branches_hide_none(Size key, Size keys) const {
    int32_t differs = 0, farthest = positions[0];
    for (Size i = 0; i < kQueries; i++) differs |= branches[i] ^ branches[0], farthest = most(farthest, positions[i]);
    for (Size j = key; j < key + keys; j++) {
      if (branch(j) && (differs || branch(j) != branches[0])) return false;
      if (a.has_positions && Size(farthest) - position(j) >= a.position_window) return false;
    }
    return true;
  }

  // Whether every query sees each of these keys, and scores are only scaled.
  bool is_plain(Size key, Size keys) const {
    if (a.bias.data || a.mask.data || a.softcap || key + keys > a.keys) return false;
    if (a.causal && key + keys - 1 > first + a.shift) return false;
    if (a.window && key <= first + count - 1 + a.shift - a.window) return false;
    int32_t differs = 0;
    for (Size i = 0; i < count && a.segments.data; i++) differs |= segments[i] ^ segments[0];
    for (Size i = 0; i < keys && a.segments.data; i++) differs |= segment(key + i) ^ segments[0];
    return !differs && (!a.has_branches || branches_hide_none(key, keys));
  }

  // Whether scores are only scaled, and hidden as `sight` says.
  bool needs_only_sight() const { return !(a.bias.data || a.mask.data || a.softcap || a.has_branches); }

  INLINE Sight sight(Size at) const {
    return {lanes() + int32_t(first + at + a.shift),
            load<Ints>(segments + at),
            a.segments.data ? cell<int32_t>(a.key_segments, b) : nullptr,
            a.key_segments.strides[1],
            a.keys,
            a.causal ? 0 : INT32_MIN,
            a.window ? int32_t(a.window) : INT32_MAX};
  }

  // Turns the products of one key with the queries from `at` into scores, and returns their slope.
  INLINE Floats score(Floats& x, Size key, Size at) const {
    x *= a.scale;
    Floats slope = cap_softly(x, a.softcap) * a.scale;
    if (key >= a.keys) return x = splat(-INFINITY), slope;
    Ints seen = sight(at)(key);
    if (a.has_branches) {
      if (branch(key)) seen &= load<Ints>(branches + at) == branch(key);
      if (a.has_positions) seen &= load<Ints>(positions + at) - position(key) < int32_t(a.position_window);
    }
    if (a.bias.data || a.mask.data) x = with_arrays(x, key, at);
    return x = seen ? x : splat(-INFINITY), slope;
  }

  __attribute__((noinline)) Floats with_arrays(Floats x, Size key, Size at) const {
    for (Size i = 0; i < least<Size>(W, count - at); i++) {
      if (a.bias.data) x[i] += *cell<float>(a.bias, b, h, first + at + i, key);
      if (a.mask.data && !*cell<char>(a.mask, b, h, first + at + i, key)) x[i] = -INFINITY;
    }
    return x;
  }

  // What dropout multiplies by. The hash is that of meshwright.kernels.masks.
  INLINE Floats kept(Size key, Size at) const {
    Words x = load<Words>(states + at) + uint32_t(key);
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return (Ints)((x ^ x >> 16) & 0xffffff) >= a.least_draw ? splat(1 / (1 - a.dropout)) : Floats{};
  }
};
