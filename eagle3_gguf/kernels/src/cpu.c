// Finds which instruction sets this machine has. It is built with no special flags, so that it runs anywhere.
#include <string.h>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>

bool e3_cpu_runs(const char *variant) {
    unsigned a, b, c, d;
    // The compiler's checks include the system's support for the wider registers.
    const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
    const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw");
    if (!strcmp(variant, "avx2")) return avx2;
    if (!strcmp(variant, "avxvnni")) return avx2 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & 1u << 4);
    if (!strcmp(variant, "avx512")) return avx512;
    if (!strcmp(variant, "avx512vnni")) return avx512 && __builtin_cpu_supports("avx512vnni");
    return false;
}

#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>

bool e3_cpu_runs(const char *variant) {
    const bool dotprod = getauxval(AT_HWCAP) & 1ul << 20;
    if (!strcmp(variant, "dotprod")) return dotprod;
    return !strcmp(variant, "i8mm") && dotprod && (getauxval(AT_HWCAP2) & 1ul << 13);
}

#elif defined(__aarch64__) && defined(__APPLE__)
#include <sys/sysctl.h>

static bool has(const char *feature) {
    int present = 0;
    size_t size = sizeof present;
    return sysctlbyname(feature, &present, &size, NULL, 0) == 0 && present;
}

bool e3_cpu_runs(const char *variant) {
    if (!strcmp(variant, "dotprod")) return has("hw.optional.arm.FEAT_DotProd");
    return !strcmp(variant, "i8mm") && has("hw.optional.arm.FEAT_I8MM");
}

#else

bool e3_cpu_runs(const char *variant) {
    (void)variant;
    return false;
}

#endif
