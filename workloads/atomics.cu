// atomicAdd on five types. Values travel as 64-bit words that hold the type's bits.
typedef unsigned u32;
typedef unsigned long long u64;

template <class T> __device__ T from_bits(u64 bits) {
    T value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

template <class T> __device__ u64 to_bits(T value) {
    u64 bits = 0;
    memcpy(&bits, &value, sizeof value);
    return bits;
}

template <class T> __device__ T add(T *cell, T step) { return atomicAdd(cell, step); }

#if __CUDA_ARCH__ < 600  // Maxwell has no such instruction
template <> __device__ double add(double *cell, double step) {
    u64 seen = *(u64 *)cell, assumed;
    for (u32 tries = 0; tries < 1u << 24; tries++) {
        assumed = seen;
        seen = atomicCAS((u64 *)cell, assumed, to_bits(from_bits<double>(assumed) + step));
        if (seen == assumed) break;
    }
    return from_bits<double>(seen);
}
#endif

// Calls body(T(), Flag<returned>()) for the variant that atomics.py numbers so.
template <bool B> struct Flag { static constexpr bool value = B; };
template <class Body> __device__ void with_variant(u32 variant, Body body) {
    switch (variant) {
    case 0: return body(int(), Flag<true>());
    case 1: return body(int(), Flag<false>());
    case 2: return body(u32(), Flag<true>());
    case 3: return body(u32(), Flag<false>());
    case 4: return body(u64(), Flag<true>());
    case 5: return body(u64(), Flag<false>());
    case 6: return body(float(), Flag<true>());
    case 7: return body(float(), Flag<false>());
    case 8: return body(double(), Flag<true>());
    case 9: return body(double(), Flag<false>());
    }
}

// A function for each branch, never inlined: otherwise the compiler merges the nine adds into one.
template <u32 branch, class T, bool returned>
__device__ __noinline__ void add_in_branch(T *cell, u64 *slot) {
    T ticket = add(cell, T(10));
    if (returned) slot[0] = to_bits(ticket);
    slot[1] = branch;
}

// Each thread adds 10, then writes its ticket and the branch that it took to its own two words.
extern "C" __global__ void add_ten(u32 variant, u32 branches, void *cell, u64 *slots) {
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    u64 *slot = slots + 2 * thread;
    with_variant(variant, [&](auto zero, auto flag) {
        using T = decltype(zero);
        constexpr bool returned = decltype(flag)::value;
        switch (thread % branches) {
        case 0: return add_in_branch<0, T, returned>((T *)cell, slot);
        case 1: return add_in_branch<1, T, returned>((T *)cell, slot);
        case 2: return add_in_branch<2, T, returned>((T *)cell, slot);
        case 3: return add_in_branch<3, T, returned>((T *)cell, slot);
        case 4: return add_in_branch<4, T, returned>((T *)cell, slot);
        case 5: return add_in_branch<5, T, returned>((T *)cell, slot);
        case 6: return add_in_branch<6, T, returned>((T *)cell, slot);
        case 7: return add_in_branch<7, T, returned>((T *)cell, slot);
        case 8: return add_in_branch<8, T, returned>((T *)cell, slot);
        }
    });
}

// One-to-one in either half of the ticket, so a single wrong half always changes a hash-sum.
__device__ u32 hash(u64 ticket, u32 key) {
    u32 x = (u32(ticket) ^ key) + u32(ticket >> 32) * 0x9E3779B1u;
    x = (x ^ x >> 16) * 0x85EBCA6Bu;
    x = (x ^ x >> 13) * 0xC2B2AE35u;
    return x ^ x >> 16;
}

// Every thread of a warp must call this.
__device__ void add_to_sum(u64 *sum, u64 part) {
    for (int distance = 16; distance; distance /= 2) part += __shfl_down_sync(~0u, part, distance);
    if (threadIdx.x % 32 == 0) atomicAdd(sum, part);
}

// Makes `adds` adds, dealt evenly over mask + 1 cells. Returned tickets are hashed into `sum`,
// weighted by their cell so that one cell's ticket cannot stand in for another's.
extern "C" __global__ void flood(u32 variant, void *cells, u32 mask, u32 adds, u64 step, u32 key,
                                 u64 *sum) {
    with_variant(variant, [&](auto zero, auto flag) {
        using T = decltype(zero);
        constexpr bool returned = decltype(flag)::value;
        u64 part = 0;
        for (u32 i = blockIdx.x * blockDim.x + threadIdx.x; i < adds; i += gridDim.x * blockDim.x) {
            u32 cell = i & mask;
            T ticket = add((T *)cells + cell, from_bits<T>(step));
            if (returned) part += u64(hash(to_bits(ticket), key)) * (2 * cell + 1);
        }
        if (returned) add_to_sum(sum, part);
    });
}

template <class T> __device__ T nth(T start, T step, u32 n) { return start + T(n) * step; }
template <> __device__ int nth(int start, int step, u32 n) { return nth<u32>(start, step, n); }

// Sets every cell to `start`, and works out by arithmetic alone the hash-sum that the flood must
// reach once each cell has given out `tickets` tickets. The cells' weights add up to count^2.
extern "C" __global__ void prepare(u32 variant, void *cells, u32 count, u32 tickets, u64 start,
                                   u64 step, u32 key, u64 *sum) {
    with_variant(variant, [&](auto zero, auto flag) {
        using T = decltype(zero);
        u32 first = blockIdx.x * blockDim.x + threadIdx.x, stride = gridDim.x * blockDim.x;
        for (u32 i = first; i < count; i += stride) ((T *)cells)[i] = from_bits<T>(start);
        if (!decltype(flag)::value) return;
        u64 part = 0;
        for (u32 n = first; n < tickets; n += stride)
            part += hash(to_bits(nth(from_bits<T>(start), from_bits<T>(step), n)), key);
        add_to_sum(sum, part * count * count);
    });
}
