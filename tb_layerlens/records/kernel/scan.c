/* Counts, extremes, mean and spread in one pass, in blocks that stay in the nearest cache. */

#include "kernel.h"

#define BLOCK 4096
#define CACHE_LINE 64
/* Each lane has sums of its own, so no order of addition changes with the width of vectors. */
#define LANES 32

typedef struct {
    size_t zero;
    float low, high;
    double sum, squares; /* Of the distances from the first value, so that no digits cancel. */
} Block;

/* Processors fetch ahead only within a page, and only while we read. */
static inline void fetch_next_block(const float *row) {
#ifdef __GNUC__
    for (size_t at = BLOCK; at < BLOCK + LANES; at += CACHE_LINE / sizeof *row)
        __builtin_prefetch((const void *)((uintptr_t)row + at * sizeof *row), 0, 2);
#endif
}

/* `source` is the part of the tensor that `values` come from. */
VECTORISED static void add_up(const float *values, size_t count, Tensor source, Block *block) {
    float low[LANES], high[LANES], last[LANES];
    double sum[LANES] = {0}, squares[LANES] = {0};
    uint32_t zero[LANES] = {0};
    const float first = values[0];
    const size_t whole = count - count % LANES, padding = whole < count ? whole + LANES - count : 0;

    for (size_t lane = 0; lane < LANES; lane++) {
        low[lane] = high[lane] = first;
        last[lane] = whole + lane < count ? values[whole + lane] : first;
    }
    for (size_t at = 0; at < count; at += LANES) {
        const float *row = at < whole ? values + at : last;
        fetch_next_block(source.values + at);
        if (source.minus) fetch_next_block(source.minus + at);
#pragma GCC unroll 1
        for (size_t lane = 0; lane < LANES; lane++) {
            const float value = row[lane];
            const double distance = (double)value - first;
            low[lane] = LESSER(value, low[lane]);
            high[lane] = GREATER(value, high[lane]);
            zero[lane] += value == 0;
            sum[lane] += distance;
            squares[lane] += distance * distance;
        }
    }
    *block = (Block){0, first, first, 0, 0};
    for (size_t lane = 0; lane < LANES; lane++) {
        block->low = LESSER(low[lane], block->low);
        block->high = GREATER(high[lane], block->high);
        block->zero += zero[lane];
        block->sum += sum[lane];
        block->squares += squares[lane];
    }
    block->zero -= first == 0 ? padding : 0;
}

VECTORISED static void subtract(const float *a, const float *b, size_t count, float *restrict out) {
    for (size_t at = 0; at < count; at++) out[at] = a[at] - b[at];
}

VECTORISED static void add_unit_zeros(const float *restrict values, size_t count, size_t unit,
                                      size_t units, uint32_t *restrict zeros) {
    for (size_t at = 0; at < count; unit = 0) {
        const size_t run = LESSER(units - unit, count - at);
        for (size_t i = 0; i < run; i++) zeros[unit + i] += values[at + i] == 0;
        at += run;
    }
}

int scan(const Tensor *tensor, const double *points, Moments *moments, float *binned,
         uint32_t *unit_zeros) {
    const size_t count = tensor->count, units = tensor->units;
    float change[BLOCK];
    double origin = 0, mean = 0, deviations = 0; /* `mean` counts from `origin`. */
    size_t sampled = 0;
    /* Narrow rows are taken several at a time, to fill the vectors. */
    const size_t period = units ? units * (1 + (LEAST_PERIOD - 1) / units) : 0;
    memset(unit_zeros, 0, period * sizeof *unit_zeros);
    *moments = (Moments){0, INFINITY, -INFINITY, 0, 0};

    for (size_t start = 0; start < count; start += BLOCK) {
        const size_t size = LESSER(BLOCK, count - start), stop = start + size;
        const Tensor source = {.values = tensor->values + start,
                               .minus = tensor->minus ? tensor->minus + start : NULL};
        const float *values = source.minus ? change : source.values;
        if (source.minus) subtract(source.values, source.minus, size, change);
        Block block;
        add_up(values, size, source, &block);
        if (!isfinite(block.squares)) return 0;

        origin = start ? origin : values[0];
        const double offset = block.sum / size, apart = (values[0] - origin) + offset - mean;
        deviations += GREATER(block.squares - block.sum * offset, 0);
        deviations += apart * apart * ((double)start * size / stop);
        mean += apart * ((double)size / stop);
        moments->zero += block.zero;
        moments->low = LESSER(block.low, moments->low);
        moments->high = GREATER(block.high, moments->high);

        if (units && block.zero) add_unit_zeros(values, size, start % period, period, unit_zeros);
        if (count <= BIN_ALL_UP_TO) {
            memcpy(binned + start, values, size * sizeof *values);
            continue;
        }
        for (; sampled < SAMPLE_SIZE; sampled++) {
            const size_t at = (size_t)(int64_t)(points[sampled] * (double)(int64_t)count);
            if (at >= stop) break;
            binned[sampled] = values[at - start];
        }
    }
    for (size_t at = period; at > units; at--) unit_zeros[at - 1 - units] += unit_zeros[at - 1];
    moments->mean = LESSER(GREATER(origin + mean, moments->low), moments->high);
    moments->std = sqrt(deviations / count);
    return 1;
}
