/* Choosing the sources of a mix, and placing samples into packed rows.
 *
 * These mirror mixing.py and fitting.py operation for operation, since saved states depend on them.
 */
#include <stdlib.h>

#include "loops.h"

static inline double real(Buffer array, size_t index) {
    double value;
    memcpy(&value, array.data + index * sizeof value, sizeof value);
    return value;
}

static inline void store(Buffer array, size_t index, uint64_t value) {
    memcpy(array.data + index * sizeof value, &value, sizeof value);
}

/* The row of a mix at which a source is ready, or due. */
typedef struct {
    double row;
    size_t source;
} Turn;

/* A binary heap with the earliest turn first. */
typedef struct {
    Turn *turns;
    size_t size;
} Heap;

static inline bool is_before(Turn one, Turn other) {
    return one.row < other.row || (one.row == other.row && one.source < other.source);
}

static void push(Heap *heap, Turn turn) {
    size_t at = heap->size++;
    for (; at && is_before(turn, heap->turns[(at - 1) / 2]); at = (at - 1) / 2) {
        heap->turns[at] = heap->turns[(at - 1) / 2];
    }
    heap->turns[at] = turn;
}

static size_t pop(Heap *heap) {
    size_t source = heap->turns[0].source, at = 0;
    Turn last = heap->turns[--heap->size];
    for (size_t child = 1; child < heap->size; child = 2 * at + 1) {
        bool has_sibling = child + 1 < heap->size;
        if (has_sibling && is_before(heap->turns[child + 1], heap->turns[child])) child++;
        if (!is_before(heap->turns[child], last)) break;
        heap->turns[at] = heap->turns[child];
        at = child;
    }
    heap->turns[at] = last;
    return source;
}

static inline Turn turn_of(size_t source, double rows, Buffer shares, Buffer credits) {
    return (Turn){(rows - real(credits, source)) / real(shares, source), source};
}

Status pick_sources(Buffer counts, Buffer shares, Buffer credits, Buffer patience, Buffer out) {
    size_t sources = counts.size / 8;
    bool alike = shares.size == counts.size && credits.size == counts.size;
    if (!sources || !alike || patience.size != counts.size || out.size % 8) return WRONG_SIZE;
    /* Each source is in one of the two heaps at a time. */
    Turn *turns = calloc(2 * sources, sizeof *turns);
    if (!turns) return NO_MEMORY;
    Heap waiting = {turns, 0}, ready = {turns + sources, 0};
    uint64_t row = 0;
    for (size_t source = 0; source < sources; source++) {
        row += element(counts, source);
        push(&waiting, turn_of(source, (int64_t)element(counts, source), shares, credits));
    }
    for (size_t index = 0; index < out.size / 8; index++) {
        row++;
        while (waiting.size && (waiting.turns[0].row < (int64_t)row || !ready.size)) {
            size_t source = pop(&waiting);
            double rows = (int64_t)element(counts, source) + real(patience, source);
            push(&ready, turn_of(source, rows, shares, credits));
        }
        size_t source = pop(&ready);
        uint64_t count = element(counts, source) + 1;
        store(counts, source, count);
        push(&waiting, turn_of(source, (int64_t)count, shares, credits));
        store(out, index, source);
    }
    free(turns);
    return OK;
}

/* A packed row that is not full yet. */
typedef struct {
    uint64_t room, row;
} Open;

/* Returns how many of the sorted rows come before this one. */
static size_t count_before(const Open *rows, size_t count, Open sought) {
    size_t low = 0;
    while (low < count) {
        size_t middle = low + (count - low) / 2;
        Open one = rows[middle];
        if (one.room < sought.room || (one.room == sought.room && one.row < sought.row)) {
            low = middle + 1;
        } else {
            count = middle;
        }
    }
    return low;
}

Status best_fit(Buffer lengths, uint64_t capacity, Buffer out) {
    if (out.size != lengths.size) return WRONG_SIZE;
    size_t samples = lengths.size / 8, count = 0, rows = 0;
    Open *open = calloc(samples + 1, sizeof *open);
    if (!open) return NO_MEMORY;
    for (size_t index = 0; index < samples; index++) {
        uint64_t length = element(lengths, index);
        size_t at = count_before(open, count, (Open){length, 0});
        Open chosen = {capacity, rows};
        if (at < count) {
            chosen = open[at];
            memmove(open + at, open + at + 1, (--count - at) * sizeof *open);
        } else {
            rows++;
        }
        store(out, index, chosen.row);
        if (chosen.room > length) {
            chosen.room -= length;
            at = count_before(open, count, chosen);
            memmove(open + at + 1, open + at, (count++ - at) * sizeof *open);
            open[at] = chosen;
        }
    }
    free(open);
    return OK;
}
