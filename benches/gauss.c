// Gaussian sums written by hand for AVX-512 and AVX2: the speed that generated code is held against.
//
// Rows lie in vector lanes and columns are broadcast. Unlike keopsc, these kernels take packed inputs, need finite
// values and sizes that are multiples of their tiles, and sum without compensation.
#include <immintrin.h>
#include <omp.h>

#define UNROLLED(index, count) _Pragma("GCC unroll 16") for (int index = 0; index < (count); index++)

enum { MAX_DIM = 256, PEAK_CHAINS = 12 };

#if defined __AVX512DQ__

// Register tiles, in vectors of rows and in columns.
enum { LANES = 16, NARROW_ROWS = 8, WIDE_ROWS = 4, WIDE_COLUMNS = 4 };
typedef __m512_u floats;

static inline floats exp2_of(floats t) {
    floats f = _mm512_reduce_ps(t, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
    // Minimax on [0, 1], to a relative error of 8e-8.
    floats p = f * 1.87757670e-3f + 8.98934050e-3f;
    p = p * f + 5.58263172e-2f;
    p = p * f + 2.40153618e-1f;
    p = p * f + 6.93153073e-1f;
    p = p * f + 9.99999925e-1f;
    return _mm512_scalef_ps(p, t);
}

#elif defined __AVX2__ && defined __FMA__

enum { LANES = 8, NARROW_ROWS = 6, WIDE_ROWS = 3, WIDE_COLUMNS = 4 };
typedef __m256_u floats;

static inline floats exp2_of(floats t) {
    // Negative floats grow in size with their bits, and the integer minimum leaves the multipliers free.
    t = (floats)_mm256_min_epu32((__m256i)t, (__m256i)_mm256_set1_ps(-125.0f));
    // Adding 1.5 * 2^23 rounds to a whole number, which lands in the low bits.
    floats shifted = t + 0x1.8p23f;
    floats f = t - (shifted - 0x1.8p23f);
    // Minimax on [-1/2, 1/2], to a relative error of 8e-8.
    floats p = f * 1.32764721e-3f + 9.67554166e-3f;
    p = p * f + 5.55071328e-2f;
    p = p * f + 2.40221197e-1f;
    p = p * f + 6.93146967e-1f;
    p = p * f + 1.00000007f;
    return (floats)_mm256_add_epi32((__m256i)p, _mm256_slli_epi32((__m256i)shifted, 23));
}

#else
#error "these kernels need AVX2 or AVX-512"
#endif

static inline floats load(const float *from) { return *(const floats *)from; }

// out[i] = sum over j of 2^(scale * |x_i - y_j|^2) * b[j]. x is 3 by n, and y is m by 3.
void gauss_narrow(long n, long m, const float *x, const float *y, const float *b, float scale, float *out) {
#pragma omp parallel for schedule(dynamic)
    for (long i = 0; i < n; i += NARROW_ROWS * LANES) {
        floats rows[NARROW_ROWS][3], sums[NARROW_ROWS] = {0};
        UNROLLED(r, NARROW_ROWS) UNROLLED(d, 3) rows[r][d] = load(x + d * n + i + r * LANES);
        for (long j = 0; j < m; j++) {
            const float *column = y + 3 * j;
            UNROLLED(r, NARROW_ROWS) {
                floats u = rows[r][0] - column[0], v = rows[r][1] - column[1], w = rows[r][2] - column[2];
                sums[r] += exp2_of((u * u + v * v + w * w) * scale) * b[j];
            }
        }
        UNROLLED(r, NARROW_ROWS) *(floats *)(out + i + r * LANES) = sums[r];
    }
}

// out[i] = sum over j of 2^(row_terms[i] + column_terms[j] + (x_i | y_j)) * b[j]. x is dim by n, and y is m by dim.
void gauss_wide(long n, long m, long dim, const float *x, const float *row_terms, const float *y,
                const float *column_terms, const float *b, float *out) {
#pragma omp parallel for schedule(dynamic)
    for (long i = 0; i < n; i += WIDE_ROWS * LANES) {
        _Alignas(64) floats rows[MAX_DIM][WIDE_ROWS];
        floats sums[WIDE_ROWS] = {0};
        for (long d = 0; d < dim; d++) UNROLLED(r, WIDE_ROWS) rows[d][r] = load(x + d * n + i + r * LANES);
        for (long j = 0; j < m; j += WIDE_COLUMNS) {
            floats tile[WIDE_COLUMNS][WIDE_ROWS];
            UNROLLED(c, WIDE_COLUMNS) UNROLLED(r, WIDE_ROWS) {
                tile[c][r] = load(row_terms + i + r * LANES) + column_terms[j + c];
            }
            for (long d = 0; d < dim; d++) {
                UNROLLED(c, WIDE_COLUMNS) UNROLLED(r, WIDE_ROWS) tile[c][r] += rows[d][r] * y[(j + c) * dim + d];
            }
            UNROLLED(c, WIDE_COLUMNS) UNROLLED(r, WIDE_ROWS) sums[r] += exp2_of(tile[c][r]) * b[j + c];
        }
        UNROLLED(r, WIDE_ROWS) *(floats *)(out + i + r * LANES) = sums[r];
    }
}

// The sizes of the tiles, in rows and columns, for the caller to pad to.
const int tile_rows[2] = {NARROW_ROWS * LANES, WIDE_ROWS * LANES}, tile_columns = WIDE_COLUMNS;

// Runs independent chains of FMAs on every core, and returns the floating-point operations done.
double fma_chains(long steps) {
    double operations = 0;
#pragma omp parallel reduction(+ : operations)
    {
        floats chains[PEAK_CHAINS];
        UNROLLED(c, PEAK_CHAINS) chains[c] = (floats){0} + (float)(c + 2);
        for (long step = 0; step < steps; step++) UNROLLED(c, PEAK_CHAINS) chains[c] = chains[c] * 0.75f + 0.3f;
        // Without a use, the compiler would drop the chains.
        UNROLLED(c, PEAK_CHAINS) __asm__ volatile("" : : "v"(chains[c]));
        operations += 2.0 * LANES * PEAK_CHAINS * steps;
    }
    return operations;
}
