// A few rows times a dense f32 weight, which is read where it lies. A library would first copy it into its own order.

// With so few rows, a vector holds features. With more, it holds rows.
constexpr Size kFewestInColumns = 3;

void multiply_by_dots(const Call& call, Rows inputs, Rows weight, const Tensor& y) {
  by_rows(
      call, weight.count, weight.width,
      [=](Size first, Size last) {
        for (Size i = first; i < last; i++) {
          float* own = reinterpret_cast<float*>(weight.first.data) + i * weight.stride;
          for (Size j = 0; j < inputs.count; j++)
            cell<float>(y, j)[i] = sum_along(weight.width, [&](Size at, Size n) INLINED {
              __builtin_prefetch(own + at + kAhead / 4);
              return row(own).get(at, n) * inputs.get(j, at);
            });
        }
      },
      W);
}

// The third tensor is absent, or else picks one of the matrices that follow one another in the weight.
void multiply_dense(const Call& call) {
  const Tensor &x = call.tensors[0], &weights = call.tensors[1], &layer = call.tensors[2], &y = call.tensors[3];
  Size count = x.shape[0], width = x.shape[1], height = y.shape[1], stride = weights.strides[0];
  Size number = layer.data ? least<Size>(most(*cell<int32_t>(layer), 0), weights.shape[0] / height - 1) : 0;
  float* weight = cell<float>(weights, number * height);
  Rows inputs = {row(x), x.strides[0], count, width};
  if (count < kFewestInColumns) return multiply_by_dots(call, inputs, {row(weight), stride, height, width}, y);

  Size columns = padded(count, W);
  Scratch transposed(call, columns * padded(width, W));
  pack_transposed<false>(call, inputs, transposed, columns);
  if (call.out_of_memory) return;
  by_rows(
      call, height, width,
      [&](Size first, Size last) {
        Scratch sums(call, kRows * columns);
        if (!sums) return;
        for (Size start = first; start < last; start += kRows) {
          Size rows = least(kRows, last - start);
          const float* own = weight + start * stride;
          Prefetch next_rows = {reinterpret_cast<const char*>(own + rows * stride), columns};
          product<false>({own, stride, 1, transposed, columns, sums, columns, width, false}, rows, columns, 0,
                         next_rows);
          store_transposed(sums, rows, columns, y, start);
        }
      },
      kRows);
}
