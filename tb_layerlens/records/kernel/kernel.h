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
#define SPREAD_EXAMPLES 32
#define SPREAD_POSITIONS 256

#define LEAST_PERIOD 256
#define MOST_BINS (MOST_CELLS + 4)
#define LOWEST_OCTAVE (-149)
#define OCTAVES (128 - LOWEST_OCTAVE)

/* Compiled once for each width of vector; the loader picks what the processor has. */
#if defined(__x86_64__) && defined(__GLIBC__) && defined(__has_attribute)
#if __has_attribute(target_clones)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#endif
#endif
#ifndef VECTORISED
#define VECTORISED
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
    size_t units;    /* The length of the last axis, or 0 if units are not wanted. */
    size_t examples; /* The length of the first axis, or 0 if the spread is not wanted. */
} Tensor;

typedef struct {
    size_t zero;
    float low, high;
    double mean, std;
} Moments;

typedef struct {
    int exponent, first_cut, first_octave;
    size_t bins, octaves, zeros;
    int64_t counts[MOST_BINS + OCTAVES]; /* The bins by value, and then the octaves. */
} Histograms;

/* One pass over the tensor, which also fills `binned` with the values to bin and `unit_zeros`,
 * which needs room for LEAST_PERIOD more. `points` choose the sample. Returns 0 at a NaN or an
 * infinity. */
int scan(const Tensor *, const double *points, Moments *, float *binned, uint32_t *unit_zeros);

/* Bins `count` values of a tensor that is not constant. `spare` has room for twice as many. */
void bin(const float *values, size_t count, const Moments *, uint32_t *spare, Histograms *);

/* `counts` holds each unit's zeros, and room for twice as many numbers behind them. */
void unit_shares(const Tensor *, const Moments *, uint32_t *counts, uint8_t *shares);

double example_spread(const Tensor *, const double *points);

#endif
