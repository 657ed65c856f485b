/* What the fuzzers share: seeded draws, buffers of exact sizes, and a check. */
#ifndef AIOLOADER_FUZZ_H
#define AIOLOADER_FUZZ_H

#include <stdio.h>
#include <stdlib.h>

#include "loops.h"

static uint64_t state;
static unsigned long long round_;

#define REQUIRE(condition)                                                                   \
    do {                                                                                     \
        if (!(condition)) {                                                                  \
            fprintf(stderr, "Round %llu, line %d: not %s\n", round_, __LINE__, #condition);  \
            abort();                                                                         \
        }                                                                                    \
    } while (0)

static uint64_t draw(void) {
    state = state * 6364136223846793005u + 1442695040888963407u;
    return state ^ state >> 32;
}

static size_t below(size_t limit) { return draw() % limit; }

/* Mostly returns the value, and sometimes one that is near it, negative or huge. */
static uint64_t disturbed(uint64_t value) {
    switch (below(48)) {
    case 0: return value + below(17) - 8;
    case 1: return -value;
    case 2: return draw() >> below(64);
    default: return value;
    }
}

static Buffer allocated(size_t size) { return (Buffer){malloc(size), size}; }

static Buffer copied(const void *bytes, size_t size) {
    Buffer buffer = allocated(size);
    memcpy(buffer.data, bytes, size);
    return buffer;
}

#endif
