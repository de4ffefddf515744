// A tile of an array of pairs, in shared memory. The block moves it in the order of the array, so that the accesses of a
// warp are coalesced whichever index runs across its lanes.
template <int THREADS, int ROWS, int COLUMNS, int DIM> struct PortTile {
  static const int LEN = ROWS * COLUMNS * DIM, AT_ONCE = 8;
  // An odd length keeps the rows in different banks.
  real values[ROWS][COLUMNS * DIM | 1];

  INLINE real &at(int row, int column, int k) { return values[row][column * DIM + k]; }

  struct Entry {
    int row, column, k;
    template <class T> INLINE Entry(const Port<T> &port, unsigned number) : k(number % DIM) {
      const bool is_row_major = llabs(port.column) <= llabs(port.lane);
      const unsigned pair = number / DIM;
      row = is_row_major ? pair / COLUMNS : pair % ROWS, column = is_row_major ? pair % COLUMNS : pair / ROWS;
    }
    INLINE bool exists(const Item &item, int count) const { return row < item.lanes && column < count; }
  };

  // The loads of several entries are on their way before the first is stored.
  INLINE void read(const Port<const real> &port, const Item &item, long long first_column, int count) {
    LOOP for (int first = threadIdx.x; first < LEN; first += AT_ONCE * THREADS) {
      real loaded[AT_ONCE];
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++) {
        const Entry entry(port, first + n * THREADS);
        loaded[n] = entry.exists(item, count) ? port.at(item.row + entry.row, first_column + entry.column, entry.k) : 0;
      }
#pragma unroll
      for (int n = 0; n < AT_ONCE; n++) {
        const Entry entry(port, first + n * THREADS);
        if (entry.exists(item, count)) at(entry.row, entry.column, entry.k) = loaded[n];
      }
    }
  }

  INLINE void write(const Port<real> &port, const Item &item, long long first_column, int count) {
    INNER_LOOP for (int number = threadIdx.x; number < LEN; number += THREADS) {
      const Entry entry(port, number);
      if (entry.exists(item, count)) port.at(item.row + entry.row, first_column + entry.column, entry.k) = at(entry.row, entry.column, entry.k);
    }
  }
};
