/* The host's part for a tensor that a device has gone through: `digest_in` of device/unpacking.py,
 * and `finish` of numpy_kernel.py. */

#include "kernel.h"

/* What a large tensor's summary begins with. See device/layout.py. */
enum { FORM, IS_MASKED, SAMPLE, EXAMPLES, POSITIONS, PARTS, LOW, HIGH, HALF_CENTER, SCALE, TOTAL,
       SQUARES, HEAD };
enum { FINITE, NANS, INFINITIES, ZEROS, COUNTS };
#define MOST_PARTS 16

static int is_up_to(float number, float most) { return 0 <= number && number <= most; }

static int64_t whole(const float *parts, size_t count, size_t stride) {
    int64_t total = 0;
    for (size_t at = 0; at < count; at++) total += (int64_t)parts[at * stride];
    return total;
}

/* Returns 0 if they have no finite range. */
static int take_moments(const float *head, double divisor, Row *row) {
    row->min = row->mean = head[LOW] / (float)divisor;
    row->max = head[HIGH] / (float)divisor;
    if (row->min < row->max) {
        const double offset = head[TOTAL] / (double)row->count;
        const double variance = head[SQUARES] / (double)row->count - offset * offset;
        const double mean = (head[HALF_CENTER] + offset / head[SCALE]) / divisor * 2;
        const double std = sqrt(GREATER(variance, 0)) / head[SCALE] / divisor * 2;
        row->mean = LESSER(GREATER(mean, row->min), row->max);
        row->std = LESSER(std, row->max / 2 - row->min / 2);
    }
    return row->min <= row->max && isfinite(row->max - row->min);
}

Digest digest_in(const float *head, size_t length, double divisor, Row *row) {
    const Digest none = {0};
    if (length < HEAD || !is_up_to(head[PARTS], MOST_PARTS)) return none;
    const size_t parts = (size_t)head[PARTS];
    const float *counts = head + HEAD, *of_units = counts + COUNTS * parts;
    if (length < HEAD + COUNTS * parts + 2) return none;
    if (!(is_up_to(of_units[0], MOST_PARTS) && is_up_to(of_units[1], MOST_UNITS) &&
          is_up_to(head[SAMPLE], BIN_ALL_UP_TO) && is_up_to(head[EXAMPLES], SPREAD_EXAMPLES) &&
          is_up_to(head[POSITIONS], SPREAD_POSITIONS)))
        return none;

    Digest digest = {.size = (size_t)head[SAMPLE], .divisor = (float)divisor,
                     .unit_counts = of_units + 2, .parts = (size_t)of_units[0],
                     .units = (size_t)of_units[1]};
    const size_t examples = (size_t)head[EXAMPLES], spread = examples * (size_t)head[POSITIONS];
    const size_t start = digest.unit_counts - head + digest.parts * 3 * digest.units;
    if (length < start + digest.size + spread * (head[IS_MASKED] ? 2 : 1)) return none;
    digest.sample = head + start;
    digest.examples = (Tensor){digest.sample + digest.size, .count = spread, .examples = examples};
    digest.mask = head[IS_MASKED] ? digest.examples.values + spread : NULL;

    row->count = whole(counts + FINITE * parts, parts, 1);
    row->zero = whole(counts + ZEROS * parts, parts, 1);
    row->flags |= head[IS_MASKED] ? MASKED : 0;
    const int is_finite = row->count && !whole(counts + NANS * parts, 2 * parts, 1);
    const int fits = !digest.units || row->count / digest.units <= INT32_MAX;
    const int is_plain = is_finite && fits && (divisor == 1 || !examples);
    return is_plain && take_moments(head, divisor, row) ? digest : none;
}

/* Where a device takes subnormal numbers for zero, they may lie beyond its extremes. Returns how
 * many values are finite; the others become NaN. */
VECTORISED size_t clip(const Digest *digest, const Row *row, float *restrict out) {
    const float low = (float)row->min, high = (float)row->max, divisor = digest->divisor;
    const float *values = digest->sample;
    const size_t size = digest->size;
    uint32_t finite = 0;
    for (size_t at = 0; at < size; at++) {
        const float value = values[at] / divisor, above = GREATER(value, low);
        const int is_finite = fabsf(value) < INFINITY;
        out[at] = is_finite ? LESSER(above, high) : NAN;
        finite += is_finite;
    }
    return finite;
}

void finish(const Digest *digest, const double *spread_points, Workspace *space, Result *out) {
    Row *row = &out->row;
    float *binned = space->binned[0];
    const size_t finite = clip(digest, row, binned);
    for (size_t at = 0, kept = 0; finite < digest->size && kept < finite; at++) {
        binned[kept] = binned[at];
        kept += !isnan(binned[kept]);
    }
    if (!(out->is_finite = finite > 0)) return;

    const size_t counted = 3 * digest->units;
    for (size_t at = 0; at < counted; at++)
        space->unit_counts[at] = (uint32_t)whole(digest->unit_counts + at, digest->parts, counted);
    row->units = (int64_t)digest->units;
    if (digest->units) shares_of_counts(digest->units, row, space->unit_counts, out->shares);
    row->example_spread = example_spread(&digest->examples, digest->mask, spread_points);
    bin(binned, finite, space, out);
}
