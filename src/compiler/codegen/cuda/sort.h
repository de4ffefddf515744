// A bitonic sort of 64-bit keys, within aligned runs of a power of two. Every comparison puts the lower key first, so any
// count of keys sorts as if the largest ones followed it.
#define SORTED_IN_BLOCK 2048

// The comparison of this number, in a step between the two halves of each 2 * half keys. A merge begins by mirroring.
template <class Index> __device__ __forceinline__ void compare_keys(unsigned long long *keys, Index count, Index number, Index half, bool mirrors) {
  const Index low = 2 * number - (number & (half - 1)), high = low ^ (mirrors ? 2 * half - 1 : half);
  if (high >= count) return;
  const unsigned long long a = keys[low], b = keys[high];
  if (b < a) keys[low] = b, keys[high] = a;
}

extern "C" __global__ void sort_step(unsigned long long *keys, long long count, long long half, long long mirrors) {
  compare_keys(keys, count, (long long)blockIdx.x * blockDim.x + threadIdx.x, half, mirrors);
}

// The steps that stay within a block's keys, of the merges into runs of `first_run` up to `last_run` keys.
extern "C" __global__ void sort_in_blocks(unsigned long long *keys, long long count, long long first_run, long long last_run) {
  __shared__ unsigned long long own[SORTED_IN_BLOCK];
  keys += (long long)blockIdx.x * SORTED_IN_BLOCK;
  const int len = min(count - (long long)blockIdx.x * SORTED_IN_BLOCK, (long long)SORTED_IN_BLOCK);
  for (int k = threadIdx.x; k < len; k += blockDim.x) own[k] = keys[k];
  __syncthreads();
  for (long long run = first_run; run <= last_run; run *= 2) {
    for (int half = min(run, (long long)SORTED_IN_BLOCK) / 2; half > 0; half /= 2) {
#pragma unroll 1
      for (int number = threadIdx.x; number < min(len, SORTED_IN_BLOCK / 2); number += blockDim.x) compare_keys(own, len, number, half, 2 * half == run);
      __syncthreads();
    }
  }
  for (int k = threadIdx.x; k < len; k += blockDim.x) keys[k] = own[k];
}
