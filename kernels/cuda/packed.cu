// Decodes a whole matrix in 4 bits.
#include "packed.cuh"

template <typename T> struct DecodeArguments {
    Packed packed;
    T* output;
};

template <typename T, int N> DEVICE void decode_run(const DecodeArguments<T>& arguments) {
    u64 first = (static_cast<u64>(blockIdx.x) * blockDim.x + threadIdx.x) * N;
    if (first < arguments.packed.count) store(arguments.output + first, arguments.packed.template decode<N>(first));
}
KERNELS(decode, 256, DecodeArguments, decode_run)
