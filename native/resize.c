/* Antialiased bilinear resizing of RGB pixels, with AVX2.
 *
 * It rounds as cykooz.resizer does, which is its twin: weights are 16-bit integers, and the rows
 * are blended, and rounded to bytes, before the columns. That library's loops suit long filters,
 * and it copies both images. Here a row stays in the processor's cache from one step to the next.
 */
#include <stdlib.h>

#include "loops.h"

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX2 __attribute__((target("avx2")))

enum { MOST_PRECISION = 21, LONGEST_SIDE = 1 << 28 };

/* Which source pixels blend into each pixel of the result, along one axis. */
typedef struct {
    size_t taps;        /* The weights of each pixel. It is a multiple of 4, filled with zeros. */
    unsigned precision; /* The bits of a weight that follow its binary point. */
    size_t *starts;
    int16_t *weights;
} Filter;

typedef struct {
    size_t source, result; /* The lengths of the two images. */
    double start, length;  /* The box. */
} Axis;

/* Writes one pixel's weights before they are scaled, and returns how many are not zero. */
static size_t weigh(Axis axis, size_t pixel, size_t *start, double *weights) {
    double scale = (axis.start + axis.length - axis.start) / axis.result;
    double radius = scale > 1 ? scale : 1, shrink = 1 / radius, total = 0;
    double centre = axis.start + (pixel + 0.5) * scale;
    size_t count = 0, at = centre > radius ? (size_t)(centre - radius) : 0;
    for (*start = 0; at < axis.source && at < centre + radius; at++) {
        double distance = __builtin_fabs((at - (centre - 0.5)) * shrink);
        if (distance >= 1) continue;
        if (!count) *start = at;
        total += weights[count++] = 1 - distance;
    }
    for (size_t tap = 0; tap < count; tap++) weights[tap] /= total;
    return count;
}

/* Pixels are computed four at a time, so `filter` gets spare ones with no weight. */
static bool make_filter(Axis axis, Filter *filter) {
    size_t room = (size_t)(2 * (axis.length / axis.result)) + 8, pixels = axis.result + 3, most = 0;
    double *exact = calloc(pixels * room, sizeof *exact), largest = 0;
    filter->starts = calloc(pixels, sizeof *filter->starts);
    filter->weights = calloc(pixels * room, sizeof *filter->weights);
    if (!exact || !filter->starts || !filter->weights) return free(exact), false;
    for (size_t pixel = 0; pixel < axis.result; pixel++) {
        size_t count = weigh(axis, pixel, filter->starts + pixel, exact + pixel * room);
        if (count > most) most = count;
        for (size_t tap = 0; tap < count; tap++) {
            if (exact[pixel * room + tap] > largest) largest = exact[pixel * room + tap];
        }
    }
    filter->taps = (most + 3) / 4 * 4;
    unsigned precision = 0;
    while (precision < MOST_PRECISION && largest * (2 << precision) + 0.5 < 1 << 15) precision++;
    filter->precision = precision;
    for (size_t pixel = 0; pixel < axis.result; pixel++) {
        for (size_t tap = 0; tap < most; tap++) {
            double scaled = exact[pixel * room + tap] * (1 << precision);
            filter->weights[pixel * filter->taps + tap] = (int16_t)(scaled + 0.5);
        }
    }
    free(exact);
    return true;
}

/* Returns two neighbouring weights in each 32 bits, as `madd` takes them. */
AVX2 static inline __m256i two_weights(const int16_t *weights) {
    int32_t both;
    memcpy(&both, weights, sizeof both);
    return _mm256_set1_epi32(both);
}

/* Fills `out` with one row of the result, at the source's width. */
AVX2 static void blend_rows(const uint8_t *source, Filter filter, size_t row, Buffer out) {
    const int16_t *weights = filter.weights + row * filter.taps;
    size_t taps = filter.taps, stride = out.size;
    while (taps && !weights[taps - 1]) taps--; /* Those rows may lie below the image. */
    source += filter.starts[row] * stride;
    int half = 1 << (filter.precision - 1);
    if (stride < 32) {
        for (size_t at = 0; at < stride; at++) {
            int sum = half;
            for (size_t tap = 0; tap < taps; tap++) sum += source[tap * stride + at] * weights[tap];
            sum >>= filter.precision;
            out.data[at] = sum > 255 ? 255 : sum;
        }
        return;
    }
    __m256i zero = _mm256_setzero_si256(), bits = _mm256_set1_epi32(filter.precision);
    for (size_t next = 0; next < stride; next += 32) {
        size_t at = next + 32 <= stride ? next : stride - 32; /* The last step overlaps. */
        __m256i sums[4];
        for (int part = 0; part < 4; part++) sums[part] = _mm256_set1_epi32(half);
        for (size_t tap = 0; tap < taps; tap += 2) {
            const uint8_t *above = source + tap * stride + at;
            __m256i upper = _mm256_loadu_si256((const void *)above), lower = zero;
            if (tap + 1 < taps) lower = _mm256_loadu_si256((const void *)(above + stride));
            __m256i low = _mm256_unpacklo_epi8(upper, lower);
            __m256i high = _mm256_unpackhi_epi8(upper, lower);
            __m256i pairs[4] = {
                _mm256_unpacklo_epi8(low, zero), _mm256_unpackhi_epi8(low, zero),
                _mm256_unpacklo_epi8(high, zero), _mm256_unpackhi_epi8(high, zero),
            };
            __m256i both = two_weights(weights + tap);
            for (int part = 0; part < 4; part++) {
                sums[part] = _mm256_add_epi32(sums[part], _mm256_madd_epi16(pairs[part], both));
            }
        }
        for (int part = 0; part < 4; part++) sums[part] = _mm256_srav_epi32(sums[part], bits);
        __m256i bytes = _mm256_packus_epi16(
            _mm256_packs_epi32(sums[0], sums[1]), _mm256_packs_epi32(sums[2], sums[3])
        );
        _mm256_storeu_si256((void *)(out.data + at), bytes);
    }
}

/* Returns a pixel's three channels in the low half, and those of the next but one in the high. */
AVX2 static inline __m256i two_pixels(const uint8_t *row, Filter filter, size_t pixel) {
    /* These put a channel of two neighbouring pixels side by side, as 16-bit integers. */
    const __m256i first = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1)
    );
    const __m256i second = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1)
    );
    const uint8_t *low = row + 3 * filter.starts[pixel], *high = row + 3 * filter.starts[pixel + 2];
    const int16_t *weights = filter.weights + pixel * filter.taps;
    __m256i sum = _mm256_set1_epi32(1 << (filter.precision - 1));
    for (size_t tap = 0; tap < filter.taps; tap += 4) {
        __m256i bytes = _mm256_set_m128i(
            _mm_loadu_si128((const void *)(high + 3 * tap)),
            _mm_loadu_si128((const void *)(low + 3 * tap))
        );
        for (size_t pair = 0; pair < 2; pair++) {
            const int16_t *own = weights + tap + 2 * pair;
            __m256i both =
                _mm256_blend_epi32(two_weights(own), two_weights(own + 2 * filter.taps), 0xF0);
            __m256i channels = _mm256_shuffle_epi8(bytes, pair ? second : first);
            sum = _mm256_add_epi32(sum, _mm256_madd_epi16(channels, both));
        }
    }
    return _mm256_srav_epi32(sum, _mm256_set1_epi32(filter.precision));
}

/* Both rows must have room past their ends: `row` for a whole filter, and `out` for a vector. */
AVX2 static void blend_columns(const uint8_t *row, Filter filter, size_t width, uint8_t *out) {
    const __m128i rgb = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    for (size_t pixel = 0; pixel < width; pixel += 4) {
        __m256i even = two_pixels(row, filter, pixel), odd = two_pixels(row, filter, pixel + 1);
        __m256i words = _mm256_packs_epi32(even, odd);
        __m128i bytes =
            _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        _mm_storeu_si128((void *)(out + 3 * pixel), _mm_shuffle_epi8(bytes, rgb));
    }
}

static bool is_sound(Axis axis) {
    if (!axis.result || axis.result > LONGEST_SIDE || axis.source > LONGEST_SIDE) return false;
    return axis.start >= 0 && axis.length > 0 && axis.start + axis.length <= axis.source;
}

Status resize(Image source, Box box, Image out) {
    Axis down = {source.height, out.height, box.top, box.height};
    Axis across = {source.width, out.width, box.left, box.width};
    if (!is_sound(down) || !is_sound(across)) return OUTSIDE_SOURCE;
    size_t wide_bytes = 3 * source.width, row_bytes = 3 * out.width;
    if (source.rgb.size != source.height * wide_bytes) return WRONG_SIZE;
    if (out.rgb.size != out.height * row_bytes) return WRONG_SIZE;

    Filter rows = {0}, columns = {0};
    uint8_t *wide = NULL, *narrow = malloc(row_bytes + 16);
    if (make_filter(down, &rows) && make_filter(across, &columns)) {
        wide = calloc(wide_bytes + 3 * columns.taps + 16, 1);
    }
    Status status = wide && narrow ? OK : NO_MEMORY;
    for (size_t row = 0; status == OK && row < out.height; row++) {
        blend_rows(source.rgb.data, rows, row, (Buffer){wide, wide_bytes});
        blend_columns(wide, columns, out.width, narrow);
        memcpy(out.rgb.data + row * row_bytes, narrow, row_bytes);
    }
    free(rows.starts), free(rows.weights), free(columns.starts), free(columns.weights);
    free(wide), free(narrow);
    return status;
}

#else

Status resize(Image source, Box box, Image out) {
    (void)source, (void)box, (void)out;
    return WRONG_SIZE;
}

#endif
