// Runs lookup.cu on the CPU, one thread after another. That is valid only because the kernel has no
// barrier, shuffle or shared memory. Loads are checked for alignment and against the allocations.
#include <cmath>
#include <cstdint>
#include <cstring>
#include <utility>

#define __device__
#define __global__

struct alignas(16) float4 { float x, y, z, w; };
struct alignas(8) uint2 { unsigned x, y; };
static thread_local struct { unsigned x; } blockIdx, blockDim, threadIdx;
static thread_local const uint64_t* allocations;  // (start, end) pairs, then a zero
static thread_local int faults;

template <typename To, typename From>
static To bits_as(From from) { To to; std::memcpy(&to, &from, sizeof to); return to; }

static float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }
static unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
static float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
static float from_half(unsigned short bits) { return bits_as<_Float16>(bits); }
static unsigned short to_half(float value) { return bits_as<unsigned short>((_Float16)value); }
static void atomicAdd(unsigned long long* total, unsigned long long value) { *total += value; }

template <typename T>
static T __ldg(const T* pointer) {
    uint64_t address = (uint64_t)pointer;
    for (const uint64_t* range = allocations; *range; range += 2)
        if (range[0] <= address && address + sizeof(T) <= range[1] && address % alignof(T) == 0) return *pointer;
    faults++;
    return T{};
}

#include KERNEL_SOURCE

// As cuLaunchKernel does, read each parameter at its own width, and object to any other.
template <typename... Parameter, size_t... i>
static void call(void (*kernel)(Parameter...), const uint64_t* values, const int* sizes, std::index_sequence<i...>) {
    if (sizes[sizeof...(i)] || ((sizes[i] != sizeof(Parameter)) || ...)) faults++;
    else kernel(bits_as<Parameter>(values[i])...);
}

template <typename... Parameter>
static void call(void (*kernel)(Parameter...), const uint64_t* values, const int* sizes) {
    call(kernel, values, sizes, std::index_sequence_for<Parameter...>{});
}

extern "C" int launch(unsigned blocks, unsigned threads, const uint64_t* values, const int* sizes, const uint64_t* ranges) {
    allocations = ranges;
    faults = 0;
    blockDim.x = threads;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
        for (threadIdx.x = 0; threadIdx.x < threads; threadIdx.x++) call(lookup, values, sizes);
    return faults;
}
