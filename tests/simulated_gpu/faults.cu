// Kernels that are right with fault 0, and otherwise have one fault each, which the simulated driver must catch.
// Each runs as one block of 64 threads, on 64 integers.

#include <assert.h>

constexpr int THREADS = 64;

extern "C" __global__ void bounds(int* values, int fault) {
    __shared__ int shared[THREADS], next[THREADS];
    volatile int local[4] = {1, 2, 3, 4};
    const int thread = threadIdx.x;
    const int value = values[thread + (fault == 1)] + values[thread - (fault == 2)];
    shared[thread + (fault == 3)] = value + local[thread % 4 + (fault == 4)];
    next[thread] = value;
    __syncthreads();
    values[thread + (fault == 5)] = shared[THREADS - 1 - thread] + next[thread ^ 1];
}

extern "C" __global__ void alignment(int* values, int fault) {
    __shared__ int4 shared[THREADS + 1];
    const int thread = threadIdx.x;
    const int4 four = *reinterpret_cast<int4*>(values + (fault == 1));
    *reinterpret_cast<int4*>(reinterpret_cast<int*>(shared + thread) + (fault == 2)) = four;
    __syncthreads();
    values[thread] = shared[thread ^ 1].y;
}

extern "C" __global__ void races(int* values, int fault) {
    __shared__ volatile int shared[THREADS];
    __shared__ int total;
    const int thread = threadIdx.x;
    if (thread == 0) total = 0;
    shared[fault == 1 ? thread % 32 : thread] = thread;
    if (fault != 2) __syncthreads();
    // The first warp runs first, so here the read comes after the write, and below before it.
    int value = thread < 32 ? 0 : shared[thread - 32];
    __syncthreads();
    value += thread < 32 ? shared[thread + 32] : 0;
    if (fault != 3) __syncthreads();
    shared[thread] = value;
    if (fault != 4) __syncwarp();
    atomicAdd(&total, shared[thread ^ 1]);
    if (fault != 5) __syncthreads();
    values[thread] = *static_cast<volatile int*>(&total);
}

extern "C" __global__ void copies(int* values, int fault) {
    __shared__ volatile int shared[2][THREADS];
    const int thread = threadIdx.x;
    for (int stage = 0; stage < 2; stage++) {
        const unsigned to = __cvta_generic_to_shared(const_cast<int*>(&shared[stage][thread]));
        asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(to), "l"(values + thread));
        asm volatile("cp.async.commit_group;");
    }
    if (fault != 1) asm volatile("cp.async.wait_group 1;" ::: "memory");
    if (fault != 2) __syncthreads();
    const int value = shared[fault == 3][thread < 32 ? thread : thread - 32];
    if (fault != 4) asm volatile("cp.async.wait_group 0;" ::: "memory");
    __syncthreads();
    values[thread] = value;
}

extern "C" __global__ void control(int* values, int fault) {
    const int thread = threadIdx.x;
    assert(fault != 1 || thread != 7);
    if (fault == 3) __syncwarp(2);
    if (fault == 2 && thread % 2 == 1) {
        asm volatile("bar.sync 0;");
        values[thread] = __shfl_xor_sync(~0u, thread, 1);
    } else {
        values[thread] = __shfl_xor_sync(~0u, thread, 2);
    }
}

extern "C" __global__ void increment(int* values, int) { values[threadIdx.x] += 1; }

extern "C" __global__ void inspect(const int* values, int never) { assert(values[threadIdx.x] != never); }

struct Table {
    int* lists[3];
    long long addend;
};

// A structure as the parameter, indexed at run time: block b adds to list b.
extern "C" __global__ void add_to_each(Table table) {
    table.lists[blockIdx.x][threadIdx.x] += table.addend + blockIdx.x;
}
