/* Expanding MindRecord's compressed integers. integers.py describes the format. */
#include "loops.h"

enum { COUNT_BYTES = 4 };

/* The state of one array while it is expanded. */
typedef struct {
    const uint8_t *data;
    size_t readable; /* The size of `data`. Loads may pass the array's end, but never this. */
    size_t at;       /* Where in `data` the next element starts. */
    uint8_t *out;    /* Where the next element goes. */
    bool overflow;   /* Whether an element did not fit in int32. */
} Cursor;

static inline unsigned width_of(unsigned code, unsigned place) {
    return 1u << (code >> (6 - 2 * place) & 3);
}

/* Expands the first `count` elements of one code byte. Returns false if the data ends first. */
static inline bool expand_scalar(Cursor *cursor, unsigned code, unsigned count, bool wide) {
    for (unsigned place = 0; place < count; place++) {
        unsigned width = width_of(code, place), spare_bits = 64 - 8 * width;
        size_t left = cursor->readable - cursor->at;
        uint64_t word = 0;
        if (left >= sizeof word) {
            memcpy(&word, cursor->data + cursor->at, sizeof word);
        } else if (left >= width) {
            memcpy(&word, cursor->data + cursor->at, width);
        } else {
            return false;
        }
        int64_t value = (int64_t)(word << spare_bits) >> spare_bits;
        cursor->overflow |= !wide && value != (int32_t)value;
        memcpy(cursor->out, &value, wide ? 8 : 4);
        cursor->out += wide ? 8 : 4;
        cursor->at += width;
    }
    return true;
}

#if defined(__x86_64__)
#include <immintrin.h>

static bool has_avx2;

/* For each code byte: a shuffle that moves each element to the top of a 32-bit lane, the shifts
 * that bring it down with its sign, and the bytes that the four take, or 0 if one takes eight. */
static _Alignas(16) uint8_t shuffles[256][16];
static _Alignas(16) uint32_t shifts[256][4];
static uint8_t sizes[256];

bool prepare_integers(void) {
    for (unsigned code = 0; code < 256; code++) {
        if (code & code >> 1 & 0x55) continue;
        unsigned size = 0;
        for (unsigned place = 0; place < 4; place++) {
            unsigned width = width_of(code, place);
            for (unsigned byte = 4 - width; byte < 4; byte++) {
                shuffles[code][4 * place + byte] = (uint8_t)size++;
            }
            shifts[code][place] = 32 - 8 * width;
        }
        sizes[code] = (uint8_t)size;
    }
    return has_avx2 = __builtin_cpu_supports("avx2");
}

/* Expands whole code bytes until one needs the scalar loop. Returns how many it did. */
__attribute__((target("avx2"))) static size_t expand_vector(
    Cursor *cursor, const uint8_t *codes, size_t most, bool wide
) {
    if (cursor->readable < sizeof(__m128i)) return 0;
    const uint8_t *data = cursor->data;
    uint8_t *out = cursor->out;
    size_t at = cursor->at, last = cursor->readable - sizeof(__m128i), done = 0;
    for (; done < most && at <= last; done++) {
        unsigned code = codes[done], size = sizes[code];
        if (!size) break;
        __m128i four = _mm_loadu_si128((const __m128i *)(data + at));
        four = _mm_shuffle_epi8(four, _mm_load_si128((const __m128i *)shuffles[code]));
        four = _mm_srav_epi32(four, _mm_load_si128((const __m128i *)shifts[code]));
        if (wide) {
            _mm256_storeu_si256((__m256i *)out, _mm256_cvtepi32_epi64(four));
        } else {
            _mm_storeu_si128((__m128i *)out, four);
        }
        out += wide ? 32 : 16;
        at += size;
    }
    cursor->at = at;
    cursor->out = out;
    return done;
}
#else
bool prepare_integers(void) { return false; }
#endif

/* Reads the element count of the array of `length` bytes at `start`, and checks both. */
static Status read_count(Buffer data, size_t start, uint64_t length, uint64_t *count) {
    if (length > data.size - start) return OUTSIDE_SOURCE;
    if (length < COUNT_BYTES) return NO_COUNT;
    uint32_t big_endian;
    memcpy(&big_endian, data.data + start, COUNT_BYTES);
    *count = __builtin_bswap32(big_endian);
    return COUNT_BYTES + (*count + 3) / 4 + *count > length ? COUNT_TOO_LARGE : OK;
}

Status count_integers(Buffer data, Buffer lengths, Buffer counts) {
    if (counts.size != lengths.size) return WRONG_SIZE;
    for (size_t row = 0, start = 0; row < lengths.size / 8; row++) {
        uint64_t length = element(lengths, row), count;
        Status status = read_count(data, start, length, &count);
        if (status != OK) return status;
        memcpy(counts.data + row * sizeof count, &count, sizeof count);
        start += length;
    }
    return OK;
}

/* Expands one array. Returns false if its codes are wrong or the data ends first. */
static bool expand_array(
    Cursor *cursor, const uint8_t *codes, size_t count, bool wide, bool vector
) {
    size_t whole = count / 4;
    for (size_t done = 0; done < whole; done++) {
#if defined(__x86_64__)
        if (vector && has_avx2) {
            done += expand_vector(cursor, codes + done, whole - done, wide);
            if (done == whole) break;
        }
#endif
        if (!expand_scalar(cursor, codes[done], 4, wide)) return false;
    }
    unsigned rest = count % 4;
    if (!rest) return true;
    unsigned code = codes[whole], unused_codes = code & 0xFF >> 2 * rest;
    return !unused_codes && expand_scalar(cursor, code, rest, wide);
}

Status expand_integers(Buffer data, Buffer lengths, Buffer out, bool wide, bool vector) {
    Cursor cursor = {.data = data.data, .readable = data.size, .out = out.data};
    size_t room = out.size;
    for (size_t row = 0; row < lengths.size / 8; row++) {
        size_t start = cursor.at;
        uint64_t length = element(lengths, row), count;
        Status status = read_count(data, start, length, &count);
        if (status != OK) return status;
        uint64_t needed = count * (wide ? 8 : 4);
        if (needed > room) return WRONG_SIZE;
        room -= needed;
        cursor.at += COUNT_BYTES + (count + 3) / 4;
        bool whole = expand_array(&cursor, data.data + start + COUNT_BYTES, count, wide, vector);
        if (!whole || cursor.at != start + length) return WRONG_CODES;
    }
    return room ? WRONG_SIZE : cursor.overflow ? BEYOND_INT32 : OK;
}

size_t compress_integers(Buffer values, Buffer out, bool wide) {
    size_t item = wide ? 8 : 4, count = values.size / item, size = 4 + (count + 3) / 4;
    if (count > UINT32_MAX || out.size < size + count * item) return 0;
    uint32_t big_endian = __builtin_bswap32((uint32_t)count);
    memcpy(out.data, &big_endian, 4);
    memset(out.data + 4, 0, size - 4);
    for (size_t index = 0; index < count; index++) {
        int64_t value;
        /* All of the element is stored, and the next one overwrites what it does not need. */
        if (wide) {
            memcpy(&value, values.data + index * 8, 8);
            memcpy(out.data + size, &value, 8);
        } else {
            int32_t narrow;
            memcpy(&narrow, values.data + index * 4, 4);
            memcpy(out.data + size, &narrow, 4);
            value = narrow;
        }
        uint64_t magnitude = value < 0 ? ~value : value;
        unsigned code = (magnitude >> 7 != 0) + (magnitude >> 15 != 0) + (magnitude >> 31 != 0);
        out.data[4 + index / 4] |= code << (6 - 2 * (index % 4));
        size += 1u << code;
    }
    return size;
}
