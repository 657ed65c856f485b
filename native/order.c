/* Shuffling positions, and finding the block or file that each is in. */
#include "loops.h"

/* This many values are searched for in step, so that the processor overlaps their loads. */
enum { PIECE = 64 };

Status find_runs(Buffer ends, Buffer values, Buffer out) {
    if (out.size != values.size) return WRONG_SIZE;
    for (size_t first = 0, count = values.size / 8; first < count; first += PIECE) {
        size_t piece = count - first < PIECE ? count - first : PIECE;
        uint64_t runs[PIECE] = {0};
        /* The steps do not depend on the value, so shuffled values mispredict no branch. */
        for (size_t left = ends.size / 8; left; left /= 2) {
            for (size_t at = 0; at < piece; at++) {
                int64_t end = (int64_t)element(ends, runs[at] + left / 2);
                uint64_t passed = end <= (int64_t)element(values, first + at);
                runs[at] += -passed & (left - left / 2);
            }
        }
        memcpy(out.data + first * 8, runs, piece * 8);
    }
    return OK;
}

/* The rest mirrors permutation.py bit for bit, since saved states depend on the order. */
enum { ROUNDS = 6 };

static inline uint64_t top_bits(uint64_t value, uint64_t key, unsigned count) {
    uint64_t word = (value + key) * 0xBF58476D1CE4E5B9u;
    return (word ^ word >> 32) * 0x94D049BB133111EBu >> (64 - count);
}

Status permute(Buffer positions, Buffer keys, Buffer out, int64_t size) {
    uint64_t key[ROUNDS];
    if (size < 2 || keys.size != sizeof key || out.size != positions.size) return WRONG_SIZE;
    memcpy(key, keys.data, sizeof key);
    unsigned width = (64 - __builtin_clzll(size)) / 2;
    uint64_t mask = ((uint64_t)1 << width) - 1, height = (size + mask) >> width;
    for (size_t index = 0; index < positions.size / 8; index++) {
        uint64_t value = element(positions, index);
        if (value >= (uint64_t)size) return OUTSIDE_SOURCE; /* It might never come back in. */
        do {
            uint64_t row = value >> width, column = value & mask;
            for (unsigned round = 0; round < ROUNDS; round += 2) {
                row += top_bits(column, key[round], 32) * height >> 32;
                row = row < row - height ? row : row - height;
                column ^= top_bits(row, key[round + 1], width);
            }
            value = row << width | column;
        } while (value >= (uint64_t)size);
        memcpy(out.data + index * sizeof value, &value, sizeof value);
    }
    return OK;
}
