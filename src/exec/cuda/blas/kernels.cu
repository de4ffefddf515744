// Dense and sparse algebra on strided matrices of f32 or f64. Every sum has a fixed order.

typedef unsigned long long u64;
typedef long long i64;

#define THREADS 256
#define ABSENT 0xffffffffu

// A view with no address holds ones.
struct View {
  u64 address;
  i64 row, column;
  u64 is_single;

  __device__ double get(i64 i, i64 j) const {
    if (!address) return 1.0;
    i64 k = i * row + j * column;
    return is_single ? (double)((const float*)address)[k] : ((const double*)address)[k];
  }

  __device__ void set(i64 i, i64 j, double value) const {
    i64 k = i * row + j * column;
    if (is_single) ((float*)address)[k] = (float)value;
    else ((double*)address)[k] = value;
  }
};

// A launch passes only arguments of 8 bytes.
#define VIEW(v) u64 v##_address, i64 v##_row, i64 v##_column, u64 v##_is_single
#define OPEN(v) const View v = {v##_address, v##_row, v##_column, v##_is_single}
#define KERNEL extern "C" __global__ void
#define THREAD ((i64)blockIdx.x * blockDim.x + threadIdx.x)
#define ENTRY \
  const i64 i = columns == 1 ? THREAD : THREAD / columns, j = THREAD - i * columns; \
  if (i >= rows) return

// As in BLAS, an operand whose coefficient is 0 is not read.
__device__ double term(double factor, View x, i64 i, i64 j) { return factor == 0.0 ? 0.0 : factor * x.get(i, j); }

KERNEL axpby(VIEW(out), i64 rows, i64 columns, double a, VIEW(x), double b, VIEW(y), VIEW(w)) {
  OPEN(out); OPEN(x); OPEN(y); OPEN(w);
  ENTRY;
  out.set(i, j, term(a, x, i, j) + term(b * w.get(i, j), y, i, j));
}

KERNEL axpby_entries(VIEW(out), i64 rows, i64 columns, VIEW(x), VIEW(a), VIEW(b)) {
  OPEN(out); OPEN(x); OPEN(a); OPEN(b);
  ENTRY;
  out.set(i, j, term(a.get(i, j), out, i, j) + term(b.get(i, j), x, i, j));
}

#define EACH(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11) f(12) f(13) f(14) f(15)
#define PAIR(k) , double a##k, double b##k
#define PICK(k) if (j == k) { a = a##k; b = b##k; }

KERNEL axpby_columns(VIEW(out), i64 rows, i64 columns, VIEW(x) EACH(PAIR)) {
  OPEN(out); OPEN(x);
  ENTRY;
  double a = 0.0, b = 0.0;
  EACH(PICK)
  if (a != 1.0 || b != 0.0) out.set(i, j, term(a, out, i, j) + term(b, x, i, j));
}

__device__ double join(u64 is_largest, double a, double b) {
  return !is_largest ? a + b : fabs(b) > a || b != b ? fabs(b) : a;
}

// Each block writes a row of `out`: its part of the dot product of each column, or of the largest magnitude.
KERNEL fold_columns(VIEW(out), i64 rows, i64 columns, VIEW(x), VIEW(y), u64 is_largest) {
  OPEN(out); OPEN(x); OPEN(y);
  __shared__ double parts[THREADS];
  const unsigned width = columns, height = THREADS / width, j = threadIdx.x % width, own = threadIdx.x / width;
  double part = 0.0;
  if (own < height)
    for (i64 i = (i64)blockIdx.x * height + own; i < rows; i += (i64)gridDim.x * height)
      part = join(is_largest, part, x.get(i, j) * y.get(i, j));
  parts[threadIdx.x] = part;
  __syncthreads();
  if (own > 0) return;
  for (unsigned k = 1; k < height; k++) part = join(is_largest, part, parts[k * width + j]);
  out.set(blockIdx.x, j, part);
}

#define TILE 32
#define TILE_COLUMNS 16
#define GEMM_WARPS 4

// A block has one tile of the result and one split of the inner axis. Tiles are summed in `real`, and their sums in f64.
// Entries of `a` that are more than `band` to the right of its diagonal count as 0, and are not read.
template <typename real>
__device__ void gemm(View out, i64 rows, i64 columns, i64 inner, i64 span, i64 band, double alpha, View a, View b, double beta) {
  __shared__ real left[TILE][TILE + 1], right[TILE][TILE_COLUMNS];
  const unsigned wide = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS, tall = (rows + TILE - 1) / TILE;
  const i64 first = (i64)(blockIdx.x % wide) * TILE_COLUMNS, top = (i64)(blockIdx.x / wide % tall) * TILE;
  const i64 split = blockIdx.x / wide / tall, end = min(min(inner, top + TILE + band), (split + 1) * span);
  const int lane = threadIdx.x % TILE, warp = threadIdx.x / TILE;
  const int height = min((i64)TILE, rows - top), width = min((i64)TILE_COLUMNS, columns - first);
  const bool by_rows = a.column == 1 || a.column == -1;
  double sums[TILE_COLUMNS / GEMM_WARPS] = {};
  for (i64 start = split * span; start < end; start += TILE) {
    const int depth = min((i64)TILE, end - start), reach = min((i64)TILE, top + band - start);
    // A warp reads along the axis that is contiguous, and all its reads are issued before the first is needed.
    const int row = by_rows ? warp : lane, column = by_rows ? lane : warp;
    const int down = by_rows ? GEMM_WARPS : 0, across = GEMM_WARPS - down;
    const real* entry = (const real*)a.address + (top + row) * a.row + (start + column) * a.column;
    real entries[TILE / GEMM_WARPS];
#pragma unroll
    for (int line = 0; line < TILE / GEMM_WARPS; line++, entry += down * a.row + across * a.column) {
      const int i = row + line * down, k = column + line * across;
      entries[line] = i < height && k < depth && k - i <= reach ? *entry : (real)0;
    }
#pragma unroll
    for (int line = 0; line < TILE / GEMM_WARPS; line++) left[row + line * down][column + line * across] = entries[line];
    if (lane < depth)
      for (int j = warp; j < width; j += GEMM_WARPS) right[lane][j] = (real)b.get(start + lane, first + j);
    __syncthreads();
#pragma unroll
    for (int own = 0; own < TILE_COLUMNS / GEMM_WARPS; own++) {
      const int j = own * GEMM_WARPS + warp;
      if (lane >= height || j >= width) continue;
      real sum = 0;
      for (int k = 0; k < depth; k++) sum = fma(left[lane][k], right[k][j], sum);
      sums[own] += sum;
    }
    __syncthreads();
  }
#pragma unroll
  for (int own = 0; own < TILE_COLUMNS / GEMM_WARPS; own++) {
    const i64 i = split * rows + top + lane, j = first + own * GEMM_WARPS + warp;
    if (lane < height && j < columns) out.set(i, j, alpha * sums[own] + term(beta, out, i, j));
  }
}

#define GEMM(name, real) \
  KERNEL __launch_bounds__(TILE * GEMM_WARPS, 6) \
  name(VIEW(out), i64 rows, i64 columns, i64 inner, i64 span, i64 band, double alpha, VIEW(a), VIEW(b), double beta) { \
    OPEN(out); OPEN(a); OPEN(b); \
    gemm<real>(out, rows, columns, inner, span, band, alpha, a, b, beta); \
  }
GEMM(gemm_f32, float)
GEMM(gemm_f64, double)

KERNEL add_splits(VIEW(out), i64 rows, i64 columns, const double* parts, i64 splits, double beta) {
  OPEN(out);
  ENTRY;
  double sum = 0.0;
  for (i64 split = 0; split < splits; split++) sum += parts[(split * rows + i) * columns + j];
  out.set(i, j, sum + term(beta, out, i, j));
}

#define DIAGONAL 64

// Forward substitution in one diagonal tile, with a block for each column and a thread for each row.
KERNEL substitute(VIEW(x), i64 rows, VIEW(lower)) {
  OPEN(x); OPEN(lower);
  __shared__ double tile[DIAGONAL][DIAGONAL + 1], known[DIAGONAL];
  const int own = threadIdx.x, size = rows;
  const bool by_rows = lower.column == 1 || lower.column == -1;
  for (int line = 0; line < size; line++) {
    const int i = by_rows ? line : own, k = by_rows ? own : line;
    if (k <= i && i < size) tile[i][k] = lower.get(i, k);
  }
  double value = own < size ? x.get(own, blockIdx.x) : 0.0;
  __syncthreads();
  for (int k = 0; k < size; k++) {
    if (own == k) known[k] = value = value / tile[k][k];
    __syncthreads();
    if (own > k && own < size) value = fma(-tile[own][k], known[k], value);
  }
  if (own < size) x.set(own, blockIdx.x, value);
}

// Without `starts` every row has `width` entries, and without `weights` they are ones.
KERNEL sparse_product(VIEW(out), i64 rows, i64 columns, VIEW(x), const u64* starts, i64 width,
                      const unsigned* indices, const double* weights) {
  OPEN(out); OPEN(x);
  ENTRY;
  const i64 end = starts ? starts[i + 1] : (i + 1) * width;
  double sum = 0.0;
  for (i64 k = starts ? starts[i] : i * width; k < end; k++)
    if (indices[k] != ABSENT) sum += (weights ? weights[k] : 1.0) * x.get(indices[k], j);
  out.set(i, j, sum);
}

// Multiplies each row by the Jacobian of the softmax that has these probabilities.
KERNEL softmax_jacobian(VIEW(x), i64 rows, i64 columns, VIEW(p), VIEW(w)) {
  OPEN(x); OPEN(p); OPEN(w);
  const i64 i = THREAD;
  if (i >= rows) return;
  double mean = 0.0;
  for (i64 j = 0; j < columns; j++) mean += x.get(i, j) * p.get(i, j);
  for (i64 j = 0; j < columns; j++) x.set(i, j, w.get(i, 0) * p.get(i, j) * (x.get(i, j) - mean));
}

// `Entrywise` describes these.
enum { EXP, MEAN_DECAY, ABS, RECIPROCAL };

KERNEL entrywise(VIEW(out), i64 rows, i64 columns, u64 function, double most) {
  OPEN(out);
  ENTRY;
  const double x = out.get(i, j), held = x > most ? most : x < -most ? -most : x;
  double y;
  if (function == ABS) y = fabs(x);
  else if (function == RECIPROCAL) y = 1.0 / x;
  else if (function == EXP) y = exp(held);
  else y = x == 0.0 ? 1.0 : -expm1(-held) / x;
  out.set(i, j, y);
}

// The scalars of conjugate gradients, after each of an iteration's three dot products. `CgState::step` explains them.
enum { NORM, LEAST, ENDING, RESIDUAL, IS_ACTIVE, HAS_OVERFLOWED, MOMENTUM, STEP, ENERGY, DOT, KEPT, ADDED };
enum { CONVERGED = 1, SINGULAR };

KERNEL cg_scalars(double* scalars, i64 columns, u64 phase, double first, double second) {
  if (THREAD >= columns) return;
#define OWN(row) scalars[row * columns + THREAD]
  const double dot = OWN(DOT);
  const bool is_active = OWN(IS_ACTIVE) != 0.0;
  int ending = 0;
  if (dot - dot != 0.0) OWN(HAS_OVERFLOWED) = 1.0;
  if (phase == 0) {
    OWN(KEPT) = OWN(MOMENTUM) = is_active && first == 0.0 ? dot / OWN(ENERGY) : 0.0;
    OWN(ADDED) = is_active;
    OWN(ENERGY) = dot;
  } else if (phase == 1) {
    const double step = OWN(ENERGY) / dot;
    if (is_active && !(step > 0.0 && step * step < first)) ending = SINGULAR;
    OWN(STEP) = is_active && !ending ? step : 0.0;
    OWN(ADDED) = -OWN(STEP);
  } else {
    if (is_active) {
      const double residual = OWN(RESIDUAL) = sqrt(dot) / OWN(NORM);
      const double least = OWN(LEAST) = fmin(OWN(LEAST), residual);
      ending = residual <= first ? CONVERGED : residual * second > least ? SINGULAR : 0;
    }
    OWN(ADDED) = OWN(RESIDUAL) == OWN(LEAST);
    OWN(KEPT) = 1.0 - OWN(ADDED);
  }
  if (ending) {
    OWN(ENDING) = ending;
    OWN(IS_ACTIVE) = 0.0;
  }
}

// A step of Cholesky's factorisation with pivoting takes two launches. `left` is what the earlier columns leave of the
// diagonal, and NaN for a row that has been a pivot. `pivot` gets the row or -1, its share of its scale, and its entry.
KERNEL choose_pivot(double* pivot, const double* left, const double* scale, i64 rows, double tolerance) {
  __shared__ double shares[THREADS];
  __shared__ i64 places[THREADS];
  double most = tolerance;
  i64 place = -1;
  for (i64 i = threadIdx.x; i < rows; i += THREADS) {
    const double share = left[i] / scale[i];
    if (share > most) { most = share; place = i; }
  }
  shares[threadIdx.x] = most;
  places[threadIdx.x] = place;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int k = 1; k < THREADS; k++)
    if (shares[k] > most) { most = shares[k]; place = places[k]; }
  pivot[0] = place;
  pivot[1] = most;
  pivot[2] = place < 0 ? 0.0 : sqrt(left[place]);
}

// Writes the panel's column after the `done` ones. Rows stay where they are.
KERNEL pivot_column(VIEW(panel), i64 rows, i64 done, VIEW(lower), double* left, const double* pivot) {
  OPEN(panel); OPEN(lower);
  const i64 i = THREAD, place = pivot[0];
  if (i >= rows) return;
  if (place < 0 || left[i] != left[i]) return panel.set(i, done, 0.0);
  double value = lower.get(max(i, place), min(i, place));
  for (i64 j = 0; j < done; j++) value = fma(-panel.get(i, j), panel.get(place, j), value);
  panel.set(i, done, i == place ? pivot[2] : value / pivot[2]);
  value = panel.get(i, done);
  left[i] = i == place ? __longlong_as_double(0x7ff8000000000000LL) : left[i] - value * value;
}
