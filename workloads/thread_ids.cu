// Each thread visits the record of its flat id, or with `per_block` the record of its block's.
// The record after the last takes the visits of ids that should not exist.
struct Record {
    unsigned visits, id, thread[3], block[3];
};

extern "C" __global__ void visit(Record *records, unsigned count, unsigned key, unsigned per_block) {
    typedef unsigned long long u64;
    u64 thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
    u64 block = blockIdx.x + gridDim.x * (blockIdx.y + u64(gridDim.y) * blockIdx.z);
    u64 id = per_block ? block : block * (blockDim.x * blockDim.y * blockDim.z) + thread;
    Record &record = records[id < count ? id : count];
    atomicAdd(&record.visits, 1);
    if (per_block && thread) return;
    record.id = key + unsigned(id);
    record.thread[0] = key + threadIdx.x;
    record.thread[1] = key + threadIdx.y;
    record.thread[2] = key + threadIdx.z;
    record.block[0] = key + blockIdx.x;
    record.block[1] = key + blockIdx.y;
    record.block[2] = key + blockIdx.z;
}
