
// Products on tensor cores. A component is stored as a high and a low TF32 part.
//
// Thread 4g + q of a warp has rows g, g + 8, .. and columns q, q + 4, ... Of each 8 components it supplies numbers 2q
// and 2q + 1, which are one 16-byte word: both high parts, then both low parts.
// The instruction calls those k = q and k = q + 4: any order gives the sum.
template <int ROWS, int LEN, bool HELD> struct Factor {
  const real *rows[ROWS];
  float4 held[HELD ? ROWS : 1][HELD ? LEN / 8 : 1];
  INLINE float4 read(int row, int step) const {
    const real *at = rows[row] + (16LL * step + threadIdx.x % 4 * 4) * LANES;
    return make_float4(at[0], at[LANES], at[2 * LANES], at[3 * LANES]);
  }
  INLINE Factor(const real *const (&starts)[ROWS]) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      rows[row] = starts[row];
#pragma unroll
      for (int step = 0; step < (HELD ? LEN / 8 : 0); step++) held[row][step] = read(row, step);
    }
  }
  INLINE float4 at(int row, int step) const { return HELD ? held[HELD ? row : 0][HELD ? step : 0] : read(row, step); }
};

INLINE void mma(float (&c)[4], float a0, float a1, float a2, float a3, float b0, float b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)), "r"(__float_as_uint(a3)),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

// Adds STEPS steps of 8 components. Tensor cores round toward zero, so a long sum is made of short ones.
template <int STEPS, int ROWS, int COLUMNS, int LEN, bool HELD>
INLINE void multiply_steps(real (&out)[ROWS][COLUMNS], const Factor<ROWS, LEN, HELD> &factor,
                           const float4 *const (&columns)[(COLUMNS + 1) / 2], int first) {
  float sums[(COLUMNS + 1) / 2][ROWS / 2][4] = {};
#pragma unroll(HELD ? 8 : 2)
  for (int step = first; step < first + STEPS; step++) {
#pragma unroll
    for (int m = 0; m < ROWS / 2; m++) {
      const float4 upper = factor.at(2 * m, step), lower = factor.at(2 * m + 1, step);
#pragma unroll
      for (int n = 0; n < (COLUMNS + 1) / 2; n++) {
        const float4 b = columns[n][4 * step];
        mma(sums[n][m], upper.z, lower.z, upper.w, lower.w, b.x, b.y);
        mma(sums[n][m], upper.x, lower.x, upper.y, lower.y, b.z, b.w);
        mma(sums[n][m], upper.x, lower.x, upper.y, lower.y, b.x, b.y);
      }
    }
  }
#pragma unroll
  for (int k = 0; k < ROWS * COLUMNS; k++) {
    const int row = k / COLUMNS, column = k % COLUMNS;
    const float sum = sums[column / 2][row / 2][row % 2 * 2 + column % 2];
    out[row][column] = LEN <= 64 ? sum : out[row][column] + sum;
  }
}

// The whole warp must call this. `left` columns exist from `first` on; a single one for each thread may run past them.
template <int ROWS, int COLUMNS, int LEN, bool HELD>
INLINE void multiply(real (&out)[ROWS][COLUMNS], const Factor<ROWS, LEN, HELD> &factor, const real *first, long long record, int left) {
  const int g = threadIdx.x % 32 / 4, supplied = g % 2 * 4 + g / 2;
  const float4 *columns[(COLUMNS + 1) / 2];
#pragma unroll
  for (int n = 0; n < (COLUMNS + 1) / 2; n++)
    columns[n] = (const float4 *)(first + (COLUMNS == 1 ? min(supplied, left - 1) : 8 * n + supplied) * record) + threadIdx.x % 4;
#pragma unroll
  for (int k = 0; k < ROWS * COLUMNS; k++) out[k / COLUMNS][k % COLUMNS] = 0;
  __syncwarp();
#pragma unroll 1
  for (int block = 0; block < LEN / 64; block++) multiply_steps<8>(out, factor, columns, LEN < 128 ? 0 : 8 * block);
  if (LEN % 64) multiply_steps<LEN % 64 / 8>(out, factor, columns, LEN / 64 * 8);
}
