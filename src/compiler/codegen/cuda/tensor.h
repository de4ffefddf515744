// Products on tensor cores. Thread 4g + q of a warp has rows g, g + 8, .. and columns q, q + 4, ...
//
// The instruction takes 8 slots, and calls the two that thread q supplies k = q and k = q + 4. Any order of the
// components gives the sum, so a thread supplies those that one 16-byte word brings it.

// What a word holds: the high and the low TF32 parts of two components, four in TF32, or eight in bf16.
enum Precision { Exact, Tf32, Bf16 };

INLINE real pack_halves(real a, real b) { return __uint_as_float(__byte_perm(__float_as_uint(a), __float_as_uint(b), 0x7632)); }
INLINE mask any_in_warp(mask a) { return __any_sync(~0u, a); }
INLINE real max_in_quad(real a) {
  a = fmaxf(a, __shfl_xor_sync(~0u, a, 1));
  return fmaxf(a, __shfl_xor_sync(~0u, a, 2));
}

// Starts to copy the first LEN words of `count` records to shared memory.
template <int THREADS, int LEN, long long RECORD> INLINE void copy_async(real *tile, const real *records, int count) {
  const unsigned to = __cvta_generic_to_shared(tile);
#pragma unroll 2
  for (unsigned k = threadIdx.x; k < count * LEN; k += THREADS) {
    const real *from = records + 4 * (LEN == RECORD ? k : k / LEN * RECORD + k % LEN);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to + 16 * k), "l"(from) : "memory");
  }
}
INLINE void wait_for_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

#define MMA(SHAPE, TYPE) \
  asm volatile("mma.sync.aligned." SHAPE ".row.col.f32." TYPE "." TYPE ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) \
      : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)), "r"(__float_as_uint(a3)), \
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)))
template <Precision P> INLINE void mma(float (&c)[4], float a0, float a1, float a2, float a3, float b0, float b1) {
  if (P == Bf16) MMA("m16n8k16", "bf16");
  else MMA("m16n8k8", "tf32");
}

// Two components: both high parts, then both low parts.
INLINE float4 split(float a, float b) {
  const auto high = [](float x) { return __uint_as_float(__float_as_uint(x) + 0x1000 & ~0x1fff); };
  return make_float4(high(a), high(b), a - high(a), b - high(b));
}

// The product of two low parts is left out.
template <Precision P> INLINE void add_products(float (&sums)[4], float4 upper, float4 lower, float4 column) {
  if (P == Exact) {
    mma<P>(sums, upper.z, lower.z, upper.w, lower.w, column.x, column.y);
    mma<P>(sums, upper.x, lower.x, upper.y, lower.y, column.z, column.w);
  } else {
    mma<P>(sums, upper.z, lower.z, upper.w, lower.w, column.z, column.w);
  }
  mma<P>(sums, upper.x, lower.x, upper.y, lower.y, column.x, column.y);
}

// Of each 8 columns, the one whose components this thread supplies.
INLINE int supplied_column() { return threadIdx.x / 4 % 2 * 4 + threadIdx.x % 32 / 8; }

// The word of a row that this thread supplies, of 16 slots.
INLINE float4 supplied_slots(const real *row, int step) {
  const real *at = row + (16LL * step + threadIdx.x % 4 * 4) * LANES;
  return make_float4(at[0], at[LANES], at[2 * LANES], at[3 * LANES]);
}

// A short product of LEN slots. The rows stay in registers if HELD.
template <Precision P, int ROWS, int LEN, bool HELD> struct ShortProduct {
  const real *rows[ROWS];
  float4 held[HELD ? ROWS : 1][LEN / 16];

  INLINE ShortProduct(const real *const (&starts)[ROWS]) {
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      rows[row] = starts[row];
#pragma unroll
      for (int step = 0; step < (HELD ? LEN / 16 : 0); step++) held[row][step] = supplied_slots(rows[row], step);
    }
  }

  INLINE float4 at(int row, int step) const { return HELD ? held[HELD ? row : 0][step] : supplied_slots(rows[row], step); }

  // The whole warp must call this. `left` columns exist from `first` on; a single one for each thread may run past them.
  template <int COLUMNS> INLINE void multiply(real (&out)[ROWS][COLUMNS], const real *first, long long record, int left) const {
    const int BLOCKS = (COLUMNS + 1) / 2;
    const float4 *columns[BLOCKS];
#pragma unroll
    for (int n = 0; n < BLOCKS; n++) {
      const int column = COLUMNS == 1 ? min(supplied_column(), left - 1) : 8 * n + supplied_column();
      columns[n] = (const float4 *)(first + column * record) + threadIdx.x % 4;
    }
    __syncwarp();
    // Tensor cores round toward zero, so a long sum is made of short ones.
    const int CHAIN = 8;
#pragma unroll
    for (int start = 0; start < LEN / 16; start += CHAIN) {
      float sums[BLOCKS][ROWS / 2][4] = {};
#pragma unroll(HELD ? CHAIN : 2)
      for (int step = start; step < (start + CHAIN < LEN / 16 ? start + CHAIN : LEN / 16); step++) {
#pragma unroll
        for (int m = 0; m < ROWS / 2; m++) {
          const float4 upper = at(2 * m, step), lower = at(2 * m + 1, step);
#pragma unroll
          for (int n = 0; n < BLOCKS; n++) add_products<P>(sums[n][m], upper, lower, columns[n][4 * step]);
        }
      }
#pragma unroll
      for (int k = 0; k < ROWS * COLUMNS; k++) {
        const int row = k / COLUMNS, column = k % COLUMNS;
        const float sum = sums[column / 2][row / 2][row % 2 * 2 + column % 2];
        out[row][column] = start ? out[row][column] + sum : sum;
      }
    }
  }
};

// Two steps of a piece of columns. A fifth word keeps those that are read together in different banks.
template <int PIECE> using Stages = float4[2][PIECE][5];

// A long product, for a whole piece of columns. They pass through shared memory 16 slots at a time. Exact ones are split
// as they are used, which halves the bytes that move.
template <Precision P, int THREADS, int ROWS, int PIECE, int LEN> struct StreamedProduct {
  real totals[ROWS][PIECE / 4];

  // The whole block must call this. `count` columns exist from `first` on.
  INLINE StreamedProduct(Stages<PIECE> &stages, const real *const (&rows)[ROWS], const real *first, long long record, int count) {
    const int COPIES = (4 * PIECE + THREADS - 1) / THREADS, STEPS = LEN / 16;
    const auto copied = [](int copy) { return (copy * THREADS + (int)threadIdx.x) / 4; };
    float4 next_rows[ROWS], next_columns[COPIES];
    const auto fetch = [&](int step) {
#pragma unroll
      for (int copy = 0; copy < COPIES; copy++)
        next_columns[copy] = ((const float4 *)(first + min(copied(copy), count - 1) * record))[4 * step + threadIdx.x % 4];
#pragma unroll
      for (int row = 0; row < ROWS; row++) next_rows[row] = supplied_slots(rows[row], step);
    };
#pragma unroll
    for (int k = 0; k < ROWS * PIECE / 4; k++) totals[k % ROWS][k / ROWS] = 0;
    fetch(0);
    __syncthreads();
#pragma unroll 1
    for (int step = 0; step < STEPS; step++) {
      float4 (&stage)[PIECE][5] = stages[step % 2];
#pragma unroll
      for (int copy = 0; copy < COPIES; copy++)
        if (4 * PIECE % THREADS == 0 || copied(copy) < PIECE) stage[copied(copy)][threadIdx.x % 4] = next_columns[copy];
      float4 own[2][ROWS];
#pragma unroll
      for (int row = 0; row < ROWS; row++)
        own[0][row] = P == Exact ? split(next_rows[row].x, next_rows[row].y) : next_rows[row], own[1][row] = split(next_rows[row].z, next_rows[row].w);
      __syncthreads();
      fetch(min(step + 1, STEPS - 1));
#pragma unroll
      for (int n = 0; n < PIECE / 8; n++) {
        const float4 word = stage[8 * n + supplied_column()][threadIdx.x % 4];
        const float4 column[2] = {P == Exact ? split(word.x, word.y) : word, split(word.z, word.w)};
#pragma unroll
        for (int m = 0; m < ROWS / 2; m++) {
          float sums[4] = {};
#pragma unroll
          for (int half = 0; half < (P == Exact ? 2 : 1); half++) add_products<P>(sums, own[half][2 * m], own[half][2 * m + 1], column[half]);
#pragma unroll
          for (int k = 0; k < 4; k++) totals[2 * m + k / 2][2 * n + k % 2] += sums[k];
        }
      }
    }
  }

  // Hands out the next columns. The others move up, since a register cannot be chosen by an index.
  template <int COLUMNS> INLINE void take(real (&out)[ROWS][COLUMNS]) {
#pragma unroll
    for (int k = 0; k < ROWS * PIECE / 4; k++) {
      const int row = k % ROWS, column = k / ROWS;
      (column < COLUMNS ? out[row][column] : totals[row][column - COLUMNS]) = totals[row][column];
    }
  }
};
