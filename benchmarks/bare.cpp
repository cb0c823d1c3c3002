// The card's ceilings: one kind of work, queued back to back and never checked.
// bare MODE SECONDS prints operations or bytes a second.
#include <cublasLt.h>
#include <cuda_runtime.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <random>
#include <string>
#include <vector>

#define OK(call) \
    if (int status = (call)) fprintf(stderr, "%s returned %d\n", #call, status), exit(1)

static cudaStream_t stream;

static void *on_device(size_t bytes) {
    void *memory;
    OK(cudaMalloc(&memory, bytes));
    return memory;
}

// It runs for a second before it is timed, so that the power limit has taken hold.
static double per_second(double seconds, const std::function<void()> &step) {
    double elapsed = 0, steps = 0;
    for (double length : {1.0, seconds}) {
        auto start = std::chrono::steady_clock::now();
        for (elapsed = steps = 0; elapsed < length; steps += 32) {
            for (int i = 0; i < 32; i++) step();
            OK(cudaStreamSynchronize(stream));
            elapsed = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        }
    }
    return steps / elapsed;
}

// The size, layout and inputs are gemm's: the inputs decide the power, and so the clock.
static double products(bool bf16, double seconds) {
    const size_t n = 4096, terms = 32768, workspace_bytes = 32 << 20, input_bytes = n * terms * (bf16 ? 2 : 4);
    std::mt19937 random(1);
    std::vector<float> floats(n * terms);
    std::vector<unsigned short> halves(n * terms);
    void *inputs[2], *output = on_device(4 * n * n), *workspace = on_device(workspace_bytes);
    for (void *&input : inputs) {
        for (size_t i = 0; i < n * terms; i++) {
            floats[i] = (int)(random() % 45) - 22;
            memcpy(&halves[i], (char *)&floats[i] + 2, 2);
        }
        input = on_device(input_bytes);
        OK(cudaMemcpy(input, bf16 ? (void *)halves.data() : floats.data(), input_bytes, cudaMemcpyDefault));
    }
    cublasLtHandle_t handle;
    cublasLtMatmulDesc_t operation;
    cublasLtMatrixLayout_t in, out;
    cublasLtMatmulPreference_t preference;
    cublasLtMatmulHeuristicResult_t best;
    cublasOperation_t transpose = CUBLAS_OP_T;
    int found;
    OK(cublasLtCreate(&handle));
    OK(cublasLtMatmulDescCreate(&operation, bf16 ? CUBLAS_COMPUTE_32F : CUBLAS_COMPUTE_32F_FAST_TF32, CUDA_R_32F));
    OK(cublasLtMatmulDescSetAttribute(operation, CUBLASLT_MATMUL_DESC_TRANSA, &transpose, sizeof transpose));
    OK(cublasLtMatrixLayoutCreate(&in, bf16 ? CUDA_R_16BF : CUDA_R_32F, terms, n, terms));
    OK(cublasLtMatrixLayoutCreate(&out, CUDA_R_32F, n, n, n));
    OK(cublasLtMatmulPreferenceCreate(&preference));
    OK(cublasLtMatmulPreferenceSetAttribute(preference, CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, &workspace_bytes, 8));
    OK(cublasLtMatmulAlgoGetHeuristic(handle, operation, in, in, out, out, preference, 1, &best, &found));
    float one = 1, zero = 0;
    return 2.0 * n * n * terms * per_second(seconds, [&] {
        OK(cublasLtMatmul(handle, operation, &one, inputs[0], in, inputs[1], in, &zero, output, out,
                          output, out, &best.algo, workspace, workspace_bytes, stream));
    });
}

int main(int count, char **arguments) {
    if (count != 3) return fprintf(stderr, "usage: bare MODE SECONDS\n"), 2;
    std::string mode = arguments[1];
    double seconds = atof(arguments[2]), rate;
    OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    if (mode == "bf16" || mode == "tf32") {
        rate = products(mode == "bf16", seconds);
    } else if (mode == "memset") {
        size_t bytes = 4ull << 30;
        void *memory = on_device(bytes);
        rate = bytes * per_second(seconds, [&] { OK(cudaMemsetAsync(memory, 0x5a, bytes, stream)); });
    } else {
        size_t bytes = 256 << 20;
        void *host, *device = on_device(bytes);
        OK(cudaMallocHost(&host, bytes));
        if (mode == "to_host") std::swap(host, device);
        rate = bytes * per_second(seconds, [&] { OK(cudaMemcpyAsync(device, host, bytes, cudaMemcpyDefault, stream)); });
    }
    printf("%.0f\n", rate);
}
