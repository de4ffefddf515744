// The thresholds that the splits of a row's top-k share, in the first one's state. A row with few splits has none.
INLINE real largest_threshold(const volatile real *state, int first, int len) {
  if (!state) return INFINITE;
  real largest = -INFINITE;
#pragma unroll 4
  for (int k = 0; k < len; k++) largest = fmax(largest, state[(first + k) * LANES]);
  return largest;
}

// The bits of a float order as a whole number does, but in reverse if it is negative.
INLINE void lower_threshold(real *state, int first, int len, mask enters, real value, real low, real high) {
  if (!state || !enters) return;
  real *slot = state + (first + (unsigned)(long long)join(low, high) % len) * LANES;
#if WORDS == 2
  const int bits = __float_as_int(value);
  if (bits >= 0) atomicMin((int *)slot, bits);
  else atomicMax((unsigned *)slot, bits);
#else
  const long long bits = __double_as_longlong(value);
  if (bits >= 0) atomicMin((long long *)slot, bits);
  else atomicMax((unsigned long long *)slot, bits);
#endif
}
