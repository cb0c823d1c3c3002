// Pairs of blocks pass a message back and forth, ordered only by a flag, while other blocks keep
// the memory system busy. The message's loads and stores are plain, so stale copies stay in L1.
typedef unsigned u32;

enum { DEVICE_SCOPE, SYSTEM_SCOPE, FENCES };
const u32 WORDS = 1024, FLAG_STRIDE = 32, POLLS_MAX = 1 << 13, STEP = 0x9E3779B1u;

struct Tally {
    u32 arrivals, delivered, wrong, expected, actual, offset;
};

#if __CUDA_ARCH__ >= 700  // older cards have no formal memory model
__device__ u32 acquire(u32 how, u32 *flag) {
    u32 value;
    if (how == DEVICE_SCOPE)
        asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    else if (how == SYSTEM_SCOPE)
        asm volatile("ld.acquire.sys.u32 %0, [%1];" : "=r"(value) : "l"(flag) : "memory");
    else {
        value = atomicOr(flag, 0);
        __threadfence();
    }
    return value;
}

__device__ void release(u32 how, u32 *flag, u32 value) {
    if (how == DEVICE_SCOPE)
        asm volatile("st.release.gpu.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
    else if (how == SYSTEM_SCOPE)
        asm volatile("st.release.sys.u32 [%0], %1;" ::"l"(flag), "r"(value) : "memory");
    else {
        __threadfence();
        atomicExch(flag, value);
    }
}
#else
__device__ u32 acquire(u32, u32 *) { return ~0u; }
__device__ void release(u32, u32 *, u32) {}
#endif

// A pair's flag counts its turns. On turn n, every word of the message must be key + n * STEP.
extern "C" __global__ void converse(u32 how, u32 turns, u32 key, u32 *messages, u32 *flags,
                                    u32 *noise, u32 noise_words, Tally *tally) {
    // Roles go by arrival, so that partners are as a rule on the card together.
    __shared__ u32 arrival;
    if (threadIdx.x == 0) arrival = atomicAdd(&tally->arrivals, 1) % gridDim.x;  // whatever it held
    __syncthreads();
    u32 pair = arrival / 3, role = arrival % 3;
    if (role == 2) {
        u32 *own = noise + size_t(pair) * noise_words;
        for (u32 n = 0; n < 16 * turns; n++) {
            u32 i = (n * blockDim.x + threadIdx.x) * 33 % noise_words;
            atomicAdd(own + i, n);
        }
        return;
    }
    u32 *message = messages + pair * WORDS, *flag = flags + pair * FLAG_STRIDE, polls = 0;
    for (u32 turn = role; turn < turns; turn += 2) {
        bool ready = true;
        if (threadIdx.x == 0)
            while (acquire(how, flag) != turn && (ready = ++polls < POLLS_MAX)) {}
        if (!__syncthreads_and(ready)) return;  // nothing promises that the partner is running
        u32 expected = key + turn * STEP;
        for (u32 i = threadIdx.x; i < WORDS; i += blockDim.x) {
            u32 actual = message[i];
            if (actual != expected && atomicAdd(&tally->wrong, 1) == 0)
                tally->expected = expected, tally->actual = actual, tally->offset = i;
            message[i] = expected + STEP;
        }
        __syncthreads();
        if (threadIdx.x == 0) {
            release(how, flag, turn + 1);
            atomicAdd(&tally->delivered, 1);
        }
    }
}
