// The grouped pooled lookup. One thread pools four columns of one bag, so neighbouring threads read
// neighbouring bytes of a row, and no thread waits for another. NVRTC has no headers: none is used.

typedef long long i64;
typedef unsigned long long u64;

enum Format { FLOAT32, FLOAT16, BFLOAT16, INT8, INT4, INT2, INT8_COMPACT };  // layout.FORMATS
enum { SUM, MEAN, MAX };  // layout.POOLINGS
enum { COLUMNS = 4, IN_FLIGHT = 4 };
enum { SUM_BLOCK = 256 };  // the most ids that are added in float32; a multiple of IN_FLIGHT

struct Feature {  // layout.DESCRIPTOR
    i64 table, rows, pitch, trailer, dim, column, first_group, padding_id, padded, format, pooling;
};

#ifdef __CUDACC_RTC__
__device__ inline float from_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

__device__ inline unsigned short to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}
#endif

__device__ inline unsigned short to_bfloat(float value) {
    unsigned bits = __float_as_uint(value);
    return (value != value ? (bits & 0x80000000u) | 0x7FC00000u : bits + 0x7FFFu + (bits >> 16 & 1)) >> 16;
}

template <typename T>
__device__ inline T load(const char* row, i64 index) {
    return __ldg(reinterpret_cast<const T*>(row) + index);
}

template <int bits>
__device__ inline float4 dequantize(unsigned codes, float scale, float bias) {
    const unsigned top = (1u << bits) - 1;
    return make_float4(fmaf(codes & top, scale, bias), fmaf(codes >> bits & top, scale, bias),
                       fmaf(codes >> 2 * bits & top, scale, bias), fmaf(codes >> 3 * bits & top, scale, bias));
}

// What one thread needs of one row, as it is stored. `fetch` only loads and `decode` only computes: a thread
// stalls at the first use of a loaded word, so any arithmetic in `fetch` would hold up the next row's loads.
// There is no general case, so a format without its own does not compile.
template <Format format>
struct Words;

template <>
struct Words<FLOAT32> {
    float4 values;
    __device__ void fetch(const char* row, i64 group, i64) { values = load<float4>(row, group); }
    __device__ float4 decode() const { return values; }
};

template <>
struct Words<FLOAT16> {
    uint2 pairs;
    __device__ void fetch(const char* row, i64 group, i64) { pairs = load<uint2>(row, group); }
    __device__ float4 decode() const {
        return make_float4(from_half(pairs.x), from_half(pairs.x >> 16), from_half(pairs.y), from_half(pairs.y >> 16));
    }
};

template <>
struct Words<BFLOAT16> {
    uint2 pairs;
    __device__ void fetch(const char* row, i64 group, i64) { pairs = load<uint2>(row, group); }
    __device__ float4 decode() const {
        return make_float4(__uint_as_float(pairs.x << 16), __uint_as_float(pairs.x & 0xFFFF0000u),
                           __uint_as_float(pairs.y << 16), __uint_as_float(pairs.y & 0xFFFF0000u));
    }
};

template <>
struct Words<INT8> {
    unsigned codes;
    float scale, bias;
    __device__ void fetch(const char* row, i64 group, i64 trailer) {
        codes = load<unsigned>(row, group);
        scale = load<float>(row + trailer, 0);
        bias = load<float>(row + trailer, 1);
    }
    __device__ float4 decode() const { return dequantize<8>(codes, scale, bias); }
};

// `Codes` is the integer that four codes fill. The scale and the bias are float16, and share a word.
template <typename Codes, int bits>
struct SubByteWords {
    unsigned codes, scale_and_bias;
    __device__ void fetch(const char* row, i64 group, i64 trailer) {
        codes = load<Codes>(row, group);
        scale_and_bias = load<unsigned>(row + trailer, 0);
    }
    __device__ float4 decode() const {
        return dequantize<bits>(codes, from_half(scale_and_bias), from_half(scale_and_bias >> 16));
    }
};

template <>
struct Words<INT4> : SubByteWords<unsigned short, 4> {};

template <>
struct Words<INT2> : SubByteWords<unsigned char, 2> {};

// The lowest bits of the row's first eight codes are its scale: five bits of exponent, from 2**-24, and three of mantissa.
template <>
struct Words<INT8_COMPACT> {
    unsigned codes, first_four, next_four;
    __device__ void fetch(const char* row, i64 group, i64) {
        codes = load<unsigned>(row, group);
        first_four = load<unsigned>(row, 0);
        next_four = load<unsigned>(row, 1);
    }
    __device__ float4 decode() const {
        // The multiplication moves each of the eight bits to its place in the top byte, and nothing carries.
        const unsigned bits = ((first_four & 0x01010101u) | (next_four & 0x01010101u) << 4) * 0x01020408u >> 24;
        const float scale = __uint_as_float((bits + ((127 - 24) << 3)) << 20);
        return dequantize<8>(codes ^ 0x80808080u, scale, -128 * scale);
    }
};

__device__ inline float pool_value(float total, float value, float weight, bool maximum, bool first) {
    if (!maximum) return fmaf(value, weight, total);
    value *= weight;
    return first || value > total || value != value ? value : total;
}

template <Format format>
__device__ inline float4 pool_bag(const Feature& feature, i64 group, const i64* ids, const float* weights, i64 start,
                                  i64 stop, u64& bad) {
    const bool maximum = feature.pooling == MAX;
    float4 total = make_float4(0, 0, 0, 0);
    double earlier[COLUMNS] = {};
    i64 count = 0;
    for (i64 i = start; i < stop; i += IN_FLIGHT) {
        // A float32 total drifts as it outgrows its terms, so a long sum moves to float64 a block at a time.
        if (!maximum && i > start && (i - start) % SUM_BLOCK == 0) {
            earlier[0] += total.x, earlier[1] += total.y, earlier[2] += total.z, earlier[3] += total.w;
            total = make_float4(0, 0, 0, 0);
        }
        // Several ids are requested, then all their rows, and only then is one decoded. That hides memory's latency.
        i64 id[IN_FLIGHT];
        bool used[IN_FLIGHT];
        Words<format> words[IN_FLIGHT] = {};
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) id[k] = i + k < stop ? __ldg(ids + i + k) : 0;
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            bool wanted = i + k < stop && !(feature.padded && id[k] == feature.padding_id);
            used[k] = wanted && (u64)id[k] < (u64)feature.rows;
            bad += wanted && !used[k];
            if (used[k]) words[k].fetch((const char*)feature.table + id[k] * feature.pitch, group, feature.trailer);
        }
#pragma unroll
        for (int k = 0; k < IN_FLIGHT; k++) {
            if (!used[k]) continue;
            const float4 row = words[k].decode();
            float weight = weights ? __ldg(weights + i + k) : 1.0f;
            total = make_float4(pool_value(total.x, row.x, weight, maximum, !count),
                                pool_value(total.y, row.y, weight, maximum, !count),
                                pool_value(total.z, row.z, weight, maximum, !count),
                                pool_value(total.w, row.w, weight, maximum, !count));
            count++;
        }
    }
    if (!maximum && stop - start > SUM_BLOCK)
        total = make_float4(earlier[0] + total.x, earlier[1] + total.y, earlier[2] + total.z, earlier[3] + total.w);
    if (feature.pooling != MEAN || count < 2) return total;
    return make_float4(total.x / count, total.y / count, total.z / count, total.w / count);
}

__device__ inline void store_columns(char* row, i64 column, i64 count, int format, float4 total) {
    if (format == FLOAT32 && count >= COLUMNS && (u64)(row + 4 * column) % sizeof(float4) == 0) {
        *reinterpret_cast<float4*>(row + 4 * column) = total;
        return;
    }
    const float values[COLUMNS] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int k = 0; k < COLUMNS; k++) {
        if (k >= count) break;
        if (format == FLOAT32) reinterpret_cast<float*>(row)[column + k] = values[k];
        else reinterpret_cast<unsigned short*>(row)[column + k] = format == FLOAT16 ? to_half(values[k]) : to_bfloat(values[k]);
    }
}

// Threads go feature by feature, so that a warp shares a format and has bags of like length.
// The host has checked `offsets`. `owners[g]` is the feature that column group g belongs to.
extern "C" __global__ void lookup(const Feature* features, const int* owners, i64 groups, i64 size, const i64* ids,
                                  const i64* offsets, const float* weights, char* out, i64 out_stride, int out_format,
                                  u64* bad_ids) {
    const i64 thread = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (thread >= groups * size) return;
    const i64 key = __ldg(owners + thread / size);
    const Feature feature = features[key];
    const i64 own_groups = (feature.dim + COLUMNS - 1) / COLUMNS, place = thread - feature.first_group * size;
    const i64 sample = place / own_groups, group = place - sample * own_groups;
    const i64 start = __ldg(offsets + key * size + sample), stop = __ldg(offsets + key * size + sample + 1);
    u64 bad = 0;
    float4 total = {};
    switch ((Format)feature.format) {
        case FLOAT32: total = pool_bag<FLOAT32>(feature, group, ids, weights, start, stop, bad); break;
        case FLOAT16: total = pool_bag<FLOAT16>(feature, group, ids, weights, start, stop, bad); break;
        case BFLOAT16: total = pool_bag<BFLOAT16>(feature, group, ids, weights, start, stop, bad); break;
        case INT8: total = pool_bag<INT8>(feature, group, ids, weights, start, stop, bad); break;
        case INT4: total = pool_bag<INT4>(feature, group, ids, weights, start, stop, bad); break;
        case INT2: total = pool_bag<INT2>(feature, group, ids, weights, start, stop, bad); break;
        case INT8_COMPACT: total = pool_bag<INT8_COMPACT>(feature, group, ids, weights, start, stop, bad); break;
    }
    if (bad && group == 0) atomicAdd(bad_ids, bad);
    store_columns(out + sample * out_stride, feature.column + group * COLUMNS, feature.dim - group * COLUMNS, out_format, total);
}
