typedef unsigned long long u64;

enum { FLIP, CLEAR, SET };

// Atomic, so that it undoes no write that a workload makes to the word's other bits.
extern "C" __global__ void upset(u64 *word, u64 mask, u64 how) {
    if (how == FLIP) atomicXor(word, mask);
    else if (how == CLEAR) atomicAnd(word, ~mask);
    else atomicOr(word, mask);
}
