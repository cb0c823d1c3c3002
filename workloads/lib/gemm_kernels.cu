// Makes gemm's inputs, works out what their product must be, and checks it.
//
// A and B each hold n rows of `terms` inputs, and cell (i, j) of the product, at [j * n + i], is the dot
// product of A's row i and B's row j. Checksums are keyed sums modulo 2^32. The expected ones come
// from the keys alone: they read neither the stored inputs nor any floating-point unit.
typedef unsigned int u32;
typedef unsigned long long u64;

enum { BF16, FP16, FP32, FP64, FP8, INT8, INT32 };  // as Element in gemm_kernels.py
enum { NOT_WHOLE = 0x40000001, NONE = 0xffffffff };

u32 mix(u32 x) {
    x = (x ^ x >> 16) * 0x7feb352d;
    x = (x ^ x >> 15) * 0x846ca68b;
    return x ^ x >> 16;
}

int input(u32 key, u32 limit, u32 index) {
    return (int)__umulhi(mix(key + index), 2 * limit + 1) - (int)limit;
}

// Odd, so that no error in a single cell can cancel.
u32 weight(u32 key, u32 index) { return mix(key + index) | 1; }

u32 warp_sum(u32 x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_add_sync(0xffffffff, x);
#else
    for (int step = 16; step; step /= 2) x += __shfl_xor_sync(0xffffffff, x, step);
    return x;
#endif
}

// A float's sign, exponent and leading bits, in a narrower format. What is too small becomes 0.
u32 narrow(float x, int exponent_bits, int mantissa_bits) {
    u32 bits = __float_as_uint(x);
    int exponent = (int)(bits >> 23 & 255) - 127 + (1 << (exponent_bits - 1)) - 1;
    if (exponent <= 0) return 0;
    return (bits >> 31 << exponent_bits | exponent) << mantissa_bits |
           (bits & 0x7fffff) >> (23 - mantissa_bits);
}

// With a limit, whole numbers within it. Without, floats in (-1, 1) with every mantissa bit in use.
extern "C" __global__ void fill(u32 element, void *matrix, u32 count, u32 key, u32 limit) {
    for (u32 at = blockIdx.x * blockDim.x + threadIdx.x; at < count; at += gridDim.x * blockDim.x) {
        u32 noise = mix(key + at);
        float x = limit ? (float)input(key, limit, at) : (int)noise * 0x1p-31f;
        switch (element) {
            case BF16: ((unsigned short *)matrix)[at] = narrow(x, 8, 7); break;
            case FP16: ((unsigned short *)matrix)[at] = narrow(x, 5, 10); break;
            case FP32: ((float *)matrix)[at] = x; break;
            case FP64: ((double *)matrix)[at] = limit ? x : x + mix(noise) * 0x1p-55; break;
            case FP8: ((unsigned char *)matrix)[at] = narrow(x, 4, 3); break;
            case INT8: ((signed char *)matrix)[at] = (int)x; break;
        }
    }
}

// sums[k] += the weighted sum of a matrix's column k. The grid's y shares out the rows.
extern "C" __global__ void weigh(u32 *sums, u32 n, u32 terms, u32 key, u32 limit, u32 weight_key) {
    u32 k = blockIdx.x * blockDim.x + threadIdx.x, sum = 0;
    for (u32 row = blockIdx.y; row < n; row += gridDim.y)
        sum += weight(weight_key, row) * input(key, limit, row * terms + k);
    atomicAdd(&sums[k], sum);
}

// products[row] = that row of a matrix, times a vector. A warp takes a row.
extern "C" __global__ void project(u32 *products, u32 terms, u32 key, u32 limit, const u32 *vector) {
    u32 row = (blockIdx.x * blockDim.x + threadIdx.x) / 32, sum = 0;
    for (u32 k = threadIdx.x % 32; k < terms; k += 32) sum += vector[k] * input(key, limit, row * terms + k);
    sum = warp_sum(sum);
    if (threadIdx.x % 32 == 0) products[row] = sum;
}

// A fraction, a NaN, an infinity or a huge number counts as one that no right cell can be.
template <typename T> u32 whole(T x) {
    int value = (int)x;
    return (T)value == x && value > -(1 << 30) && value < 1 << 30 ? value : NOT_WHOLE;
}

template <typename T> struct alignas(16) Four {
    T cell[4];
};

// A warp takes 128 values of i and 32 of j.
template <typename T> void add_up(const T *product, u32 n, u32 key, u32 *sums) {
    u32 warp = (blockIdx.x * blockDim.x + threadIdx.x) / 32, lane = threadIdx.x % 32;
    u32 i = warp % (n / 128) * 128 + 4 * lane, first_j = warp / (n / 128) * 32;
    u32 weights[4], by_i[4] = {}, own_j = 0, j_weight = weight(key, n + first_j + lane);
    for (int c = 0; c < 4; c++) weights[c] = weight(key, i + c);
#pragma unroll 8
    for (u32 j = 0; j < 32; j++) {
        Four<T> four = *(const Four<T> *)(product + (u64)(first_j + j) * n + i);
        u32 by_j = 0, other = __shfl_sync(0xffffffff, j_weight, j);
        for (int c = 0; c < 4; c++) {
            u32 value = whole(four.cell[c]);
            by_i[c] += other * value;
            by_j += weights[c] * value;
        }
        by_j = warp_sum(by_j);
        if (lane == j) own_j = by_j;
    }
    for (int c = 0; c < 4; c++) atomicAdd(&sums[i + c], by_i[c]);
    atomicAdd(&sums[n + first_j + lane], own_j);
}

// sums[i] and sums[n + j] += the weighted sums of the product's row i and column j.
extern "C" __global__ void checksum(u32 element, const void *product, u32 n, u32 key, u32 *sums) {
    if (element == FP64) add_up((const double *)product, n, key, sums);
    else if (element == INT32) add_up((const int *)product, n, key, sums);
    else add_up((const float *)product, n, key, sums);
}

u64 bits_of(u32 element, const void *product, u64 at) {
    return element == FP64 ? ((const u64 *)product)[at] : ((const u32 *)product)[at];
}

// One block. It leaves `sums` at zero for the next product.
// report: wrong rows, wrong columns, a wrong cell's place and bits, and the bits of `sample`.
extern "C" __global__ void compare(u32 element, const void *product, u32 n, u32 *sums,
                                   const u32 *expected, u32 sign, u32 key_a, u32 key_b, u32 limit,
                                   u32 terms, u32 sample, u64 *report) {
    __shared__ u32 wrong[2], first_j, first_i;
    if (threadIdx.x == 0) wrong[0] = wrong[1] = 0, first_j = first_i = NONE;
    __syncthreads();
    u32 own_i = NONE;
    for (u32 at = threadIdx.x; at < 2 * n; at += blockDim.x) {
        if (sums[at] != sign * expected[at]) {
            atomicAdd(&wrong[at / n], 1);
            if (at < n) own_i = min(own_i, at);
            else atomicMin(&first_j, at - n);
        }
        sums[at] = 0;
    }
    __syncthreads();
    // With several wrong cells, a wrong row and a wrong column need not cross at one. So look.
    if (own_i != NONE && first_j != NONE) {
        u32 dot = 0;
        for (u32 k = 0; k < terms; k++)
            dot += input(key_a, limit, own_i * terms + k) * input(key_b, limit, first_j * terms + k);
        u64 at = (u64)first_j * n + own_i;
        u32 seen = element == FP64    ? whole(((const double *)product)[at])
                   : element == INT32 ? whole(((const int *)product)[at])
                                      : whole(((const float *)product)[at]);
        if (seen != sign * dot) atomicMin(&first_i, own_i);
    }
    __syncthreads();
    if (threadIdx.x) return;
    u64 at = (u64)first_j * n + first_i;
    report[0] = wrong[0];
    report[1] = wrong[1];
    report[2] = first_i == NONE ? NONE : at;
    report[3] = first_i == NONE ? 0 : bits_of(element, product, at);
    report[4] = bits_of(element, product, sample);
}

template <typename T> void match_all(T *product, const T *reference, u32 cells, T exponent, u64 *report) {
    u32 seen = 0, flat = 0, step = 4 * gridDim.x * blockDim.x;
    for (u32 at = 4 * (blockIdx.x * blockDim.x + threadIdx.x); at < cells; at += step) {
        Four<T> got = *(Four<T> *)(product + at), first = *(const Four<T> *)(reference + at);
        for (int c = 0; c < 4; c++) {
            bool finite = (got.cell[c] & exponent) != exponent;
            if ((got.cell[c] != first.cell[c] || !finite) && atomicAdd(&report[1], 1) == 0)
                report[2] = at + c, report[3] = first.cell[c], report[4] = got.cell[c];
        }
        seen += 4;
        flat += got.cell[0] == got.cell[1];
        *(Four<T> *)(product + at) = {{~(T)0, ~(T)0, ~(T)0, ~(T)0}};
    }
    seen = warp_sum(seen), flat = warp_sum(flat);
    if (threadIdx.x % 32 == 0) atomicAdd(&report[0], seen), atomicAdd(&report[5], flat);
}

// Compares a product with the first, bit for bit, and leaves NaN for the next to overwrite.
// report, from zero: cells seen, wrong cells, one's place, first bits and bits, and equal neighbours.
extern "C" __global__ void match(u32 element, void *product, const void *reference, u32 n, u64 *report) {
    if (element == FP64) match_all((u64 *)product, (const u64 *)reference, n * n, 0x7ffull << 52, report);
    else match_all((u32 *)product, (const u32 *)reference, n * n, 0xffu << 23, report);
}
