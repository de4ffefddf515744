
// One warp compares the products with plain arithmetic. Each thread says whether its results agree to single precision.
INLINE float test_value(int point, int k) { return (point * 37 + k * 101 + point * k * 13) % 1009 / 504.7f - 0.4f; }

// Writes 32 rows and 8 columns, whose records have 48 slots.
OUTLINE void write_points(real *rows, real *columns, int len, bool is_split) {
  __syncthreads();
#pragma unroll 1
  for (int k = 0; k < len; k++) {
#pragma unroll 1
    for (int point = threadIdx.x; point < 32 + 8; point += 32) {
      const float value = test_value(point, k);
      const int next = point < 32 ? LANES : 1;
      real *to = (point < 32 ? rows + point : columns + (point - 32) * 48) + (is_split ? k / 2 * 4 + k % 2 : k) * next;
      if (is_split) to[0] = split(value, 0).x, to[2 * next] = split(value, 0).z;
      else to[0] = value;
    }
  }
  __syncthreads();
}

OUTLINE bool is_product(real found, int row, int column, int len) {
  double plain = 0, size = 0;
#pragma unroll 1
  for (int k = 0; k < len; k++) {
    const double term = (double)test_value(threadIdx.x / 4 + 8 * row, k) * test_value(32 + threadIdx.x % 4 + 4 * column, k);
    plain += term, size += fabs(term);
  }
  return fabs(found - plain) <= 3e-6 * size;
}

// The checks below take small whole numbers, whose products are exact in every precision.
INLINE int whole_value(int point, int k) { return (point * 37 + k * 101 + point * k * 13) % 31 - 15; }

#ifdef CHECKS_BF16
INLINE bool multiplies_halves(real *rows, real *columns) {
  __syncthreads();
  LOOP for (int k = 0; k < 16; k++) {
    rows[k * LANES + threadIdx.x] = pack_halves(whole_value(threadIdx.x, 2 * k), whole_value(threadIdx.x, 2 * k + 1));
    if (threadIdx.x < 8) columns[threadIdx.x * 48 + k] = pack_halves(whole_value(32 + threadIdx.x, 2 * k), whole_value(32 + threadIdx.x, 2 * k + 1));
  }
  __syncthreads();
  const real *const own[2] = {rows + threadIdx.x / 4, rows + threadIdx.x / 4 + 8};
  real product[2][2];
  ShortProduct<Bf16, 2, 16, true>(own).multiply(product, columns, 48, 8);
  LOOP for (int k = 0; k < 32; k++) {
#pragma unroll
    for (int n = 0; n < 4; n++) product[n / 2][n % 2] -= whole_value(threadIdx.x / 4 + n / 2 * 8, k) * whole_value(32 + threadIdx.x % 4 + n % 2 * 4, k);
  }
  return product[0][0] == 0 && product[0][1] == 0 && product[1][0] == 0 && product[1][1] == 0;
}
#endif

#ifdef CHECKS_SUMS
// One pair of each row falls back.
template <Precision P> INLINE bool adds_up(real *columns) {
  const int LEN = P == Exact ? 16 : 32, g = threadIdx.x / 4, q = threadIdx.x % 4;
  __syncthreads();
  LOOP for (int column = 0; column < 8; column++) columns[column * 48 + threadIdx.x] = whole_value(column, threadIdx.x);
  __syncthreads();
  real scalars[2][2] = {{(real)whole_value(g, q), (real)whole_value(g, q + 4)}, {(real)whole_value(g + 8, q), (real)whole_value(g + 8, q + 4)}};
  const mask skips[2][2] = {{q == g, q + 4 == g}, {q == g, q + 4 == g}};
  const real *const rows[2] = {};
  TensorSums<P, 2, LEN> sums;
  sums.template fall_back<LEN, false, true, false>(scalars, skips, rows, columns, 48);
  sums.add(scalars, columns, 48, 8);
  bool agree = true;
#pragma unroll
  for (int k = 0; k < LEN / 2; k++) {
    const int row = k % 2, component = k / 2 * 4 + q;
    int plain = 0;
    LOOP for (int column = 0; column < 8; column++) {
      const int low = P == Exact && column != g ? whole_value(column, LEN + component) : 0;
      plain += whole_value(g + 8 * row, column) * (whole_value(column, component) + low);
    }
    agree &= sums.at[row][k / 2] == plain;
  }
  return agree;
}
#endif

extern "C" __global__ void check_products(int *verdicts) {
  __shared__ __align__(16) real rows[48 * LANES], columns[8 * 48];
  __shared__ Stages<8> stages;
  const real *const own[2] = {rows + threadIdx.x / 4, rows + threadIdx.x / 4 + 8};
  real split_product[2][2], last_product[2][1], streamed_product[2][2];
  write_points(rows, columns, 24, true);
  ShortProduct<Exact, 2, 48, true>(own).multiply(split_product, columns, 48, 8);
  ShortProduct<Exact, 2, 48, false>(own).multiply(last_product, columns, 48, 8);
  write_points(rows, columns, 48, false);
  StreamedProduct<Exact, 32, 2, 8, 48>(stages, own, columns, 48, 8).take(streamed_product);
  bool agree = is_product(last_product[0][0], 0, 0, 24) & is_product(last_product[1][0], 1, 0, 24);
#pragma unroll
  for (int k = 0; k < 4; k++)
    agree &= is_product(split_product[k / 2][k % 2], k / 2, k % 2, 24) & is_product(streamed_product[k / 2][k % 2], k / 2, k % 2, 48);
#ifdef CHECKS_BF16
  agree &= multiplies_halves(rows, columns);
#endif
#ifdef CHECKS_SUMS
  agree &= adds_up<CHECKS_SUMS>(columns);
#endif
  verdicts[threadIdx.x] = agree;
}
