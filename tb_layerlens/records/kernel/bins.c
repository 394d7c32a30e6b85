/* The histograms of binning.py, found by counting the floats' top bits and not by sorting. */

#include "kernel.h"

#define TRIM 0.02
#define MARGIN 0.5
#define FEWEST_TO_TRIM 8
#define NOTABLE_ZEROS 0.02

/* A bucket is a sign, an exponent and three bits of mantissa: an eighth of an octave. */
#define BUCKET_SHIFT 20
#define BUCKETS 4096
#define PER_OCTAVE 8
#define DIGIT_BITS 5
#define SIGN 0x80000000u
/* Equal neighbours would wait for each other at one counter, so they take turns among tables. */
#define TABLES 4
#define CHUNK 1024
#define COLUMNS 128

/* Keys are ordered as their values are. */
static inline uint32_t key_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    bits = bits == SIGN ? 0 : bits;
    return bits ^ (bits & SIGN ? ~0u : SIGN);
}

static float value_of(uint32_t key) {
    const uint32_t bits = key ^ (key & SIGN ? SIGN : ~0u);
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static int octave(double magnitude) {
    int exponent;
    frexp(magnitude, &exponent);
    return exponent - 1;
}

static inline void tally(const uint32_t *items, size_t count, uint16_t (*tables)[TABLES]) {
    size_t at = 0;
    for (; at + TABLES <= count; at += TABLES)
        for (size_t table = 0; table < TABLES; table++) tables[items[at + table]][table]++;
    for (; at < count; at++) tables[items[at]][0]++;
}

static inline uint32_t total(const uint16_t tables[TABLES]) {
    return (uint32_t)tables[0] + tables[1] + tables[2] + tables[3];
}

/* Returns the number of zeros. */
VECTORISED static size_t count_buckets(const float *values, size_t count, uint32_t *buckets) {
    uint16_t tables[BUCKETS][TABLES] = {{0}};
    uint32_t found[CHUNK], zeros = 0;
    for (size_t start = 0; start < count; start += CHUNK) {
        const size_t size = LESSER(CHUNK, count - start);
        for (size_t at = 0; at < size; at++) {
            const uint32_t key = key_of(values[start + at]);
            found[at] = key >> BUCKET_SHIFT;
            zeros += key == SIGN;
        }
        tally(found, size, tables);
    }
    for (size_t bucket = 0; bucket < BUCKETS; bucket++) buckets[bucket] = total(tables[bucket]);
    return zeros;
}

/* The key of that rank among those of one bucket. */
static uint32_t select_key(uint32_t *keys, size_t count, size_t rank) {
    for (int shift = BUCKET_SHIFT - DIGIT_BITS; shift >= 0 && count > 1; shift -= DIGIT_BITS) {
        const uint32_t mask = (1u << DIGIT_BITS) - 1;
        uint32_t digits[1 << DIGIT_BITS] = {0}, digit = 0;
        size_t kept = 0;
        for (size_t at = 0; at < count; at++) digits[keys[at] >> shift & mask]++;
        while (rank >= digits[digit]) rank -= digits[digit++];
        for (size_t at = 0; at < count; at++) {
            keys[kept] = keys[at];
            kept += (keys[at] >> shift & mask) == digit;
        }
        count = kept;
    }
    return keys[0];
}

/* The values that would stand at the two `ranks` if all were sorted. */
VECTORISED static void select_values(const float *values, size_t count, const uint32_t *buckets,
                                     size_t ranks[2], uint32_t *spare, double found[2]) {
    uint32_t wanted[2] = {0, 0}, *near = spare + count;
    for (int end = 0; end < 2; end++)
        while (ranks[end] >= buckets[wanted[end]]) ranks[end] -= buckets[wanted[end]++];

    size_t candidates = 0;
    for (size_t start = 0; start < count; start += CHUNK) {
        const size_t size = LESSER(CHUNK, count - start);
        uint32_t keys[CHUNK] = {0}, hits[CHUNK] = {0}, any[COLUMNS] = {0}, columns[COLUMNS];
        for (size_t at = 0; at < size; at++) {
            const uint32_t bucket = (keys[at] = key_of(values[start + at])) >> BUCKET_SHIFT;
            hits[at] = (bucket == wanted[0]) | (bucket == wanted[1]);
        }
        /* Hits are rare: the chunk is seen as a table, and columns without one are passed over. */
        size_t used = 0;
        for (size_t row = 0; row < CHUNK; row += COLUMNS)
            for (size_t column = 0; column < COLUMNS; column++) any[column] |= hits[row + column];
        for (uint32_t column = 0; column < COLUMNS; column++) {
            columns[used] = column;
            used += any[column];
        }
        for (size_t column = 0; column < used; column++)
            for (size_t at = columns[column]; at < size; at += COLUMNS) {
                spare[candidates] = keys[at];
                candidates += hits[at];
            }
    }
    for (int end = 0; end < 2; end++) {
        size_t kept = 0;
        for (size_t at = 0; at < candidates; at++) {
            near[kept] = spare[at];
            kept += spare[at] >> BUCKET_SHIFT == wanted[end];
        }
        found[end] = value_of(select_key(near, kept, ranks[end]));
    }
}

/* Sets the exponent, the first cut and the number of bins. */
static void choose_grid(const double inner[2], double low, double high, Histograms *out) {
    double start = low, stop = high;
    if (inner[0] < inner[1]) {
        const double margin = MARGIN * inner[1] - MARGIN * inner[0];
        start = GREATER(low, inner[0] - margin);
        stop = LESSER(high, inner[1] + margin);
    }
    out->exponent = octave(stop / MOST_CELLS - start / MOST_CELLS) + 1;
    const double width = ldexp(1, out->exponent);
    double first = floor(start / width), last = floor(stop / width) + 1;
    while (first <= last && first * width <= low) first++;
    while (first <= last && last * width >= high) last--;
    out->first_cut = (int)first; /* A bin is at least 2 ** -30 of the values in it. */
    out->bins = (size_t)(last - first + 2);
}

VECTORISED static void count_bins(const float *values, size_t count, Histograms *out) {
    const int before_first = out->first_cut - 1;
    const double scale = ldexp(1, -out->exponent);
    const double lowest = before_first, highest = lowest + (double)out->bins - 1;
    uint16_t tables[MOST_BINS][TABLES] = {{0}};
    uint32_t found[CHUNK];
    for (size_t start = 0; start < count; start += CHUNK) {
        const size_t size = LESSER(CHUNK, count - start);
        for (size_t at = 0; at < size; at++) {
            const double cell = floor(values[start + at] * scale), above = GREATER(cell, lowest);
            found[at] = (uint32_t)((int)LESSER(above, highest) - before_first);
        }
        tally(found, size, tables);
    }
    for (size_t at = 0; at < out->bins; at++) out->counts[at] = total(tables[at]);
}

static void count_octaves(const float *values, size_t count, const uint32_t *buckets,
                          Histograms *out) {
    uint32_t by_exponent[256] = {0};
    for (size_t exponent = 0; exponent < 256; exponent++) {
        const uint32_t *above = buckets + BUCKETS / 2 + exponent * PER_OCTAVE;
        const uint32_t *below = buckets + BUCKETS / 2 - (exponent + 1) * PER_OCTAVE;
        for (size_t at = 0; at < PER_OCTAVE; at++) by_exponent[exponent] += above[at] + below[at];
    }
    int64_t octaves[OCTAVES] = {0};
    for (int exponent = 1; exponent < 255; exponent++)
        octaves[exponent - 127 - LOWEST_OCTAVE] = by_exponent[exponent];
    if (by_exponent[0] > out->zeros) /* Subnormal numbers share one exponent. */
        for (size_t at = 0; at < count; at++)
            if (fpclassify(values[at]) == FP_SUBNORMAL)
                octaves[octave(fabs(values[at])) - LOWEST_OCTAVE]++;

    int first = 0, stop = OCTAVES;
    while (first < stop && !octaves[first]) first++;
    while (first < stop && !octaves[stop - 1]) stop--;
    out->octaves = (size_t)(stop - first);
    out->first_octave = out->octaves ? first + LOWEST_OCTAVE : 0;
    memcpy(out->counts + out->bins, octaves + first, out->octaves * sizeof *octaves);
}

void bin(const float *values, size_t count, const Moments *moments, uint32_t *spare,
         Histograms *out) {
    uint32_t buckets[BUCKETS], negatives = 0;
    const size_t zeros = out->zeros = count_buckets(values, count, buckets);
    const size_t nonzero = count - zeros;
    double inner[2] = {0, 0};
    if (nonzero) {
        const size_t trimmed = nonzero >= FEWEST_TO_TRIM ? (size_t)ceil(TRIM * (nonzero - 1)) : 0;
        size_t ranks[2] = {trimmed, nonzero - 1 - trimmed};
        for (size_t bucket = 0; bucket < BUCKETS / 2; bucket++) negatives += buckets[bucket];
        for (int end = 0; end < 2; end++) ranks[end] += ranks[end] < negatives ? 0 : zeros;
        select_values(values, count, buckets, ranks, spare, inner);
    }
    if (zeros >= NOTABLE_ZEROS * count) {
        inner[0] = LESSER(inner[0], 0);
        inner[1] = GREATER(inner[1], 0);
    }
    choose_grid(inner, moments->low, moments->high, out);
    count_bins(values, count, out);
    count_octaves(values, count, buckets, out);
}
