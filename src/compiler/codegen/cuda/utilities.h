// Kernels that no formula changes: k-d orders of points, their bounding boxes, sums over axes, and gathers.
#define INLINE __device__ __forceinline__
#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

INLINE long long thread_number() { return (long long)blockIdx.x * blockDim.x + threadIdx.x; }

// A position is read from nowhere: its address is the index of the first point.
enum Element { Single, Double, Index, Position };

INLINE double read(long long address, long long element, long long at) {
  return element == Single ? ((const float *)address)[at] : element == Double ? ((const double *)address)[at]
       : element == Index ? (double)((const long long *)address)[at] : (double)(address + at);
}

INLINE void write(long long address, long long element, long long at, double value) {
  if (element == Single) ((float *)address)[at] = value;
  else ((double *)address)[at] = value;
}

// One component of every point.
struct Line {
  long long address, element, stride;
  INLINE double at(unsigned point) const { return read(address, element, point * stride); }
};

extern "C" __global__ void number_points(unsigned *points, long long count, long long first) {
  if (thread_number() < count) points[thread_number()] = first + thread_number();
}

struct Coordinates {
  struct { Line line; double origin, scale; } all[7];
  INLINE float at(int k, unsigned point) const { return (all[k].line.at(point) - all[k].origin) * all[k].scale; }
  INLINE bool are_finite(int dim, unsigned point) const {
    bool are = true;
#pragma unroll 1
    for (int k = 0; k < dim; k++) are &= isfinite(at(k, point));
    return are;
  }
};

// Keys that sort each `cell` points along their longest side, with those that are not finite last. A warp lies within one
// cell, and measures it on a sample that is the same for all the cell's warps.
extern "C" __global__ void key_points(const unsigned *points, long long count, unsigned long long *keys, long long cell, long long dim,
                                      const IN_PLACE Coordinates coordinates) {
  const long long place = thread_number(), start = place & -cell, len = min(cell, count - start), lane = threadIdx.x % 32;
  if (place - lane >= count) return;
  // Its place in each 32nd varies, or a grid would yield only a plane.
  const unsigned sample = points[start + (lane * len + len * (lane * 13 % 32) / 32) / 32];
  const bool counts = coordinates.are_finite(dim, sample);
  int longest = 0;
  float most = 0;
#pragma unroll 1
  for (int k = 0; k < dim; k++) {
    float low = counts ? coordinates.at(k, sample) : 3e38f, high = counts ? low : -3e38f;
#pragma unroll
    for (int other = 1; other < 32; other *= 2)
      low = fminf(low, __shfl_xor_sync(~0u, low, other)), high = fmaxf(high, __shfl_xor_sync(~0u, high, other));
    if (high - low > most) most = high - low, longest = k;
  }
  if (place >= count) return;
  const unsigned point = points[place], bits = __float_as_uint(coordinates.at(longest, point));
  const unsigned long long rank = coordinates.are_finite(dim, point) ? bits ^ (bits >> 31 ? ~0u : 1u << 31) : ~0u;
  keys[place] = rank << 32 | point;
}

extern "C" __global__ void take_points(unsigned *points, long long count, const unsigned long long *keys) {
  if (thread_number() < count) points[thread_number()] = keys[thread_number()];
}

struct Lines { Line all[128]; };

// For each line, and each `cell` of the points: the first value, or both bounds. Those are NaN if a value is.
extern "C" __global__ void summarise(const unsigned *points, long long count, long long cell, long long bounds, long long dim,
                                     long long out, long long element, const IN_PLACE Lines lines) {
  const unsigned cells = (count + cell - 1) / cell, number = thread_number();
  if (number >= cells * dim) return;
  const Line line = lines.all[number / cells];
  const long long start = number % cells * cell;
  double low = line.at(points[start]), high = low;
  if (!bounds) return write(out, element, number, low);
#pragma unroll 1
  for (long long place = start + 1; place < min(count, start + cell); place++) {
    const double value = line.at(points[place]);
    low = value < low | value != value ? value : low, high = value > high | value != value ? value : high;
  }
  write(out, element, 2LL * number, low), write(out, element, 2LL * number + 1, high);
}

// The kept axes, then the summed ones, each from the fastest on.
struct Axes {
  long long kept, rank;
  struct { long long len, from, to; } all[64];
  // The offsets of an entry of the axes from `first` to `end`.
  INLINE void find(long long first, long long end, unsigned long long number, long long &from, long long &to) const {
#pragma unroll 1
    for (long long axis = first; axis < end; axis++) {
      const long long index = axis + 1 < end ? number % all[axis].len : number;
      from += index * all[axis].from, to += index * all[axis].to;
      if (axis + 1 < end) number /= all[axis].len;
    }
  }
};

// Each of `count` entries gets the sum of its `terms`, and of `initial` or its old value. A `team` of threads shares the terms.
extern "C" __global__ void sum_axes(long long from, long long from_element, long long to, long long to_element, long long count,
                                    long long terms, long long team, long long adds, double initial, const IN_PLACE Axes axes) {
  const long long entry = thread_number() / team, member = thread_number() % team;
  long long first = 0, place = 0;
  axes.find(0, axes.kept, min(entry, count - 1), first, place);
  double sum = -0.0;
#pragma unroll 1
  for (long long term = member; term < terms; term += team) {
    long long at = first, unused = 0;
    axes.find(axes.kept, axes.rank, term, at, unused);
    sum += read(from, from_element, at);
  }
#pragma unroll 1
  for (int other = 1; other < team; other *= 2) sum += __shfl_xor_sync(~0u, sum, other);
  if (member == 0 && entry < count) write(to, to_element, place, sum + (adds ? read(to, to_element, place) : initial));
}

struct Strides { long long point, inner, component; };

// Between the listed points of an array and row-major records. A point of all ones names none.
extern "C" __global__ void copy_records(long long array, long long element, const unsigned *points, long long records, long long len,
                                        long long inner, long long dim, long long scatters, const IN_PLACE Strides strides) {
  const long long place = thread_number(), line = place / dim;
  if (place >= len) return;
  const unsigned point = points[line / inner];
  if (point == ~0u) return;
  const long long at = point * strides.point + line % inner * strides.inner + place % dim * strides.component;
  if (scatters) write(array, element, at, read(records, element, place));
  else write(records, element, place, read(array, element, at));
}
