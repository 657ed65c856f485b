/* Copying scattered ranges of bytes into one buffer. */
#include "loops.h"

/* Shuffled rows miss the processor's cache, so each is asked for this many rows early. */
enum { AHEAD = 8 };

static inline bool inside(Buffer source, uint64_t start, uint64_t length) {
    return start <= source.size && length <= source.size - start;
}

static inline void prefetch(Buffer source, Buffer starts, size_t row) {
    if (row < starts.size / 8) {
        /* A prefetch never faults, so its address needs no check. */
        uintptr_t address = (uintptr_t)source.data + (uintptr_t)element(starts, row);
        __builtin_prefetch((const void *)address);
    }
}

static inline Status copy_rows(Buffer source, Buffer starts, uint8_t *out, size_t width) {
    for (size_t row = 0; row < starts.size / 8; row++) {
        prefetch(source, starts, row + AHEAD);
        uint64_t start = element(starts, row);
        if (!inside(source, start, width)) return OUTSIDE_SOURCE;
        if (width) memmove(out + row * width, source.data + start, width);
    }
    return OK;
}

Status gather_rows(Buffer source, Buffer starts, Buffer out) {
    size_t rows = starts.size / 8, width = rows ? out.size / rows : 0;
    if (rows * width != out.size) return WRONG_SIZE;
    /* With a constant width, the compiler moves a row in one instruction. */
    switch (width) {
    case 4: return copy_rows(source, starts, out.data, 4);
    case 8: return copy_rows(source, starts, out.data, 8);
    default: return copy_rows(source, starts, out.data, width);
    }
}

Status gather_ranges(Buffer source, Buffer starts, Buffer lengths, Buffer out) {
    if (starts.size != lengths.size) return WRONG_SIZE;
    size_t filled = 0;
    for (size_t row = 0; row < starts.size / 8; row++) {
        prefetch(source, starts, row + AHEAD);
        uint64_t start = element(starts, row), length = element(lengths, row);
        if (!inside(source, start, length)) return OUTSIDE_SOURCE;
        if (!inside(out, filled, length)) return WRONG_SIZE;
        if (length) memmove(out.data + filled, source.data + start, length);
        filled += length;
    }
    return filled == out.size ? OK : WRONG_SIZE;
}
