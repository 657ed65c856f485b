/* The loops of the compiled core. They call nothing of Python's, so they run without the GIL and
 * can be fuzzed alone.
 *
 * Every input is untrusted and may be unaligned. It may even change during a call, as a mapped
 * file can, so each length is read once and checked before it is used. After a failure the
 * output holds anything, but nothing outside it was written.
 */
#ifndef AIOLOADER_LOOPS_H
#define AIOLOADER_LOOPS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The compiled core is for little-endian processors."
#endif

typedef struct {
    uint8_t *data;
    size_t size; /* In bytes. */
} Buffer;

typedef enum {
    OK,
    /* The bytes are damaged. integers.py has the message for each, in this order. */
    NO_COUNT,
    COUNT_TOO_LARGE,
    WRONG_CODES,
    BEYOND_INT32,
    /* The caller's arguments are wrong. */
    OUTSIDE_SOURCE,
    WRONG_SIZE,
    /* A file ended early, or the system refused to read it. */
    UNREAD,
    NO_MEMORY,
} Status;

/* Returns one element of an int64 array. A negative one becomes too large for any buffer. */
static inline uint64_t element(Buffer array, size_t index) {
    uint64_t value;
    memcpy(&value, array.data + index * sizeof value, sizeof value);
    return value;
}

/* Fills `out` with one row of `source` for each of the int64 `starts`. */
Status gather_rows(Buffer source, Buffer starts, Buffer out);

/* Fills `out` with ranges of `source`, back to back. `starts` and `lengths` are int64. */
Status gather_ranges(Buffer source, Buffer starts, Buffer lengths, Buffer out);

/* Reads ranges of a file into `out`. Each is three int64 in `ranges`: its start in the file, its
 * length, and its place in `out`. Neighbours in ascending order share a system call. */
Status read_ranges(int fd, Buffer ranges, Buffer out);

/* Reads a range of a file, and returns whether all of it was there. */
bool read_exactly(int fd, uint64_t start, uint64_t length, uint8_t *out);

/* `paths` are back to back, each with a final zero. Fills `versions` with two int64 for each: the
 * file's size, and the time of its last change in nanoseconds. The size is -1 for no plain file. */
Status stat_files(Buffer paths, Buffer versions);

/* Fills `out` with these files, back to back. One that is not of its version any more is UNREAD. */
Status read_files(Buffer paths, Buffer versions, Buffer out);

/* `chunk` starts with a MindRecord row, which is a 64-bit length and that many bytes. Fills the
 * int64 `starts` with the place of each row whose length is in `chunk`, and returns how many. */
size_t find_rows(Buffer chunk, Buffer starts);

/* Fills `out` with how many of the ascending `ends` each of the `values` has reached. All three
 * are int64. */
Status find_runs(Buffer ends, Buffer values, Buffer out);

/* Fills `out` with what stands at the `positions` once the numbers below `size` are shuffled by
 * the six `keys`. All three are of 64-bit integers. */
Status permute(Buffer positions, Buffer keys, Buffer out, int64_t size);

/* Fills the int64 `out` with the sources of a mix's next rows, and adds them to the int64 `counts`.
 * The other three hold a double for each source. */
Status pick_sources(Buffer counts, Buffer shares, Buffer credits, Buffer patience, Buffer out);

/* Puts each of the int64 `lengths` in turn into the fullest row that has room for it, or else into
 * a new one. Fills the int64 `out` with the numbers of those rows. */
Status best_fit(Buffer lengths, uint64_t capacity, Buffer out);

typedef struct {
    Buffer rgb;
    size_t height, width;
} Image;

/* A part of an image, whose edges may lie inside pixels. */
typedef struct {
    double top, left, height, width;
} Box;

/* Fills `out` with a box of `source`, resized. Call it only if `prepare_integers` found the vector
 * instructions. */
Status resize(Image source, Box box, Image out);

/* Builds the tables of `expand_integers`. Call it first. Returns whether the processor has the
 * vector instructions. */
bool prepare_integers(void);

/* `data` holds compressed integer arrays back to back, of these int64 `lengths` in bytes.
 * Fills the int64 `counts` with the number of elements in each. */
Status count_integers(Buffer data, Buffer lengths, Buffer counts);

/* Fills `out` with the elements of all those arrays, as int64 if `wide` and else as int32.
 * `vector` allows vector instructions where the processor has them. */
Status expand_integers(Buffer data, Buffer lengths, Buffer out, bool wide, bool vector);

/* Writes the compressed form of an int64 array if `wide`, and else of an int32 one. Returns its
 * size, or 0 if `out` could not hold the count, the codes and every element at its full width. */
size_t compress_integers(Buffer values, Buffer out, bool wide);

#endif
