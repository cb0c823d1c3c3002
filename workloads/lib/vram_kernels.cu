// vram's passes over memory. Each checks what a word holds before it writes there.
typedef unsigned int u32;
typedef unsigned long long u64;

enum { COUNTING, SOLID, WALKING, RANDOM, MODULO };  // MODULO + n sets line n of every 20 apart
enum { LINE_WORDS = 16, SCATTERED_READS = 16 };

u64 scrambled(u64 x) {
    x *= 0x9e3779b97f4a7c15;
    return (x ^ x >> 32) * 0xd6e8feb86659fd93;
}

struct Fill {
    u64 kind, key, flip;

    // Whole cache lines, since memory is never written in less than a burst.
    bool sets_apart(u64 word) const { return kind >= MODULO && (u32)word / LINE_WORDS % 20 == kind - MODULO; }

    u64 at(u64 word) const {
        if (kind == COUNTING) return (key + 8 * word) ^ flip;
        if (kind == SOLID) return key ^ flip;
        if (kind == WALKING) return (1ull << (key + word) % 64) ^ flip;
        if (kind == RANDOM) return scrambled(key + word) ^ flip;
        return sets_apart(word) ? key : key ^ flip;
    }
};

// It starts at zero. A seal lets a kernel trust an address that it has read from a suspect card.
struct Report {
    u64 words, wrong, address, expected, actual, second_read, seal;
};

__noinline__ void complain(u64 *address, u64 expected, u64 actual, Report *report) {
    if (atomicAdd(&report->wrong, 1) == 0) {
        report->address = (u64)address, report->expected = expected, report->actual = actual;
        report->second_read = *(volatile u64 *)address, report->seal = ~scrambled((u64)address);
    } else {
        *address = expected;  // so that one flip counts once, even where nothing else rewrites it
    }
}

// After a pass that only checks, when the word has left the caches. A block takes a chunk's report.
extern "C" __global__ void reread(Report *reports) {
    Report &report = reports[blockIdx.x];
    if (report.wrong == 0 || report.seal != ~scrambled(report.address)) return;
    report.second_read = *(volatile u64 *)report.address;
    *(u64 *)report.address = report.expected;
}

// A block takes 2,048 words. Blocks start in order, which is what makes a pass ascend or descend.
extern "C" __global__ void sweep(u64 *memory, u64 held_kind, u64 held_key, u64 held_flip, u64 kind,
                                 u64 key, u64 flip, int write, int down, Report *report) {
    const Fill held = {held_kind, held_key, held_flip}, next = {kind, key, flip};
    const bool keeps = kind == held_kind && key == held_key;
    u64 first = 2048ull * (down ? gridDim.x - 1 - blockIdx.x : blockIdx.x) + 2 * threadIdx.x;
    ulonglong2 seen[4];
#pragma unroll
    for (int step = 0; step < 4; step++) seen[step] = *(ulonglong2 *)(memory + first + 512 * step);
#pragma unroll
    for (int step = 0; step < 4; step++) {
        u64 word = first + 512 * step, x = held.at(word), y = held.at(word + 1);
        bool right = seen[step].x == x && seen[step].y == y;
        if (seen[step].x != x) complain(memory + word, x, seen[step].x, report);
        if (seen[step].y != y) complain(memory + word + 1, y, seen[step].y, report);
        if (write && !(keeps && right && next.sets_apart(word)))
            *(ulonglong2 *)(memory + word) = {next.at(word), next.at(word + 1)};
    }
    if (threadIdx.x == 0) atomicAdd(&report->words, 2048);
}

// In the next two kernels, the word at each address holds scrambled(key + address / 8).
u64 check_word(u64 *address, u64 key, Report *report) {
    u64 expected = scrambled(key + (u64)address / 8), seen = *(volatile u64 *)address;
    if (seen != expected) complain(address, expected, seen, report);
    return expected;
}

struct Chunk {
    u64 start, words, seal;
};

// Each word is written back, so that a write which goes astray spoils another.
extern "C" __global__ void scatter(const Chunk *chunks, u32 count, u64 key, u64 seed, Report *report) {
    u64 first = seed + SCATTERED_READS * (blockIdx.x * blockDim.x + threadIdx.x);
#pragma unroll 1
    for (u32 step = 0; step < SCATTERED_READS; step++) {
        u64 choice = scrambled(scrambled(first + step));
        Chunk chunk = chunks[__umulhi(choice >> 32, count)];
        if (chunk.seal != ~scrambled(chunk.start + scrambled(chunk.words))) return;
        u64 *address = (u64 *)chunk.start + __umulhi(choice >> 8, chunk.words);
        *(volatile u64 *)address = check_word(address, key, report);
    }
    if (threadIdx.x == 0) atomicAdd(&report->words, SCATTERED_READS * blockDim.x);
}

// Each thread takes one line of its own share of a window. Discarding the line from the L2 cache
// makes each read open its row again, and leaves the line undefined until it is written.
extern "C" __global__ void hammer(u64 *window, u32 lines_each, u32 reads, u64 key, u64 seed, Report *report) {
#if __CUDA_ARCH__ >= 800
    u32 thread = blockIdx.x * blockDim.x + threadIdx.x;
    u64 *line = window + LINE_WORDS * (u64)(thread * lines_each + __umulhi(scrambled(seed + thread) >> 32, lines_each));
#pragma unroll 1
    for (u32 word = 0; word < LINE_WORDS; word++) check_word(line + word, key, report);
#pragma unroll 1
    for (u32 read = 0; read < reads; read++) {
        asm volatile("{.reg .u64 word; discard.global.L2 [%0], 128; ld.volatile.global.u64 word, [%0];}" ::"l"(line) : "memory");
        __threadfence();
    }
    for (u32 word = 0; word < LINE_WORDS; word++) line[word] = scrambled(key + (u64)(line + word) / 8);
    atomicAdd(&report->words, LINE_WORDS);
#endif
}
