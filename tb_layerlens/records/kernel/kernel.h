/* The statistics kernel for finite float32 values. It gives what numpy_kernel.py gives. */

#ifndef LAYERLENS_KERNEL_H
#define LAYERLENS_KERNEL_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* These have the values of their namesakes in binning.py, measurement.py and numpy_kernel.py. */
#define BIN_ALL_UP_TO 65536
#define SAMPLE_SIZE 16384
#define MOST_CELLS 63
#define MOST_UNITS 16384
#define SPREAD_EXAMPLES 32
#define SPREAD_POSITIONS 256
#define MASKED 1
#define SAMPLED 2

#define BLOCK 4096
#define LEAST_PERIOD 256
#define MOST_BINS (MOST_CELLS + 4)
#define LOWEST_OCTAVE (-149)
#define OCTAVES (128 - LOWEST_OCTAVE)

/* A bucket is a sign, an exponent and five bits of mantissa. */
#define BUCKETS 16384
#define EXPONENTS 256
#define ZERO_SLOTS 16
#define SLOTS (BUCKETS + EXPONENTS + ZERO_SLOTS)

/* Compiled once for each width of vector; the loader picks what the processor has. Such a function
 * is static, because clang gives it no symbol that another file could call. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORISED static __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED static
#endif

#ifdef _MSC_VER
#define restrict __restrict
#endif

#define LESSER(a, b) ((a) < (b) ? (a) : (b))
#define GREATER(a, b) ((a) > (b) ? (a) : (b))

typedef struct {
    const float *values;
    const float *minus; /* If given, the tensor is `values - minus`. */
    size_t count;
    size_t units;    /* The length of the unit axis, or 0 if units are not wanted. */
    size_t run;      /* How many values of one unit lie in a row: 1 for the last axis. */
    size_t examples; /* The length of the first axis, or 0 if the spread is not wanted. */
} Tensor;

/* `ROW` of packed.py. */
typedef struct {
    int64_t count, nan, inf, zero, flags;
    double min, max, mean, std, example_spread;
    int64_t exponent, first_cut, zeros, first_octave, bins, octaves, units;
} Row;

typedef struct {
    int is_finite; /* Else nothing more is known. */
    Row row;
    uint8_t *shares;                     /* Three for each unit. */
    int64_t counts[MOST_BINS + OCTAVES]; /* The bins by value, and then the octaves. */
} Result;

/* One thread's scratch memory. Only `slots` must begin as zeros, and it is left so. */
typedef struct {
    uint32_t slots[SLOTS];
    uint32_t below[BUCKETS + 1];
    uint32_t unit_counts[3 * MOST_UNITS + LEAST_PERIOD];
    uint32_t keys[BIN_ALL_UP_TO];
    float binned[2][BIN_ALL_UP_TO];
} Workspace;

/* One pass over a tensor, a block at a time. It also draws the values to bin into `binned`, unless
 * they are the tensor as it lies, and counts each unit's zeros. `points` choose the sample. */
typedef struct {
    const Tensor *tensor;
    const double *points;
    float *binned;
    uint32_t *unit_zeros;
    Row *row;
    size_t sampled, period;
    double origin, mean, deviations; /* `mean` counts from `origin`. */
} Scan;

Scan begin_scan(const Tensor *, const double *points, float *binned, uint32_t *unit_zeros, Row *);

/* Returns 0 at a NaN or an infinity. */
int scan_block(Scan *, size_t start);

/* Returns the values to bin. */
const float *end_scan(Scan *);

/* Bins `count` values of the tensor whose statistics are in `out`. */
void bin(const float *values, size_t count, Workspace *, Result *out);

/* `counts` holds each unit's zeros, and room for twice as many numbers behind them. */
void unit_shares(const Tensor *, const Row *, uint32_t *counts, uint8_t *shares);

/* The same from `counts` that are complete, as in a `Digest`. They are changed. */
void shares_of_counts(size_t units, const Row *, uint32_t *counts, uint8_t *shares);

/* `mask` may be NULL. Else the tensor has at most SPREAD_POSITIONS values for each example. */
double example_spread(const Tensor *, const float *mask, const double *points);

/* `Digest` of measurement.py, without the statistics. */
typedef struct {
    const float *sample;
    size_t size;
    float divisor; /* Of the sample. */
    const float *unit_counts;
    size_t units, parts;
    Tensor examples;
    const float *mask;
} Digest;

/* Also puts the statistics into the row. It has no sample if the summary is left to NumPy. */
Digest digest_in(const float *summary, size_t length, double divisor, Row *);

/* Completes `out`, which holds the statistics. */
void finish(const Digest *, const double *spread_points, Workspace *, Result *out);

#endif
