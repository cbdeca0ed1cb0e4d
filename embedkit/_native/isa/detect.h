/* Which vector units this CPU and operating system offer. Compiled with baseline flags. */
#if defined(__x86_64__)
#include <cpuid.h>

static int cpu_has_avx2(void) {
    unsigned a, b, c, d;
    /* The builtin also asks whether the system saves the wide registers; Clang's has no "f16c". */
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
           __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
}

/* These builtins are true only if XGETBV shows that the system saves the mask and 512-bit registers. */
static int cpu_has_avx512(void) {
    return cpu_has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static int cpu_has_vnni(void) { return cpu_has_avx512() && __builtin_cpu_supports("avx512vnni"); }
#else
static int cpu_has_vnni(void) { return 0; }
static int cpu_has_avx2(void) { return 0; }
static int cpu_has_avx512(void) { return 0; }
#endif

#if defined(__aarch64__)
static int cpu_has_neon(void) { return 1; }
#else
static int cpu_has_neon(void) { return 0; }
#endif

#if defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
static int cpu_has_sdot(void) { return 1; }
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

static int cpu_has_sdot(void) { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; }
#else
static int cpu_has_sdot(void) { return 0; }
#endif
