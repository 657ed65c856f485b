/* Finding rows, and copying scattered ranges of memory or of a file into one buffer. */
#define _POSIX_C_SOURCE 200809L
#define _FILE_OFFSET_BITS 64
#include <errno.h>
#include <unistd.h>

#include "loops.h"

/* Shuffled rows miss the processor's cache, so each is asked for this many rows early. */
enum { AHEAD = 8 };

/* Ranges of a file are read as one run if the gaps are this small, up to this size of run. */
enum { GAP_BYTES = 1024, RUN_BYTES = 32768 };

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

typedef struct {
    uint64_t start, length, place;
} Range;

static inline Range range_at(Buffer ranges, size_t index) {
    Range range;
    memcpy(&range, ranges.data + index * sizeof range, sizeof range);
    return range;
}

bool read_exactly(int fd, uint64_t start, uint64_t length, uint8_t *out) {
    while (length) {
        ssize_t got = pread(fd, out, length, (off_t)start);
        if (got < 0 && errno == EINTR) continue;
        if (got <= 0) return false;
        start += got, length -= got, out += got;
    }
    return true;
}

/* Returns the size of the run that starts with a range, or 0 if that range is best read alone. */
static size_t run_size(Buffer ranges, size_t first, uint64_t start) {
    Buffer most = {NULL, RUN_BYTES};
    size_t size = 0, index = first;
    for (; index < ranges.size / sizeof(Range); index++) {
        Range range = range_at(ranges, index);
        uint64_t offset = range.start - start;
        if (offset > size + GAP_BYTES || !inside(most, offset, range.length)) break;
        if (offset + range.length > size) size = offset + range.length;
    }
    return index > first + 1 ? size : 0;
}

Status read_ranges(int fd, Buffer ranges, Buffer out) {
    uint8_t bytes[RUN_BYTES];
    Buffer run = {bytes, 0};
    uint64_t run_start = 0;
    for (size_t index = 0; index < ranges.size / sizeof(Range); index++) {
        Range range = range_at(ranges, index);
        if (!inside(out, range.place, range.length)) return WRONG_SIZE;
        if (!range.length) continue;
        if (!inside(run, range.start - run_start, range.length)) {
            run_start = range.start;
            run.size = run_size(ranges, index, run_start);
            if (!read_exactly(fd, run_start, run.size, run.data)) return UNREAD;
        }
        if (inside(run, range.start - run_start, range.length)) {
            memcpy(out.data + range.place, run.data + (range.start - run_start), range.length);
        } else if (!read_exactly(fd, range.start, range.length, out.data + range.place)) {
            return UNREAD;
        }
    }
    return OK;
}

size_t find_rows(Buffer chunk, Buffer starts) {
    uint64_t start = 0, length;
    size_t found = 0;
    while (inside(chunk, start, sizeof length) && found < starts.size / sizeof start) {
        memcpy(starts.data + found++ * sizeof start, &start, sizeof start);
        memcpy(&length, chunk.data + start, sizeof length);
        if (length > chunk.size) break; /* Added to the start, it could wrap round. */
        start += sizeof length + length;
    }
    return found;
}
