// Chains of dependent operations, whose answers the host has worked out. sm_chains.py has the same
// chains in numpy. Every block does the same work, and enters what it found under its SM.
typedef unsigned int u32;
typedef unsigned long long u64;

enum { INTEGER, FLOAT, DOUBLE, SPECIAL, SHUFFLE, SHARED, HALF, BFLOAT, TENSOR, WIDE_TENSOR };
enum { BLOCK = 256, STEPS = 48, SETS = 4, SMS_MAX = 1024 };
constexpr u32 ODD = 0x9e3779b1;

struct Record {
    u32 blocks, wrong, index, actual, signature_max, inverse_signature_max;
};

float one_to_two(u32 bits) { return __uint_as_float(bits & 0x7fffff | 0x3f800000); }

double one_to_two(u32 high, u32 low) { return __hiloint2double(high & 0xfffff | 0x3ff00000, low); }

// What the approximate units return is known only to within a tolerance, so it is rounded to the
// whole number that it must be near. Their exact bits go into `raw`, on which all SMs must agree.
u32 special(u32 x, u32 &raw) {
    float n = (float)(x % 1021 + 2), angle = n * (1.f / 512), f = one_to_two(x);
    float near[] = {__fdividef(n * f, f), rsqrtf(n * n) * n * n, __expf(__logf(n)),
                    n * (__sinf(angle) * __sinf(angle) + __cosf(angle) * __cosf(angle))};
    u32 result = __float_as_uint(__fsqrt_rn(f)) + __float_as_uint(__fdiv_rn(n, f));
    for (float value : near) {
        result = result * ODD + __float2int_rn(value);
        raw = raw * ODD + __float_as_uint(value);
    }
    return result;
}

// A card that lacks one of the units below never runs its chain.
u32 half_step(u32 x, u32 y) {
    u32 fused = 0, rest = 0;
#if __CUDA_ARCH__ >= 530
    auto pair = [](u32 bits) { return bits & 0x03ff03ff | 0x3c003c00; };
    u32 a = pair(x), b = pair(y >> 6), c = pair(x >> 6);
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(fused) : "r"(a), "r"(b), "r"(c));
    asm("mul.rn.f16x2 %0, %1, %2;" : "=r"(rest) : "r"(a), "r"(c));
    asm("sub.rn.f16x2 %0, %1, %2;" : "=r"(rest) : "r"(rest), "r"(b));
#endif
    return fused * ODD + rest;
}

u32 bfloat_step(u32 x, u32 y) {
    u32 fused = 0;
#if __CUDA_ARCH__ >= 800
    auto pair = [](u32 bits) { return bits & 0x007f007f | 0x3f803f80; };
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(fused) : "r"(pair(x)), "r"(pair(y >> 9)), "r"(pair(x >> 9)));
#endif
    return fused;
}

int field(u32 bits, int skipped, int width) { return (int)(bits << skipped) >> (32 - width); }

enum { FP16, BF16, TF32 };

template <int FORMAT> u32 packed(float low, float high) {
    u32 both = __float_as_uint(low) >> 16 | __float_as_uint(high) & 0xffff0000;
    if (FORMAT == FP16)
        asm("{.reg .f16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h};}"
            : "=r"(both) : "f"(low), "f"(high));
    return both;
}

// A product of 16 x 8 x 8 whole numbers. Every sum is under 2^24, and so is exact in any order.
template <int FORMAT> u32 floats_step(u32 x, u32 y) {
    const int bits = FORMAT == BF16 ? 8 : 11;
    float a[] = {(float)field(x, 0, bits), (float)field(x, 10, bits), (float)field(y, 0, bits), (float)field(y, 10, bits)};
    float b[] = {(float)field(x, 21, bits), (float)field(y, 21, bits)}, d[4];
    d[0] = d[1] = field(x, 5, 22), d[2] = d[3] = field(y, 5, 22);
#define CELLS "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
#define PAIRS "r"(packed<FORMAT>(a[0], a[1])), "r"(packed<FORMAT>(a[2], a[3])), "r"(packed<FORMAT>(b[0], b[1]))
#define BITS(value) "r"(__float_as_uint(value))
#if __CUDA_ARCH__ >= 750
    if (FORMAT == FP16)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                     : CELLS : PAIRS);
#endif
#if __CUDA_ARCH__ >= 800
    if (FORMAT == BF16)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
                     : CELLS : PAIRS);
    if (FORMAT == TF32)
        asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
                     : CELLS : BITS(a[0]), BITS(a[2]), BITS(a[1]), BITS(a[3]), BITS(b[0]), BITS(b[1]));
#endif
    u32 result = 0;
    // Adding zero turns -0, which is as right as 0, into 0.
    for (int i = 3; i >= 0; i--) result = result * ODD + __float_as_uint(__fadd_rn(d[i], 0.f));
    return result;
}

u32 tensor_step(u32 x, u32 y) {
    int d[] = {(int)y >> 2, (int)x >> 2};
#if __CUDA_ARCH__ >= 750
    asm volatile("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%2}, {%3}, {%0,%1};"
                 : "+r"(d[0]), "+r"(d[1]) : "r"(x), "r"(y));
#endif
    return floats_step<FP16>(x, y) * ODD + d[0] + d[1] * ODD;
}

u32 wide_tensor_step(u32 x, u32 y) {
    double d[] = {(double)y, (double)x};
#if __CUDA_ARCH__ >= 800
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
                 : "+d"(d[0]), "+d"(d[1]) : "d"((double)field(x, 0, 24)), "d"((double)field(y, 0, 24)));
#endif
    u32 doubles = 0;
    for (int i = 1; i >= 0; i--) doubles = (doubles * ODD + __double2hiint(d[i])) * ODD + __double2loint(d[i]);
    return (floats_step<BF16>(x, y) * ODD + floats_step<TF32>(y, x)) * ODD + doubles;
}

template <int KIND> u32 chain(u32 x, u32 *shared, u32 &raw) {
    u32 t = threadIdx.x;
    for (u32 step = 0; step < STEPS; step++) {
        u32 y = x * ODD + step, result;
        if (KIND == INTEGER) {
            result = (__umulhi(x, y) ^ __funnelshift_l(x, x, 7)) + __popc(y) + x / (y >> 20 | 1) + min(x, y);
        } else if (KIND == FLOAT) {
            float a = one_to_two(x), b = one_to_two(y >> 9), c = one_to_two(x >> 9);
            result = __float_as_uint(__fmaf_rn(a, b, c)) ^ __float_as_uint(__fadd_rn(__fmul_rn(a, c), -b)) << 3;
        } else if (KIND == DOUBLE) {
            double a = one_to_two(x, y), b = one_to_two(y >> 12, x), sum = __dadd_rn(__dmul_rn(a, b), -b);
            result = __double2hiint(sum) * ODD + __double2loint(sum);
        } else if (KIND == SPECIAL) {
            result = special(x, raw);
        } else if (KIND == SHUFFLE) {
            result = __shfl_xor_sync(~0u, x, step % 31 + 1) * ODD + __shfl_sync(~0u, y, t + step) +
                     __ballot_sync(~0u, x >> 15 & 1);
        } else if (KIND == HALF) {
            result = half_step(x, y);
        } else if (KIND == BFLOAT) {
            result = bfloat_step(x, y);
        } else if (KIND == TENSOR) {
            result = tensor_step(x, y);
        } else if (KIND == WIDE_TENSOR) {
            result = wide_tensor_step(x, y);
        } else {
            // Each step has its own kilobyte, so one barrier a step is enough.
            shared[step * BLOCK + t] = x;
            __syncthreads();
            result = shared[step * BLOCK + (t * (2 * step + 1) + 37) % BLOCK];
        }
        x = (y ^ y >> 15) + result;
    }
    return x;
}

template <int KIND>
void check(const volatile u32 *inputs, const u32 *expected, u32 repeats, Record *records, u32 *shared) {
    u32 sm, raw = 0;
    for (u32 repeat = 0; repeat < repeats; repeat++) {
        u32 index = repeat % SETS * BLOCK + threadIdx.x;
        u32 result = chain<KIND>(inputs[index], shared, raw);
        asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
        if (result != expected[index] && atomicAdd(&records[sm % SMS_MAX].wrong, 1) == 0)
            records[sm % SMS_MAX].index = index, records[sm % SMS_MAX].actual = result;
    }
    Record &record = records[sm % SMS_MAX];
    if (KIND == SPECIAL) {
        if (threadIdx.x == 0) shared[0] = 0;
        __syncthreads();
        atomicAdd(&shared[0], raw);
        __syncthreads();
        raw = shared[0];
    }
    if (threadIdx.x) return;
    atomicAdd(&record.blocks, 1);
    atomicMax(&record.signature_max, raw);
    atomicMax(&record.inverse_signature_max, ~raw);
}

extern "C" __global__ void chains(u32 kind, const u32 *inputs, const u32 *expected, u32 repeats, Record *records) {
    __shared__ u32 shared[STEPS * BLOCK];
    switch (kind) {
        case INTEGER: check<INTEGER>(inputs, expected, repeats, records, shared); break;
        case FLOAT: check<FLOAT>(inputs, expected, repeats, records, shared); break;
        case DOUBLE: check<DOUBLE>(inputs, expected, repeats, records, shared); break;
        case SPECIAL: check<SPECIAL>(inputs, expected, repeats, records, shared); break;
        case SHUFFLE: check<SHUFFLE>(inputs, expected, repeats, records, shared); break;
        case SHARED: check<SHARED>(inputs, expected, repeats, records, shared); break;
        case HALF: check<HALF>(inputs, expected, repeats, records, shared); break;
        case BFLOAT: check<BFLOAT>(inputs, expected, repeats, records, shared); break;
        case TENSOR: check<TENSOR>(inputs, expected, repeats, records, shared); break;
        case WIDE_TENSOR: check<WIDE_TENSOR>(inputs, expected, repeats, records, shared); break;
    }
}
