
// One warp compares `multiply` with plain arithmetic. Each thread says whether its results agree to single precision.
INLINE float test_value(int point, int k) { return (point * 37 + k * 101 + point * k * 13) % 1009 / 504.7f - 0.4f; }

template <int LEN, int COLUMNS> INLINE bool products_agree(real *rows, real *columns) {
  const int lane = threadIdx.x;
  __syncthreads();
#pragma unroll 1
  for (int k = 0; k < LEN; k++) {
    const int slot = k / 2 * 4 + k % 2;
    const float x = test_value(lane, k), y = test_value(lane + 32, k);
    const float x_high = __int_as_float(__float_as_int(x) + 0x1000 & ~0x1fff), y_high = __int_as_float(__float_as_int(y) + 0x1000 & ~0x1fff);
    rows[slot * LANES + lane] = x_high, rows[(slot + 2) * LANES + lane] = x - x_high;
    if (lane < 8) columns[lane * 2 * LEN + slot] = y_high, columns[lane * 2 * LEN + slot + 2] = y - y_high;
  }
  __syncthreads();
  const Factor<2, LEN, LEN <= 64> factor({rows + lane / 4, rows + lane / 4 + 8});
  real product[2][COLUMNS];
  multiply(product, factor, columns, 2 * LEN, 8);
  bool agree = true;
#pragma unroll
  for (int entry = 0; entry < 2 * COLUMNS; entry++) {
    double plain = 0, size = 0;
#pragma unroll 1
    for (int k = 0; k < LEN; k++) {
      const double term = (double)test_value(lane / 4 + entry % 2 * 8, k) * test_value(32 + lane % 4 + entry / 2 * 4, k);
      plain += term, size += fabs(term);
    }
    agree &= fabs(product[entry % 2][entry / 2] - plain) <= 3e-6 * size;
  }
  return agree;
}

extern "C" __global__ void check_products(int *agree) {
  __shared__ __align__(16) real rows[2 * 72 * LANES], columns[2 * 72 * 8];
  const bool short_product = products_agree<16, 1>(rows, columns);
  agree[threadIdx.x] = products_agree<72, 2>(rows, columns) && short_product;
}
