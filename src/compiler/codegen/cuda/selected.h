// The pairs that indices select, as sorted keys: a row's number in the whole batch times (columns + 1), plus a column.

// The indices have `dim` entries for each of the `owners` of a batch element, and name one of its `others`. Each owner gets
// `padded` keys. If the owners are the rows, a key with no pair stays in its row, after the last column.
extern "C" __global__ void list_pairs(const long long *indices, unsigned long long *keys, long long count, long long dim,
                                      long long padded, long long owners, long long others, long long are_rows) {
  const long long place = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (place >= count) return;
  const long long point = quotient(place, padded), entry = place - point * padded, batch = quotient(point, owners);
  const long long index = entry < dim ? indices[point * dim + entry] : -1;
  if (are_rows) keys[place] = point * (others + 1) + (index < 0 ? others : index);
  else keys[place] = index < 0 ? ~0ULL : (batch * others + index) * (owners + 1) + point - batch * owners;
}

// The columns that one row visits in an interval of the column panel. With no keys, it visits them all.
struct Selected {
  const unsigned long long *keys;
  long long at, end, origin, latest;

  INLINE long long first_from(long long count, unsigned long long key) const {
    long long low = 0;
    LOOP while (count > 0) {
      const long long half = count / 2;
      if (keys[low + half] < key) low += half + 1, count -= half + 1;
      else count = half;
    }
    return low;
  }

  INLINE Selected(const Work &work, const Item &item, long long row, long long interval)
      : keys(work.keys), at(work.first_of(item, interval)), end(work.end_of(item, interval)), latest(-1) {
    if (!keys || at >= end) return;
    origin = (item.batch * work.all_rows + row) * (work.columns + 1) + item.shift;
    at = first_from(work.key_count, origin + at), end = first_from(work.key_count, origin + end);
  }

  // Several components of a row may have selected one column.
  INLINE bool next(int &column) {
    LOOP while (at < end) {
      const long long place = keys ? keys[at] - origin : at;
      at++;
      if (place != latest) return column = latest = place, true;
    }
    return false;
  }
};
