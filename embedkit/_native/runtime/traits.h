/* The formats of a table's rows, and what Python and the kernels know of each. docs/formats.md draws them.
 *
 * The table is in C because a compiler folds a constant index into it, so traits cost nothing in a loop. */
#ifndef EMBEDKIT_TRAITS_H
#define EMBEDKIT_TRAITS_H

enum { EK_FLOAT32, EK_FLOAT16, EK_BFLOAT16, EK_INT8, EK_INT4, EK_INT2, EK_INT8_COMPACT, EK_FORMAT_COUNT };

enum {                  /* Where a row keeps the factors that turn its codes into values. */
    EK_UNSCALED,        /* Nowhere: it holds floats. */
    EK_FLOAT32_TRAILER, /* A scale and a bias follow the codes. */
    EK_FLOAT16_TRAILER,
    EK_IN_CODES,        /* A scale is spread over the lowest bits of the first codes, and there is no bias. */
};

typedef struct {
    const char *name;
    int bits; /* in one column */
    int scaling;
    int trailer_bytes;
    int least_dim;
} ek_traits;

static const ek_traits EK_TRAITS[EK_FORMAT_COUNT] = {
    [EK_FLOAT32] = {"float32", 32, EK_UNSCALED, 0, 1},
    [EK_FLOAT16] = {"float16", 16, EK_UNSCALED, 0, 1},
    [EK_BFLOAT16] = {"bfloat16", 16, EK_UNSCALED, 0, 1},
    [EK_INT8] = {"int8", 8, EK_FLOAT32_TRAILER, 8, 1},
    [EK_INT4] = {"int4", 4, EK_FLOAT16_TRAILER, 4, 2},
    [EK_INT2] = {"int2", 2, EK_FLOAT16_TRAILER, 4, 4},
    [EK_INT8_COMPACT] = {"int8_compact", 8, EK_IN_CODES, 0, 16},
};

/* Ends a chain of tests on a constant format. An optimized build fails if it cannot remove the call. */
#if defined(EMBEDKIT_SPECIALIZED) && __has_attribute(error)
__attribute__((error("this format has no case here"), noreturn)) void ek_missing_case(void);
#else
#define ek_missing_case __builtin_trap
#endif

#endif
