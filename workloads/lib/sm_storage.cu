// Passes a table of keyed words through one kind of an SM's storage, and checks what comes out.
// Every block enters what it found under its SM. sm_storage.py says how each kernel is launched.
typedef unsigned int u32;

enum { BLOCK = 256, SMS_MAX = 1024, REGISTERS = 240, WINDOW = 8192 };
constexpr u32 ODD = 0x9e3779b1;

struct Record {
    u32 blocks, wrong, index, expected, actual, in_table, miscomputed, wrong_twice;
};

Record &own_record(Record *records) {
    u32 sm;
    asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
    return records[sm % SMS_MAX];
}

u32 word(u32 key, u32 index) {
    u32 x = (key + index) * ODD;
    return (x ^ x >> 15) * 0x846ca68b;
}

// The first wrong word that a thread sees.
struct Findings {
    u32 wrong = 0, index = 0, expected = 0, actual = 0;

    void compare(u32 at, u32 right, u32 seen) {
        if (seen != right && wrong++ == 0) index = at, expected = right, actual = seen;
    }

    // It reads that word again, past the L1 cache, so that a wrong table is not blamed on the SM.
    void enter(const volatile u32 *table, Record *records) {
        Record &record = own_record(records);
        if (wrong && atomicAdd(&record.wrong, wrong) == 0) {
            record.index = index, record.expected = expected, record.actual = actual;
            record.in_table = table[index];
        }
        if (threadIdx.x == 0) atomicAdd(&record.blocks, 1);
    }
};

#define CHECK(name) name(const u32 *table, u32 words, u32 key, u32 repeats, Record *records)

// Each word is worked out twice, so that an SM which spoils the table is not taken for bad memory.
extern "C" __global__ void make_table(u32 *table, u32 words, u32 key, u32 same_key, Record *records) {
    for (u32 at = blockIdx.x * blockDim.x + threadIdx.x; at < words; at += gridDim.x * blockDim.x) {
        u32 made = table[at] = word(key, at);
        if (made != word(same_key, at)) atomicAdd(&own_record(records).miscomputed, 1);
    }
}

// A block has all of an SM's 65,536 registers. Each step is one-to-one, so no wrong bit is lost,
// and the number of steps is not known to the compiler, which must keep every value.
extern "C" __global__ void __launch_bounds__(BLOCK, 1) CHECK(registers) {
    u32 held[REGISTERS], factor = 1, addend = 0;
#pragma unroll
    for (u32 i = 0; i < REGISTERS; i++) held[i] = table[i * BLOCK + threadIdx.x];
#pragma unroll 1
    for (u32 step = 0; step < 4 * repeats; step++) {
#pragma unroll
        for (u32 i = 0; i < REGISTERS; i++) held[i] = held[i] * ODD + step;
        factor *= ODD, addend = addend * ODD + step;
    }
    Findings findings;
#pragma unroll
    for (u32 i = 0; i < REGISTERS; i++) {
        u32 at = i * BLOCK + threadIdx.x;
        findings.compare(at, word(key, at) * factor + addend, held[i]);
    }
    findings.enter(table, records);
}

// Each word is inverted in place on every pass, and next read by another thread.
extern "C" __global__ void CHECK(shared_memory) {
    extern __shared__ u32 cells[];
    Findings findings;
    for (u32 at = threadIdx.x; at < words; at += blockDim.x) cells[at] = table[at];
    for (u32 pass = 0; pass < repeats / 2; pass++) {
        __syncthreads();
        for (u32 i = threadIdx.x; i < words; i += blockDim.x) {
            u32 at = pass % 2 ? i : words - 1 - i, seen = cells[at];
            findings.compare(at, word(key, at) ^ -(pass % 2), seen);
            cells[at] = ~seen;
        }
    }
    findings.enter(table, records);
}

// Up and down in turn, so that a pass starts with what the cache still holds, however large it is.
extern "C" __global__ void CHECK(l1_cache) {
    Findings findings;
    for (u32 pass = 0; pass < repeats / 2; pass++) {
        __syncthreads();
#pragma unroll 4
        for (u32 i = threadIdx.x; i < words; i += blockDim.x) {
            u32 at = pass % 2 ? words - 1 - i : i, seen;
            asm volatile("ld.global.ca.u32 %0, [%1];" : "=r"(seen) : "l"(table + at) : "memory");
            findings.compare(at, word(key, at), seen);
        }
    }
    findings.enter(table, records);
}

// The blocks share the table out, and take other parts on each pass, since an SM is nearer to some
// slices of the cache than to others.
extern "C" __global__ void CHECK(l2_cache) {
    Findings findings;
    for (u32 pass = 0; pass < repeats / 4; pass++) {
        u32 first = (blockIdx.x + 37 * pass) % gridDim.x * blockDim.x + threadIdx.x;
#pragma unroll 4
        for (u32 i = first; i < words; i += gridDim.x * blockDim.x) {
            u32 at = pass % 2 ? words - 1 - i : i, seen;
            asm volatile("ld.global.cg.u32 %0, [%1];" : "=r"(seen) : "l"(table + at) : "memory");
            findings.compare(at, word(key, at), seen);
        }
    }
    findings.enter(table, records);
}

#if __CUDA_ARCH__ >= 800
template <int BYTES> void copy_window(u32 *window, const u32 *from) {
    for (u32 i = BYTES / 4 * threadIdx.x; i < WINDOW; i += BYTES / 4 * blockDim.x) {
        u32 to = (u32)__cvta_generic_to_shared(window + i);
        if (BYTES == 16)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from + i) : "memory");
        else
            asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from + i), "n"(BYTES) : "memory");
    }
}
#endif

// Each copy takes the next window of the table, so what the last left behind cannot pass.
extern "C" __global__ void CHECK(async_copy) {
#if __CUDA_ARCH__ >= 800
    __shared__ __align__(16) u32 window[WINDOW];
    Findings findings;
    for (u32 pass = 0; pass < 2 * repeats; pass++) {
        u32 first = pass * WINDOW % words;
        if (pass % 3 == 0) copy_window<16>(window, table + first);
        else if (pass % 3 == 1) copy_window<8>(window, table + first);
        else copy_window<4>(window, table + first);
        asm volatile("cp.async.wait_all;" ::: "memory");
        __syncthreads();
        for (u32 i = threadIdx.x; i < WINDOW; i += blockDim.x)
            findings.compare(first + WINDOW - 1 - i, word(key, first + WINDOW - 1 - i), window[WINDOW - 1 - i]);
        __syncthreads();
    }
    findings.enter(table, records);
#endif
}

#if __CUDA_ARCH__ >= 900
void cluster_barrier() { asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory"); }

u32 in_block(const u32 *window, u32 rank) {
    u32 there;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(there) : "r"((u32)__cvta_generic_to_shared(window)), "r"(rank));
    return there;
}

u32 load(u32 address) {
    u32 seen;
    asm volatile("ld.volatile.shared::cluster.u32 %0, [%1];" : "=r"(seen) : "r"(address) : "memory");
    return seen;
}

// A block writes a window of the table into its partner's shared memory, and they take turns to read
// it. Larger clusters do not reach every SM of a chip that has some switched off.
extern "C" __global__ void __cluster_dims__(2) CHECK(cluster) {
    __shared__ u32 window[WINDOW];
    Findings findings;
    u32 rank = blockIdx.x % 2, wrong_twice = 0;  // in shared memory itself, by the fault of either SM
    cluster_barrier();  // a block's memory may be reached only while it is running
    for (u32 pass = 0; pass < repeats; pass++) {
        u32 written = 1 - rank, read = pass % 2 ? written : rank;
        u32 to = in_block(window, written), first = (pass + written) * WINDOW % words;
        for (u32 i = threadIdx.x; i < WINDOW; i += blockDim.x) {
            u32 loaded = table[first + i];
            findings.compare(first + i, word(key, first + i), loaded);
            asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(to + 4 * i), "r"(loaded) : "memory");
        }
        cluster_barrier();
        u32 from = in_block(window, read);
        first = (pass + read) * WINDOW % words;
        for (u32 i = threadIdx.x; i < WINDOW; i += blockDim.x) {
            u32 right = word(key, first + i), seen = load(from + 4 * i), again = load(from + 4 * i);
            findings.compare(first + i, right, seen);
            findings.compare(first + i, right, again);
            wrong_twice += seen != right && again != right;
        }
        cluster_barrier();
    }
    atomicAdd(&own_record(records).wrong_twice, wrong_twice);
    findings.enter(table, records);
}
#else
extern "C" __global__ void CHECK(cluster) {}
#endif
