/* The host's part for a tensor that a device has gone through: `finish` of numpy_kernel.py. */

#include "kernel.h"

/* Where a device takes subnormal numbers for zero, they may lie beyond its extremes. Returns how
 * many values are finite; the others become NaN. */
VECTORISED size_t clip(const float *values, size_t size, const Row *row, float *restrict out) {
    const float low = (float)row->min, high = (float)row->max;
    uint32_t finite = 0;
    for (size_t at = 0; at < size; at++) {
        const float above = GREATER(values[at], low);
        const int is_finite = fabsf(values[at]) < INFINITY;
        out[at] = is_finite ? LESSER(above, high) : NAN;
        finite += is_finite;
    }
    return finite;
}

void finish(const Digest *digest, const double *spread_points, Workspace *space, Result *out) {
    Row *row = &out->row;
    float *binned = space->binned[0];
    const size_t finite = clip(digest->sample, digest->size, row, binned);
    for (size_t at = 0, kept = 0; finite < digest->size && kept < finite; at++) {
        binned[kept] = binned[at];
        kept += !isnan(binned[kept]);
    }
    if (!(out->is_finite = finite > 0)) return;

    for (size_t at = 0; at < 3 * digest->units; at++)
        space->unit_counts[at] = (uint32_t)digest->unit_counts[at];
    row->units = (int64_t)digest->units;
    if (digest->units) shares_of_counts(digest->units, row, space->unit_counts, out->shares);
    row->example_spread = example_spread(&digest->examples, digest->mask, spread_points);
    bin(binned, finite, space, out);
}
