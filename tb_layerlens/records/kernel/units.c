/* What is kept of an activation's units and examples: see `Units` in measurement.py. */

#include "kernel.h"

#define ALL_VALUES 255
#define NEAR_ONE 0.98
#define NEAR_ZERO 0.02

VECTORISED void count_near_ends(const Tensor *tensor, uint32_t *restrict high,
                                uint32_t *restrict low) {
    const size_t units = tensor->units, run = tensor->run;
    const float *stop = tensor->values + tensor->count;
    for (const float *row = tensor->values; run == 1 && row < stop; row += units)
        for (size_t unit = 0; unit < units; unit++) {
            high[unit] += fabsf(row[unit]) > (float)NEAR_ONE;
            low[unit] += row[unit] < (float)NEAR_ZERO;
        }
    for (const float *row = tensor->values; run > 1 && row < stop;)
        for (size_t unit = 0; unit < units; unit++, row += run)
            for (size_t at = 0; at < run; at++) {
                high[unit] += fabsf(row[at]) > (float)NEAR_ONE;
                low[unit] += row[at] < (float)NEAR_ZERO;
            }
}

static int is_bounded(const Row *row) { return GREATER(-row->min, row->max) <= 1; }

static int saturates(const Row *row) {
    return is_bounded(row) && GREATER(-row->min, row->max) > NEAR_ONE;
}

static int is_share(const Row *row) { return is_bounded(row) && row->min >= 0; }

VECTORISED void shares_of(size_t units, const Row *row, uint32_t *counts, uint8_t *shares) {
    const uint32_t rows = (uint32_t)((size_t)row->count / units);
    if (!saturates(row)) memset(counts + units, 0, units * sizeof *counts);
    if (!is_share(row)) memset(counts + 2 * units, 0, units * sizeof *counts);

    const double scale = (double)ALL_VALUES / rows;
    for (size_t at = 0; at < 3 * units; at++) {
        const int rounded = (int)rint((int32_t)counts[at] * scale), some = GREATER(rounded, 1);
        const int share = counts[at] == rows ? ALL_VALUES : LESSER(some, ALL_VALUES - 1);
        shares[at] = (uint8_t)(counts[at] ? share : 0);
    }
}

VECTORISED double spread_of(const Tensor *tensor, const double *points) {
    const size_t width = tensor->count / tensor->examples;
    const size_t rows = LESSER(tensor->examples, SPREAD_EXAMPLES);
    const size_t positions = LESSER(width, SPREAD_POSITIONS);
    size_t places[SPREAD_POSITIONS];
    float first[SPREAD_POSITIONS], own[SPREAD_POSITIONS];
    double sums[SPREAD_POSITIONS] = {0}, squares[SPREAD_POSITIONS] = {0}, deviations = 0;

    for (size_t at = 0; at < positions; at++)
        places[at] = width > SPREAD_POSITIONS ? (size_t)(points[at] * width) : at;
    for (size_t at = 0; at < positions; at++) first[at] = tensor->values[places[at]];
    for (size_t row = 1; row < rows; row++) {
        for (size_t at = 0; at < positions; at++)
            own[at] = tensor->values[row * width + places[at]];
        for (size_t at = 0; at < positions; at++) {
            const double distance = (double)own[at] - first[at];
            sums[at] += distance;
            squares[at] += distance * distance;
        }
    }
    for (size_t at = 0; at < positions; at++)
        deviations += squares[at] - sums[at] * sums[at] / rows;
    return sqrt(GREATER(deviations, 0) / (rows * positions));
}

/* Over the positions that at least two examples have. */
VECTORISED double masked_spread_of(const Tensor *tensor, const float *mask) {
    const size_t width = tensor->count / tensor->examples;
    double means[SPREAD_POSITIONS] = {0}, kept[SPREAD_POSITIONS] = {0};
    double squares[SPREAD_POSITIONS] = {0}, deviations = 0, count = 0;

    for (size_t start = 0; start < tensor->count; start += width)
        for (size_t at = 0; at < width; at++) {
            const double value = tensor->values[start + at];
            means[at] += mask[start + at] ? value : 0;
            kept[at] += mask[start + at] != 0;
        }
    for (size_t at = 0; at < width; at++) means[at] /= GREATER(kept[at], 1);
    for (size_t start = 0; start < tensor->count; start += width)
        for (size_t at = 0; at < width; at++) {
            const double distance = tensor->values[start + at] - means[at];
            squares[at] += mask[start + at] ? distance * distance : 0;
        }
    for (size_t at = 0; at < width; at++) {
        deviations += squares[at];
        count += kept[at] > 1 ? kept[at] : 0;
    }
    return count ? sqrt(deviations / count) : NAN;
}

void unit_shares(const Tensor *tensor, const Row *row, uint32_t *counts, uint8_t *shares) {
    const size_t units = tensor->units;
    const uint32_t rows = (uint32_t)(tensor->count / units);
    for (size_t unit = 0; unit < units; unit++) counts[unit] = rows - counts[unit];
    memset(counts + units, 0, 2 * units * sizeof *counts);
    if (saturates(row) || is_share(row))
        count_near_ends(tensor, counts + units, counts + 2 * units);
    shares_of(units, row, counts, shares);
}

void shares_of_counts(size_t units, const Row *row, uint32_t *counts, uint8_t *shares) {
    shares_of(units, row, counts, shares);
}

double example_spread(const Tensor *tensor, const float *mask, const double *points) {
    if (tensor->examples < 2) return NAN;
    return mask ? masked_spread_of(tensor, mask) : spread_of(tensor, points);
}
