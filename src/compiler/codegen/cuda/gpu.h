#define INLINE __device__ __forceinline__
#define OUTLINE __device__ __noinline__
#define LOOP _Pragma("unroll 1")
// Four components of a column are then one load.
#define INNER_LOOP _Pragma("unroll 4")
#define POINT_LOOP _Pragma("unroll 8")
#define INFINITE __int_as_float(0x7f800000)
#define NOT_A_NUMBER __int_as_float(0x7fffffff)
#define LANES 32
typedef int counter;
typedef double wide;
typedef bool mask;

#if WORDS == 2
typedef float real;
// These approximations are within 2 ulp over the whole range, but for subnormal results of ex2.
INLINE real fast_exp2f(real a) { real r; asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a)); return r; }
INLINE real loose_root(real a) { real r; asm("sqrt.approx.f32 %0, %1;" : "=f"(r) : "f"(a)); return r; }
INLINE real loose_divide(real a, real b) { real r; asm("div.full.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b)); return r; }
#define exp2f fast_exp2f
INLINE double join(real low, real high) { return __hiloint2double(__float_as_int(high), __float_as_int(low)); }
INLINE real word_of(double a, int k) { return __int_as_float(k ? __double2hiint(a) : __double2loint(a)); }
INLINE double join_at(const real *from, int next) { return join(*from, from[next]); }
INLINE void split_at(real *to, int next, double a) { *to = word_of(a, 0); to[next] = word_of(a, 1); }
#else
typedef double real;
INLINE real loose_root(real a) { return sqrt(a); }
INLINE real loose_divide(real a, real b) { return a / b; }
INLINE double join(real low, real) { return low; }
INLINE double join_at(const real *from, int) { return *from; }
INLINE void split_at(real *to, int, double a) { *to = a; }
#endif
typedef real scalar;

#define CALL(function, ...) function(__VA_ARGS__)
#define is_less(a, b) ((a) < (b))
#define is_at_most(a, b) ((a) <= (b))
#define is_equal(a, b) ((a) == (b))
#define differs(a, b) ((a) != (b))
#define not_less(a, b) (!((a) < (b)))
#define IN_LANE(a) a
#define EACH_SET_LANE(m, statement) if (m) { const int lane = 0; statement; }
#define splat(a) ((real)(a))
#define splat_d(a) ((wide)(a))
#define narrow splat
#define widen_d splat_d
#define load(from) (*(from))
#define store(to, a) (*(to) = (a))
#define load_d join_at
#define store_d split_at
#define gather(first, next, step, at) (first)[(long long)(at) * (step) * (next)]
#define gather_d(first, next, step, at) join_at(&gather(first, next, step, at), next)
#define scatter(first, at, a) (gather(first, LANES, 1, at) = (a))
#define pick(m, a, b) ((m) ? (a) : (b))
#define pick_d pick
#define any_lane(m) (m)
#define absolute fabs
#define absolute_d fabs
#define round_down floor
#define round_down_d floor
#define root sqrt
#define mul_add fma
#define lesser fmin
#define greater fmax

// A panel holds, for each group of 32 lanes, each slot's lanes side by side.
INLINE long long in_panel(long long lane, long long slots) { return (lane & -LANES) * slots + (lane & (LANES - 1)); }

INLINE long long quotient(unsigned long long a, unsigned long long b) { return a / b; }

// The neighbouring threads that work on one wide point. Their number is a power of two, up to a warp.
struct Subwarp {
  int size, member;
  unsigned lanes;
  INLINE Subwarp(int size) : size(size), member(threadIdx.x & size - 1), lanes(~0u >> LANES - size << (threadIdx.x & LANES - size)) {}
  INLINE void meet() const { __syncwarp(lanes); }
};
// The others must have read the old value, and must then see the new one.
#define ONCE_FOR_SUBWARP(...) subwarp.meet(); if (subwarp.member == 0) { __VA_ARGS__ } subwarp.meet();

// Lets a kernel take the address of its argument, without a copy.
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

// An entry point's table of ports, and the host's values that it reads. They come with the launch if they fit.
template <int LEN> struct Table {
  const long long *elsewhere;
  long long words[LEN];
  INLINE const long long *start() const { return elsewhere ? elsewhere : words; }
};

// The table holds the rank and the extents of the batch. Then, for each port: its address, 1 if that counts from the
// table, and its strides across lanes, columns, components and each batch axis.
INLINE const long long *record_of(const long long *table, int number) { return table + 1 + table[0] + number * (5 + table[0]); }

template <class T> struct Port {
  T *first;
  long long lane, column, component;
  INLINE Port(const long long *table, int number, long long batch) {
    const long long *record = record_of(table, number);
    first = (T *)(record[0] + record[1] * (long long)table), lane = record[2], column = record[3], component = record[4];
#pragma unroll 1
    for (long long axis = table[0] - 1; batch > 0; axis--) {
      const long long rest = quotient(batch, table[1 + axis]);
      first += (batch - rest * table[1 + axis]) * record[5 + axis];
      batch = rest;
    }
  }
  INLINE T &at(long long i, long long j, long long k) const { return first[i * lane + j * column + k * component]; }
};

// The port of I() or J() has the index of the first point in place of an address.
INLINE long long first_position(const long long *table, int number) { return *record_of(table, number); }

// The points that some blocks of a launch work on. They are numbered through all the batch elements, which have `points` each.
template <int LEN> struct Points {
  long long blocks, first, lanes, points, subwarp_size;
  real *panel, *scratch;
  const unsigned *order;
  Table<LEN> table;
};

// One row tile, with one split of its columns. Its parameters are those of the row panel's `element`, and `shift` is the
// index of the column panel's first column.
struct Item {
  long long lane, lanes, element, split, interval, end_interval, batch, row, shift, first_column, end_column;
};

// The items of a launch: listed, or else all the row tiles of a box of rows and columns.
struct Work {
  // As `selected.h` has them, with the rows of a batch element.
  const unsigned long long *keys;
  long long key_count, all_rows;
  const long long *items, *intervals;
  long long count, splits, first_batch, first_row, rows, row_tile, row_tiles, split_unit;
  // The columns of a batch element, and those of them to visit. Then, counted through all the elements, the start of the
  // column panel and this launch's part of it.
  long long columns, first_column, end_column, panel, part, end_part;

  INLINE Item item(long long number) const {
    if (items) {
      const long long *at = items + 9 * number;
      return {at[0], at[1], at[2], at[3], at[4], at[5], at[6], at[7], at[8], 0, 0};
    }
    const unsigned tile = (unsigned)number / (unsigned)splits, element = tile / (unsigned)row_tiles;
    const long long split = number - tile * splits, row = (tile - element * row_tiles) * row_tile;
    const long long batch = first_batch + element, base = batch * columns;
    const long long first = max(base + first_column, part) - panel, end = min(base + end_column, end_part) - panel;
    const unsigned unit = splits * split_unit;
    const long long each = ((unsigned)max(end - first, 0LL) + unit - 1) / unit * split_unit;
    return {element * rows + row, min(row_tile, rows - row), element, split, 0, 1, batch, first_row + row, panel - base,
            first + split * each, min(first + (split + 1) * each, end)};
  }
  INLINE long long first_of(const Item &item, long long interval) const { return items ? intervals[2 * interval] : item.first_column; }
  INLINE long long end_of(const Item &item, long long interval) const { return items ? intervals[2 * interval + 1] : item.end_column; }
};

template <int LEN> struct Pairs {
  Work work;
  Table<LEN> table;
};

// Stores its argument. Unlike a copy from the host, that needs no wait, and a CUDA graph keeps the values.
struct Words { long long at[WRITTEN_WORDS]; };
extern "C" __global__ void write_words(long long *to, long long count, const IN_PLACE Words words) {
  if (threadIdx.x < count) to[threadIdx.x] = words.at[threadIdx.x];
}
