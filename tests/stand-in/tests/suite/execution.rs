//! Correct kernels give correct results, and no reports.

use std::fmt::Write;
use std::time::Instant;

use keopsc_stand_in::Geometry;

use crate::harness::{ARCHS, Gpu, compile_with, line, random_bits, random_units};

const GAUSSIAN: &str = r#"
KERNEL __launch_bounds__(128) k(const float4* __restrict__ x, const float4* __restrict__ y,
                                float* __restrict__ out, long long n, long long m) {
    __shared__ float4 tile[256];
    for (long long first = blockIdx.x * 256ll; first < n; first += gridDim.x * 256ll) {
        float4 row[2];
        float sum[2] = {0, 0};
        for (int r = 0; r < 2; r++) row[r] = x[min(first + r * 128 + threadIdx.x, n - 1)];
        for (long long start = 0; start < m; start += 256) {
            int count = min(256ll, m - start);
            __syncthreads();
            for (int j = threadIdx.x; j < count; j += 128) tile[j] = y[start + j];
            __syncthreads();
            #pragma unroll 8
            for (int j = 0; j < count; j++) for (int r = 0; r < 2; r++) {
                float4 v = tile[j];
                float a = row[r].x - v.x, b = row[r].y - v.y, c = row[r].z - v.z, e;
                asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(e) : "f"(-3 * fmaf(a, a, fmaf(b, b, c * c))));
                sum[r] = fmaf(e, v.w, sum[r]);
            }
        }
        for (int r = 0; r < 2; r++) if (first + r * 128 + threadIdx.x < n) out[first + r * 128 + threadIdx.x] = sum[r];
    }
}"#;

#[test]
fn a_tiled_reduction_matches_a_dense_sum() {
    let (n, m) = (1000, 1100);
    let points = |seed, count| random_units(seed).take(4 * count).map(|x| x as f32).collect::<Vec<_>>();
    let (x, y) = (points(1, n), points(2, m));
    let term = |x: &[f32], y: &[f32]| {
        (-3.0 * (0..3).map(|d| f64::from(x[d] - y[d]).powi(2)).sum::<f64>()).exp2() * f64::from(y[3])
    };
    let expected: Vec<f64> = x.chunks(4).map(|x| y.chunks(4).map(|y| term(x, y)).sum()).collect();
    for arch in ARCHS {
        let gpu = Gpu::new(GAUSSIAN, arch);
        let (output, start) = (gpu.output::<f32>(n), Instant::now());
        gpu.run("k", line(3, 128), &[gpu.upload(&x), gpu.upload(&y), output, n as u64, m as u64]).unwrap();
        let rate = gpu.driver.counter("instructions").unwrap() as f64 / start.elapsed().as_secs_f64();
        println!("sm_{arch}: {rate:.1e} thread-instructions/s");
        for (got, want) in gpu.download::<f32>(output, n).into_iter().zip(&expected) {
            assert!((f64::from(got) / want - 1.0).abs() < 1e-5, "{got}, not {want}");
        }
        assert!(gpu.driver.reports().is_empty());
    }
}

/// Expressions in the 64-bit `a` and `b`, which are `(int)` as `i` and `j`, and `(unsigned)` as `u` and `v`.
type IntegerCase = (&'static str, fn(i64, i64) -> i64);
const INTEGERS: &[IntegerCase] = &[
    ("a / b", |a, b| a / b),
    ("a % b", |a, b| a % b),
    ("(U)a / (U)b", |a, b| (a as u64 / b as u64) as i64),
    ("(U)a % 1000003", |a, _| (a as u64 % 1_000_003) as i64),
    ("a / 7", |a, _| a / 7),
    ("i / j", |a, b| (a as i32 / b as i32).into()),
    ("i % 10", |a, _| (a as i32 % 10).into()),
    ("u % v", |a, b| (a as u32 % b as u32).into()),
    ("(U)a * b - a", |a, b| a.wrapping_mul(b).wrapping_sub(a)),
    ("(long long)i * j + (U)a", |a, b| (i64::from(a as i32) * i64::from(b as i32)).wrapping_add(a)),
    ("(U)u * v", |a, b| (u64::from(a as u32) * u64::from(b as u32)) as i64),
    ("u * v + u", |a, b| (a as u32).wrapping_mul(b as u32).wrapping_add(a as u32).into()),
    ("__mul64hi(a, b)", |a, b| ((i128::from(a) * i128::from(b)) >> 64) as i64),
    ("__umul64hi(a, b)", |a, b| ((u128::from(a as u64) * u128::from(b as u64)) >> 64) as i64),
    ("min(a, b) ^ max(i, j) ^ min(u, v)", |a, b| {
        a.min(b) ^ i64::from((a as i32).max(b as i32)) ^ i64::from((a as u32).min(b as u32))
    }),
    ("abs(i)", |a, _| (a as i32).abs().into()),
    ("a >> (b & 63)", |a, b| a >> (b & 63)),
    ("i >> (j & 31)", |a, b| (a as i32 >> (b & 31)).into()),
    ("(u << (v & 31)) >> 3", |a, b| ((a as u32) << (b & 31) >> 3).into()),
    ("(u >> 5) & 127", |a, _| a >> 5 & 127),
    ("(int)(u << 7) >> 20", |a, _| ((a as i32) << 7 >> 20).into()),
    ("(short)a * (signed char)b", |a, b| i64::from(a as i16) * i64::from(b as i8)),
    ("__popcll(a) + 100 * __clz(i)", |a, _| (a.count_ones() + 100 * (a as u32).leading_zeros()).into()),
    ("__ffs(i)", |a, _| if a as u32 == 0 { 0 } else { (a.trailing_zeros() + 1).into() }),
    ("__funnelshift_l(u, u, v)", |a, b| (a as u32).rotate_left(b as u32).into()),
    ("__byte_perm(u, 0, 0x0123)", |a, _| (a as u32).swap_bytes().into()),
    ("(i < j) != (u < v) || a == b", |a, b| {
        (((a as i32) < b as i32) != ((a as u32) < b as u32) || a == b).into()
    }),
];

#[test]
fn integer_arithmetic_matches_the_host() {
    let mut source = "typedef unsigned long long U;
        KERNEL k(const long long* in, long long* out) {
        long long a = in[2 * threadIdx.x], b = in[2 * threadIdx.x + 1];
        int i = a, j = b; unsigned u = a, v = b; out += threadIdx.x;"
        .to_owned();
    for (n, (expression, _)) in INTEGERS.iter().enumerate() {
        writeln!(source, "out[{n} * 500] = {expression};").unwrap();
    }
    source.push('}');
    let sizes = random_bits(1).map(|bits| bits as i64 >> (bits % 61));
    let inputs: Vec<i64> = sizes.filter(|&value| value as i32 != 0).take(1000).collect();
    for arch in ARCHS {
        let gpu = Gpu::new(&source, arch);
        let output = gpu.output::<i64>(500 * INTEGERS.len());
        gpu.run("k", line(1, 500), &[gpu.upload(&inputs), output]).unwrap();
        let results = gpu.download::<i64>(output, 500 * INTEGERS.len());
        for ((expression, reference), results) in INTEGERS.iter().zip(results.chunks(500)) {
            for (pair, &got) in inputs.chunks(2).zip(results) {
                assert_eq!(got, reference(pair[0], pair[1]), "sm_{arch}: {expression} at {pair:?}");
            }
        }
    }
}

#[test]
fn moves_keep_every_bit_of_a_float() {
    let source = "KERNEL k(const double* in, double* out, float2* spare, int flip) {
        __shared__ float2 halves[64];
        int t = threadIdx.x;
        float high = __int_as_float(__double2hiint(in[t])), low = __int_as_float(__double2loint(in[t]));
        spare[t] = flip & t ? make_float2(high, low) : make_float2(low, high);
        __syncthreads();
        halves[t ^ 63] = spare[t ^ 63];
        __syncthreads();
        float2 h = halves[t];
        out[t] = __hiloint2double(__float_as_int(flip & t ? h.x : h.y), __float_as_int(flip & t ? h.y : h.x));
    }";
    // Signalling and quiet NaNs, and subnormals, in both halves.
    let halves =
        [0x7f80_0001, 0xffa5_5aa5, 0x7fc0_1234, 1, 0x8000_0000, 0x7ff0_0000, 0xfff4_0001, 0x3f80_0000u64];
    let inputs: Vec<u64> = halves.iter().flat_map(|high| halves.map(|low| high << 32 | low)).collect();
    for arch in ARCHS {
        let gpu = Gpu::new(source, arch);
        let output = gpu.output::<u64>(64);
        gpu.run("k", line(1, 64), &[gpu.upload(&inputs), output, gpu.output::<u64>(64), 1]).unwrap();
        assert_eq!(gpu.download::<u64>(output, 64), inputs);
    }
}

#[test]
fn calls_reach_every_state_space_through_generic_pointers() {
    let source = "struct Table { const int* columns[3]; long long bias; };
    struct Pair { int sum; double half; };
    __constant__ int weights[3] = {2, 3, 5};
    __device__ int offset = 7;
    __device__ int* offset_pointer = &offset;
    __device__ __noinline__ Pair add(const int* p, int n) {
        int sum = 0;
        for (int i = 0; i < n; i++) sum += p[i];
        return {sum, sum / 2.0};
    }
    __device__ __noinline__ int pick(Table table, int c) { return add(table.columns[c], 1).sum; }
    __device__ __noinline__ int bias(const Table& table) { return table.bias; }
    KERNEL k(Table table, const __grid_constant__ Table same, int* out) {
        __shared__ int shared[40];
        int t = threadIdx.x, local[5];
        for (int i = 0; i < 5; i++) local[i] = t * i;
        shared[t] = t;
        __syncthreads();
        const int* p = t % 3 == 0 ? shared : t % 3 == 1 ? local : table.columns[t % 2];
        Pair pair = add(p, t % 5);
        out[t] = pair.sum + (int)(2 * pair.half) + pick(table, t % 3) * weights[t % 3] + bias(same) + *offset_pointer;
    }";
    let columns = [[1, 2, 3, 4], [10, 20, 30, 40], [100, 200, 300, 400]];
    let expected = |t: i32| {
        let element = |i: i32| [i, t * i, columns[t as usize % 2][i as usize]][t as usize % 3];
        2 * (0..t % 5).map(element).sum::<i32>() + [2, 30, 500][t as usize % 3] + 1000 + 7
    };
    for arch in ARCHS {
        let gpu = Gpu::new(source, arch);
        let ([a, b, c], output) = (columns.map(|column| gpu.upload(&column)), gpu.output::<i32>(40));
        gpu.run("k", line(1, 40), &[a, b, c, 0, a, b, c, 1000, output]).unwrap();
        assert_eq!(gpu.download::<i32>(output, 40), (0..40).map(expected).collect::<Vec<_>>());
    }
}

#[test]
fn divergent_loops_and_switches_run_each_thread_its_own_way() {
    let source = "KERNEL k(unsigned* out) {
        unsigned n = threadIdx.x + 1, code = 0;
        while (n != 1) {
            switch (n % 8) {
                case 0: code += 3; break;      case 1: code *= 5; break;    case 2: code ^= n; break;
                case 3: code /= n; break;      case 4: code -= 9; break;    case 5: code <<= 1; break;
                case 6: code %= n + 7; break;  default: code = ~code;
            }
            n = n % 2 ? 3 * n + 1 : n / 2;
        }
        out[threadIdx.x] = code;
    }";
    let expected = |start: u32| {
        let steps = std::iter::successors(Some(start), |n| Some(if n % 2 == 1 { 3 * n + 1 } else { n / 2 }));
        steps.take_while(|&n| n != 1).fold(0u32, |c, n| {
            [c.wrapping_add(3), c.wrapping_mul(5), c ^ n, c / n, c.wrapping_sub(9), c << 1, c % (n + 7), !c]
                [n as usize % 8]
        })
    };
    for arch in ARCHS {
        let gpu = Gpu::new(source, arch);
        let output = gpu.output::<u32>(70);
        gpu.run("k", line(1, 70), &[output]).unwrap();
        assert_eq!(gpu.download::<u32>(output, 70), (1..=70).map(expected).collect::<Vec<_>>());
    }
}

#[test]
fn ptx_text_runs_on_a_grid_of_three_dimensions() {
    let source = "KERNEL k(int* out) {
        int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
        int id = ((block * blockDim.z + threadIdx.z) * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
        out[id] = id;
    }";
    let gpu = Gpu::load(&compile_with(source, &["-arch=compute_75", "-lineinfo"]), 90);
    let output = gpu.output::<i32>(24 * 42);
    gpu.run("k", Geometry { grid: [2, 3, 4], block: [7, 2, 3], dynamic_shared_bytes: 0 }, &[output]).unwrap();
    assert_eq!(gpu.download::<i32>(output, 24 * 42), (0..24 * 42).collect::<Vec<_>>());
}
