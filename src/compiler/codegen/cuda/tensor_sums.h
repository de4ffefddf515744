// The sums over columns of a scalar times LEN components. The scalars are in the layout that a first product leaves them in.
// Thread q of a row gets every fourth component from q on. An exact operand has all its high parts, then all its low parts.
template <Precision P, int ROWS, int LEN> struct TensorSums {
  real at[ROWS][LEN / 4];

  INLINE TensorSums() : at{} {}

  // The whole warp must call this. `left` columns exist from `first` on; a single one for each thread may run past them.
  template <int COLUMNS> INLINE void add(const real (&scalars)[ROWS][COLUMNS], const real *first, long long record, int left) {
    const int BLOCKS = (COLUMNS + 1) / 2, own = threadIdx.x % 4, g = threadIdx.x % 32 / 4;
    // Tensor cores drop the low bits, so half a step rounds.
    const auto rounded = [](real a) { return __uint_as_float(__float_as_uint(a) + 0x1000); };
    float4 parts[BLOCKS][ROWS];
#pragma unroll
    for (int k = 0; k < BLOCKS * ROWS; k++) {
      const real *pair = scalars[k % ROWS] + k / ROWS * 2, a = pair[0], b = COLUMNS == 1 ? 0 : pair[1];
      parts[k / ROWS][k % ROWS] = P == Exact ? split(a, b) : make_float4(rounded(a), rounded(b), 0, 0);
    }
    // A step takes two words that are 16 slots apart, which spreads four columns over all the banks. A thread's slots belong to
    // different columns, so wider loads would only have to be moved apart.
    int offset = (COLUMNS == 1 ? min(own, left - 1) : own) * (int)record + g / 2 + g % 2 * 16;
    // Unless it is hidden, the compiler folds each step into it, and keeps an address for every load.
    asm("" : "+r"(offset));
    __syncwarp();
#pragma unroll
    for (int step = 0; step < LEN / 8; step++) {
      const int low = step / 4 * 8 + step % 4, apart = step / 4 < LEN / 32 ? 4 : LEN % 32 / 8, high = low + apart;
      const real *slots = first + offset - g % 2 * (16 - 4 * apart) + 4 * low;
      const auto slot = [&](int column, int part) { return slots[column % COLUMNS * 4 * record + part * LEN]; };
#pragma unroll
      for (int m = 0; m < ROWS / 2; m++) {
        // Tensor cores round toward zero, so an exact sum is made of short ones.
        float sums[4] = {at[2 * m][low], at[2 * m][high], at[2 * m + 1][low], at[2 * m + 1][high]}, fresh[4] = {};
#pragma unroll
        for (int n = 0; n < BLOCKS; n++) {
          const float4 upper = parts[n][2 * m], lower = parts[n][2 * m + 1];
          const real a = slot(2 * n, 0), b = slot(2 * n + 1, 0);
          if (P == Exact) add_products<P>(fresh, upper, lower, make_float4(a, b, slot(2 * n, 1), slot(2 * n + 1, 1)));
          else mma<P>(sums, upper.x, lower.x, upper.y, lower.y, a, b);
        }
#pragma unroll
        for (int c = 0; c < 4; c++) at[2 * m + c / 2][c % 2 ? high : low] = P == Exact ? sums[c] + fresh[c] : sums[c];
      }
    }
  }

  // Adds the skipped terms one by one, from the DIM components of their columns, less those of their rows if there are any,
  // and makes their scalars 0. The whole warp must call this.
  template <int DIM, bool HAS_ROWS, bool SCALAR_GUARDS, bool VECTOR_GUARDS, int COLUMNS>
  INLINE void fall_back(real (&scalars)[ROWS][COLUMNS], const mask (&skips)[ROWS][COLUMNS], const real *const (&rows)[ROWS],
                        const real *first, long long record) {
    mask any = false;
#pragma unroll
    for (int k = 0; k < ROWS * COLUMNS; k++) any |= skips[k % ROWS][k / ROWS];
    if (__builtin_expect(!any_in_warp(any), 1)) return;
    const int own = threadIdx.x % 4;
#pragma unroll
    for (int row = 0; row < ROWS; row++) {
      unsigned left = 0;
#pragma unroll
      for (int column = 0; column < COLUMNS; column++) left |= (unsigned)skips[row][column] << 4 * column + own;
      left |= __shfl_xor_sync(~0u, left, 1);
      left |= __shfl_xor_sync(~0u, left, 2);
      LOOP while (any_in_warp(left)) {
        const int column = 31 - __clz(left | 1);
        // Choosing by an index would put the scalars in local memory.
        unsigned bits = 0;
#pragma unroll
        for (int other = 0; other < COLUMNS; other++) {
          const bool is_taken = left >> column & column == 4 * other + own;
          bits |= is_taken ? __float_as_uint(scalars[row][other]) : 0;
          scalars[row][other] = is_taken ? 0 : scalars[row][other];
        }
        const real scalar = __uint_as_float(__shfl_sync(~0u, bits, column % 4, 4));
        if (left && !(SCALAR_GUARDS && scalar == 0)) {
#pragma unroll
          for (int k = 0; k < LEN / 4; k++) {
            const int component = 4 * k + own;
            if (4 * k + 4 > DIM && component >= DIM) continue;
            const real entry = first[column * record + component], vector = HAS_ROWS ? entry - rows[row][component * LANES] : entry;
            if (!(VECTOR_GUARDS && vector == 0)) at[row][k] = fma(scalar, vector, at[row][k]);
          }
        }
        left &= ~(1u << column);
      }
    }
  }
};
