/* A lane's sorted list of such entries, the worst first. */
OUTLINE void insert_in_lane(scalar *list, int len, scalar value, double index) {
  scalar *hole = list;
  for (; hole < list + (len - 1) * ENTRY && is_below(value, index, hole + ENTRY); hole += ENTRY)
    for (int word = 0; word <= WORDS; word++) hole[word * LANES] = hole[ENTRY + word * LANES];
  *hole = value;
  split_at(hole + LANES, LANES, index);
}

/* Shifts the lists of all the lanes at once, by value alone. A lane with a tie goes by itself. */
OUTLINE void insert(scalar *list, int len, mask enters, real value, real low, real high) {
  /* Indices are in the order of their bits, and the -1 of an empty entry is before them all. */
  const signed_word own = (signed_word)high, last = (signed_word)load(list + WORDS * LANES);
  const mask is_earlier = as_mask(own < last | own == last & (word)low < (word)load(list + LANES));
  enters &= is_less(value, load(list)) | is_equal(value, load(list)) & is_earlier;
  if (!any_lane(enters)) return;
  mask tied = is_equal(value, load(list));
  _Pragma("GCC unroll 16") for (int entry = 1; entry < len; entry++) tied |= is_equal(value, load(list + entry * ENTRY));
  const real untied = pick(enters & ~tied, value, splat(INFINITE)), fresh[] = {value, low, high};
  real kept[1 + WORDS];
  _Pragma("GCC unroll 3") for (int word = 0; word <= WORDS; word++)
    kept[word] = pick(is_less(untied, load(list)), fresh[word], load(list + word * LANES));
  _Pragma("GCC unroll 16") for (int entry = 1; entry < len; entry++) {
    const mask moves = is_less(untied, load(list + entry * ENTRY));
    _Pragma("GCC unroll 3") for (int word = 0; word <= WORDS; word++) {
      const real old = load(list + entry * ENTRY + word * LANES);
      store(list + (entry - 1) * ENTRY + word * LANES, pick(moves, old, kept[word]));
      kept[word] = pick(moves, fresh[word], old);
    }
  }
  _Pragma("GCC unroll 3") for (int word = 0; word <= WORDS; word++) store(list + (len - 1) * ENTRY + word * LANES, kept[word]);
  EACH_SET_LANE(enters & tied, insert_in_lane(list + lane, len, value[lane], join(low[lane], high[lane])));
}
