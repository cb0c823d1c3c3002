// What stressd's workloads do, written directly in C++. Prints checked operations a second.
//   baseline SECONDS MODE CORES LANES [NUMBER...]     $CUBIN names the kernels that a mode needs
#include <cuda.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <thread>
#include <vector>

#define CU(call) require((call) == CUDA_SUCCESS, #call)

using Clock = std::chrono::steady_clock;
using u32 = uint32_t;
using u64 = uint64_t;

constexpr int ELEMENTS = 1024, BYTES = 4 * ELEMENTS, PAGEABLE_LAP = 1024;

static CUcontext context;
static double seconds;
static std::atomic<bool> stopping;

static void require(bool ok, const char *what) {
    if (ok) return;
    fprintf(stderr, "baseline: %s failed\n", what);
    _Exit(1);
}

struct Lane {
    int index;
    CUstream stream;
    CUevent sleeper = nullptr;  // as in stressd, waits sleep when lanes outnumber cores
    std::mt19937 random;
    std::function<u64()> lap;

    void wait(CUstream target) const {
        if (!sleeper) return CU(cuStreamSynchronize(target));
        CU(cuEventRecord(sleeper, target));
        CU(cuEventSynchronize(sleeper));
    }
};

template <class T> static T *pinned(size_t count) {
    void *memory;
    CU(cuMemHostAlloc(&memory, count * sizeof(T), 0));
    return (T *)memory;
}

static CUdeviceptr device(size_t bytes) {
    CUdeviceptr memory;
    CU(cuMemAlloc(&memory, bytes));
    return memory;
}

static CUevent new_event() {
    CUevent event;
    CU(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING));
    return event;
}

static CUfunction kernel(const char *name) {
    CUmodule module;
    CUfunction function;
    CU(cuModuleLoad(&module, getenv("CUBIN")));
    CU(cuModuleGetFunction(&function, module, name));
    return function;
}

static std::vector<Lane> make_lanes(int count, int cores) {
    std::vector<Lane> lanes(count);
    for (int i = 0; i < count; i++) {
        lanes[i].index = i;
        lanes[i].random.seed(i);
        CU(cuStreamCreate(&lanes[i].stream, CU_STREAM_NON_BLOCKING));
        if (count > cores)
            CU(cuEventCreate(&lanes[i].sleeper, CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING));
    }
    return lanes;
}

// Lanes run laps freely. Every lap is counted, over the time until the last one ends.
static double rate(std::vector<Lane> &lanes) {
    std::atomic<u64> total{0};
    std::vector<std::thread> threads;
    auto start = Clock::now();
    for (Lane &lane : lanes)
        threads.emplace_back([&] {
            CU(cuCtxSetCurrent(context));
            CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
            CU(cuThreadExchangeStreamCaptureMode(&mode));
            while (u64 done = lane.lap()) total += done;
        });
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
    stopping = true;
    for (std::thread &thread : threads) thread.join();
    return total / std::chrono::duration<double>(Clock::now() - start).count();
}

static void expect_slot(const u32 *slot, u32 value) {
    u32 differing = 0;
    for (int i = 0; i < ELEMENTS; i++) differing |= slot[i] ^ value;
    require(!differing, "the memset check");
}

static void memsets(Lane &lane, CUstream stream, bool shared, int count, int remake_every) {
    if (!shared) remake_every *= 4;
    u32 *seen = pinned<u32>(size_t(count) * ELEMENTS);
    CUdeviceptr first_buffer = device(BYTES);
    CUevent first_event = new_event();
    lane.lap = [=, &lane, values = std::vector<u32>(count)]() mutable -> u64 {
        if (stopping) return 0;
        for (u32 &value : values) value = lane.random();
        std::vector<int> stops = {count};  // as lifetimes() in memset.py, last first
        int remakes = (count + lane.random() % remake_every) / remake_every;
        int at = count - 1 - lane.random() % (shared ? std::min(count, remake_every) : count / 16 + 1);
        for (; at > 0 && remakes--; at -= remake_every) stops.push_back(at);
        for (int start = 0; !stops.empty(); start = stops.back(), stops.pop_back()) {
            CUdeviceptr buffer = start ? device(BYTES) : first_buffer;
            CUevent event = start ? new_event() : first_event;
            CU(cuMemsetD32Async(buffer, ~values[start], ELEMENTS, stream));
            for (int i = start; i < stops.back(); i++) {
                CU(cuMemsetD32Async(buffer, values[i], ELEMENTS, stream));
                CU(cuMemcpyDtoHAsync(seen + i * ELEMENTS, buffer, BYTES, stream));
                CU(cuEventRecord(event, stream));
                CU(cuStreamWaitEvent(stream, event, 0));
            }
            lane.wait(stream);
            if (start) CU(cuEventDestroy(event));
            if (start) CU(cuMemFree(buffer));
        }
        for (int i = 0; i < count; i++) expect_slot(seen + i * ELEMENTS, values[i]);
        return count;
    };
}

static void pageable_memsets(Lane &lane) {
    lane.lap = [&lane, seen = std::vector<u32>(ELEMENTS)]() mutable -> u64 {
        if (stopping) return 0;
        CUdeviceptr buffer = device(BYTES);
        CUevent event = new_event();
        for (int i = 0; i < PAGEABLE_LAP; i++) {
            u32 value = lane.random();
            CU(cuMemsetD32Async(buffer, value, ELEMENTS, lane.stream));
            CU(cuMemcpyDtoHAsync(seen.data(), buffer, BYTES, lane.stream));
            CU(cuEventRecord(event, lane.stream));
            CU(cuStreamWaitEvent(lane.stream, event, 0));
            expect_slot(seen.data(), value);
        }
        CU(cuEventDestroy(event));
        CU(cuMemFree(buffer));
        return PAGEABLE_LAP;
    };
}

static void dense_memsets(Lane &lane, int count) {
    size_t elements = size_t(count) * ELEMENTS;
    u32 *seen = pinned<u32>(elements);
    CUdeviceptr buffer = device(4 * elements);
    lane.lap = [=, &lane, values = std::vector<u32>(count)]() mutable -> u64 {
        if (stopping) return 0;
        CU(cuMemsetD32Async(buffer, lane.random(), elements, lane.stream));
        for (int i = 0; i < count; i++) {
            values[i] = lane.random();
            CU(cuMemsetD32Async(buffer + size_t(i) * BYTES, values[i], ELEMENTS, lane.stream));
        }
        CU(cuMemcpyDtoHAsync(seen, buffer, 4 * elements, lane.stream));
        lane.wait(lane.stream);
        for (int i = 0; i < count; i++) expect_slot(seen + i * ELEMENTS, values[i]);
        return count;
    };
}

// A spinning barrier for two.
static void meet() {
    static std::atomic<u64> arrivals;
    u64 goal = (arrivals++ / 2 + 1) * 2;
    while (arrivals < goal) {}
}

static void capture_and_run(Lane &lane, CUstream stream, CUfunction square, int mode_number,
                            CUdeviceptr data, float *input, float *seen, bool together) {
    auto mode = CUstreamCaptureMode(mode_number), exchanged = mode;
    unsigned count = ELEMENTS;
    void *arguments[] = {&data, &count};
    CUgraph graph;
    CUgraphExec executable;
    CU(cuThreadExchangeStreamCaptureMode(&exchanged));
    CU(cuStreamBeginCapture(stream, mode));
    if (together) meet();
    CU(cuMemcpyHtoDAsync(data, input, BYTES, stream));
    CU(cuLaunchKernel(square, ELEMENTS / 256, 1, 1, 256, 1, 1, 0, stream, arguments, nullptr));
    CU(cuMemcpyDtoHAsync(seen, data, BYTES, stream));
    CUdeviceptr spare = mode == CU_STREAM_CAPTURE_MODE_RELAXED ? device(BYTES) : 0;
    CU(cuStreamEndCapture(stream, &graph));
    if (together) meet();
    CU(cuGraphInstantiateWithFlags(&executable, graph, 0));
    float base = 1 + lane.random() % 4096 / 4096.f;
    for (int i = 0; i < ELEMENTS; i++) input[i] = base + i;
    CU(cuGraphLaunch(executable, stream));
    lane.wait(stream);
    CU(cuGraphExecDestroy(executable));
    CU(cuGraphDestroy(graph));
    CU(cuThreadExchangeStreamCaptureMode(&exchanged));
    if (spare) CU(cuMemFree(spare));
    int differing = 0;
    for (int i = 0; i < ELEMENTS; i++) differing += seen[i] != input[i] * input[i];
    require(!differing, "the squares check");
}

static void captures(Lane &lane, CUstream stream, CUfunction square, int passes, bool together) {
    CUdeviceptr data = device(BYTES);
    float *input = pinned<float>(ELEMENTS), *seen = pinned<float>(ELEMENTS);
    lane.lap = [=, &lane]() -> u64 {
        static bool both_stop;
        if (lane.index == 0) both_stop = stopping;
        meet();
        if (both_stop) return 0;
        for (int pair = 0; pair < 9; pair++)
            for (int pass = 0; pass < passes; pass++)
                for (int turn = 0; turn < (together ? 1 : 2); turn++) {
                    int mode = lane.index ? pair % 3 : pair / 3;
                    if (together || turn == lane.index)
                        capture_and_run(lane, stream, square, mode, data, input, seen, together);
                    meet();
                }
        return 9 * passes;
    };
}

// Bare launches of each variant, queued back to back, with nothing reset or checked.
static void floods(Lane &lane, CUfunction flood, CUdeviceptr cells, u32 count, u32 adds,
                   int launches, int grid) {
    CUdeviceptr sum = device(8);
    lane.lap = [=, &lane]() mutable -> u64 {
        if (stopping) return 0;
        for (u32 variant = 0; variant < 10; variant++) {
            u32 mask = count - 1, key = lane.random();
            u64 step = variant < 6 ? 1 : variant < 8 ? 0x3F800000 : 0x3FF0000000000000;  // 1
            void *arguments[] = {&variant, &cells, &mask, &adds, &step, &key, &sum};
            for (int i = 0; i < launches; i++)
                CU(cuLaunchKernel(flood, grid, 1, 1, 256, 1, 1, 0, lane.stream, arguments, nullptr));
        }
        lane.wait(lane.stream);
        return 10 * launches;
    };
}

int main(int count, char **words) {
    require(count >= 5, "usage: baseline SECONDS MODE CORES LANES [NUMBER...]");
    seconds = atof(words[1]);
    std::string mode = words[2];
    auto number = [&](int i) { return 3 + i < count ? atoi(words[3 + i]) : 0; };
    int multiprocessors;
    CU(cuInit(0));
    CU(cuDevicePrimaryCtxRetain(&context, 0));
    CU(cuCtxSetCurrent(context));
    CU(cuDeviceGetAttribute(&multiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 0));
    std::vector<Lane> lanes = make_lanes(number(1), number(0));
    // Also keeps the driver's small-block pool alive between frees, as stressd's own memory does.
    CUdeviceptr cells = device(std::max<size_t>(mode == "flood" ? 8 * number(2) : 0, BYTES));
    bool capturing = mode == "together" || mode == "in_turn";
    CUfunction function = capturing ? kernel("square") : mode == "flood" ? kernel("flood") : nullptr;

    for (Lane &lane : lanes) {
        if (mode == "separate") memsets(lane, lane.stream, false, number(2), number(3));
        if (mode == "shared") memsets(lane, lanes[0].stream, true, number(2), number(3));
        if (mode == "pageable") pageable_memsets(lane);
        if (mode == "dense") dense_memsets(lane, number(2));
        if (mode == "together") captures(lane, lane.stream, function, number(2), true);
        if (mode == "in_turn") captures(lane, lanes[0].stream, function, number(2), false);
        if (mode == "flood")
            floods(lane, function, cells, number(2), number(3), number(4), number(5) * multiprocessors);
        require(bool(lane.lap), "choosing a mode");
    }
    printf("%f\n", rate(lanes));
}
