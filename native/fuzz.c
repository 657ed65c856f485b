/* Feeds the loops valid and damaged input, in buffers of exact sizes, so that AddressSanitizer
 * sees any step outside one. `make fuzz` builds and runs it.
 *
 * Usage: fuzz [rounds] [seed]
 */
#define _POSIX_C_SOURCE 200809L
#include <unistd.h>

#include "fuzz.h"

enum { MOST_ROWS = 12, MOST_ELEMENTS = 40, ROW_BYTES = 4 + MOST_ELEMENTS * 9 };

static unsigned long long outcomes[NO_MEMORY + 1];

/* Writes a random compressed array and its values, and returns its size in bytes. */
static size_t write_array(uint8_t *stored, int64_t *values, size_t count, unsigned kinds) {
    size_t size = 4 + (count + 3) / 4;
    memset(stored, 0, size);
    stored[3] = (uint8_t)count;
    for (size_t index = 0; index < count; index++) {
        unsigned code = below(kinds), width = 1u << code;
        stored[4 + index / 4] |= code << (6 - 2 * (index % 4));
        values[index] = (int64_t)draw() >> (64 - 8 * width);
        memcpy(stored + size, &values[index], width);
        size += width;
    }
    return size;
}

static void fuzz_integers(void) {
    uint8_t stored[MOST_ROWS * ROW_BYTES];
    int64_t values[MOST_ROWS * MOST_ELEMENTS];
    uint64_t sizes[MOST_ROWS];
    size_t rows = below(MOST_ROWS), size = 0, total = 0;
    unsigned kinds = 1 + below(4);
    bool wide = below(2), intact = below(3) == 0;
    for (size_t row = 0; row < rows; row++) {
        size_t count = below(MOST_ELEMENTS);
        size += sizes[row] = write_array(stored + size, values + total, count, kinds);
        total += count;
    }
    size_t item = wide ? 8 : 4, room = total * item;
    if (!intact) {
        for (size_t left = size ? below(3) : 0; left; left--) stored[below(size)] = (uint8_t)draw();
        for (size_t row = 0; row < rows; row++) sizes[row] = disturbed(sizes[row]);
        if (below(8) == 0) size = below(size + 1);
        if (below(8) == 0) room = below(room + 16);
    }

    Buffer data = copied(stored, size), lengths = copied(sizes, rows * 8);
    Buffer counts = allocated(rows * 8), out = allocated(room), scalar = allocated(room);
    if (count_integers(data, lengths, counts) == OK) {
        for (size_t row = 0; row < rows; row++) REQUIRE(element(counts, row) <= sizes[row]);
    }
    Status status = expand_integers(data, lengths, out, wide, true);
    outcomes[status]++;
    REQUIRE(status == expand_integers(data, lengths, scalar, wide, false));
    REQUIRE(status != OK || !memcmp(out.data, scalar.data, room));
    if (intact && (wide || kinds < 4)) {
        REQUIRE(status == OK);
        for (size_t at = 0; at < total; at++) {
            REQUIRE(!memcmp(out.data + at * item, values + at, item));
        }
    }
    free(data.data), free(lengths.data), free(counts.data), free(out.data), free(scalar.data);
}

static void fuzz_compressing(void) {
    bool wide = below(2);
    size_t item = wide ? 8 : 4, count = below(MOST_ELEMENTS);
    Buffer values = allocated(count * item), back = allocated(count * item);
    for (size_t at = 0; at < count; at++) {
        int64_t value = (int64_t)draw() >> below(64);
        memcpy(values.data + at * item, &value, item);
    }
    size_t room = 4 + (count + 3) / 4 + values.size;
    Buffer out = allocated(disturbed(room) % 1024);
    uint64_t size = compress_integers(values, out, wide);
    REQUIRE((size > 0) == (out.size >= room));
    if (size) {
        Buffer stored = {out.data, size}, lengths = {(uint8_t *)&size, sizeof size};
        REQUIRE(expand_integers(stored, lengths, back, wide, true) == OK);
        REQUIRE(!memcmp(back.data, values.data, values.size));
    }
    free(values.data), free(back.data), free(out.data);
}

static void fuzz_gather(void) {
    uint64_t places[MOST_ROWS], sizes[MOST_ROWS];
    size_t rows = below(MOST_ROWS), width = below(12), total = 0;
    bool ragged = below(2);
    Buffer source = allocated(12 + below(64));
    for (size_t at = 0; at < source.size; at++) source.data[at] = (uint8_t)draw();
    for (size_t row = 0; row < rows; row++) {
        total += sizes[row] = ragged ? below(12) : width;
        places[row] = disturbed(below(source.size - sizes[row] + 1));
        if (ragged) sizes[row] = disturbed(sizes[row]);
    }

    Buffer starts = copied(places, rows * 8), lengths = copied(sizes, rows * 8);
    Buffer out = allocated(disturbed(total) % 256);
    Status status =
        ragged ? gather_ranges(source, starts, lengths, out) : gather_rows(source, starts, out);
    outcomes[status]++;
    for (size_t row = 0, at = 0; status == OK && row < rows; row++) {
        size_t length = ragged ? sizes[row] : out.size / rows;
        REQUIRE(!memcmp(out.data + at, source.data + places[row], length));
        at += length;
    }
    free(source.data), free(starts.data), free(lengths.data), free(out.data);
}

static void fuzz_reading(int fd, Buffer content) {
    uint64_t table[MOST_ROWS][3], start = below(content.size), total = 0;
    size_t rows = below(MOST_ROWS), longest = below(8) ? 40 : 20000;
    bool apart = true;
    for (size_t row = 0; row < rows; row++) {
        uint64_t length = below(longest);
        table[row][0] = disturbed(start);
        table[row][1] = disturbed(length);
        table[row][2] = disturbed(total);
        apart &= table[row][1] <= length && table[row][2] == total;
        start += below(2 * longest + 1200);
        total += length;
    }
    Buffer ranges = copied(table, rows * sizeof table[0]), out = allocated(total);
    Status status = read_ranges(fd, ranges, out);
    outcomes[status]++;
    for (size_t row = 0; status == OK && apart && row < rows; row++) {
        uint64_t *range = table[row];
        REQUIRE(!range[1] || !memcmp(out.data + range[2], content.data + range[0], range[1]));
    }
    free(ranges.data), free(out.data);
}

/* `name` is a file of 100 bytes. Paths are damaged by cutting, so that they name nothing else. */
static void fuzz_files(const char *name, Buffer content) {
    enum { MOST_FILES = 70, FILE_BYTES = 100 };
    char joined[MOST_FILES * 64];
    size_t files = below(MOST_FILES), size = 0;
    bool intact = below(2);
    for (size_t file = 0; file < files; file++) {
        size_t length = intact || below(40) ? strlen(name) : below(strlen(name));
        memcpy(joined + size, name, length);
        joined[size + length] = 0;
        size += length + 1;
    }
    Buffer paths = copied(joined, intact || below(8) ? size : below(size + 1));
    Buffer versions = allocated(intact || below(8) ? files * 16 : below(files * 16 + 20));
    Buffer out = allocated(intact || below(8) ? files * FILE_BYTES : below(files * FILE_BYTES + 9));
    memset(versions.data, 0, versions.size);
    Status status = stat_files(paths, versions);
    REQUIRE(!intact || status == OK);
    if (!intact && versions.size && below(2)) versions.data[below(versions.size)] = (uint8_t)draw();
    status = read_files(paths, versions, out);
    REQUIRE(!intact || status == OK);
    for (size_t at = 0; status == OK && at < out.size; at += FILE_BYTES) {
        REQUIRE(!memcmp(out.data + at, content.data, FILE_BYTES));
    }
    free(paths.data), free(versions.data), free(out.data);
}

static void fuzz_rows(void) {
    Buffer chunk = allocated(below(200)), starts = allocated(below(200));
    memset(chunk.data, 0, chunk.size);
    for (uint64_t at = 0, length; at + 8 <= chunk.size; at += 8 + length % 24) {
        length = disturbed(below(24));
        memcpy(chunk.data + at, &length, 8);
    }
    size_t found = find_rows(chunk, starts);
    for (size_t row = 0; row < found; row++) {
        REQUIRE(element(starts, row) + 8 <= chunk.size);
        REQUIRE(row == 0 || element(starts, row) >= element(starts, row - 1) + 8);
    }
    free(chunk.data), free(starts.data);
}

static void fuzz_order(void) {
    uint64_t places[MOST_ROWS], edges[MOST_ROWS], words[6];
    size_t rows = below(MOST_ROWS), runs = below(MOST_ROWS);
    uint64_t size = 1 + (draw() >> (1 + below(63)));
    bool ascending = true;
    for (size_t row = 0; row < rows; row++) places[row] = disturbed(below(size));
    for (size_t word = 0; word < 6; word++) words[word] = draw();
    for (size_t run = 0; run < runs; run++) {
        edges[run] = disturbed(size / MOST_ROWS * run);
        ascending &= !run || (int64_t)edges[run - 1] <= (int64_t)edges[run];
    }
    Buffer values = copied(places, rows * 8), ends = copied(edges, runs * 8);
    Buffer keys = copied(words, below(16) ? sizeof words : below(sizeof words));
    Buffer out = allocated(disturbed(rows * 8) % 256);
    Status status = permute(values, keys, out, (int64_t)size);
    outcomes[status]++;
    for (size_t row = 0; status == OK && row < rows; row++) {
        REQUIRE(element(out, row) < size);
        REQUIRE((element(out, row) == element(out, 0)) == (places[row] == places[0]));
    }
    status = find_runs(ends, values, out);
    for (size_t row = 0; status == OK && row < rows; row++) {
        size_t reached = 0;
        for (size_t run = 0; run < runs; run++) {
            reached += (int64_t)edges[run] <= (int64_t)places[row];
        }
        REQUIRE(ascending ? element(out, row) == reached : element(out, row) <= runs);
    }
    free(values.data), free(ends.data), free(keys.data), free(out.data);
}

static void fuzz_mixing(void) {
    uint64_t given[MOST_ROWS];
    double reals[MOST_ROWS];
    size_t sources = below(MOST_ROWS);
    Buffer floats[3];
    for (size_t array = 0; array < 3; array++) {
        for (size_t source = 0; source < sources; source++) {
            given[source] = disturbed(below(20));
            reals[source] = below(9) / 8.0;
            /* Any bits at all, so also infinities and NaNs. */
            if (below(20) == 0) memcpy(&reals[source], &(uint64_t){draw() | draw()}, 8);
        }
        floats[array] = copied(reals, below(40) ? sources * 8 : below(sizeof reals));
    }
    Buffer counts = copied(given, sources * 8), out = allocated(disturbed(below(30) * 8) % 256);
    if (pick_sources(counts, floats[0], floats[1], floats[2], out) == OK) {
        for (size_t row = 0; row < out.size / 8; row++) {
            REQUIRE(element(out, row) < sources);
            given[element(out, row)]++;
        }
        REQUIRE(!memcmp(counts.data, given, counts.size));
    }
    for (size_t array = 0; array < 3; array++) free(floats[array].data);
    free(counts.data), free(out.data);
}

static void fuzz_packing(void) {
    uint64_t sizes[MOST_ROWS], used[MOST_ROWS] = {0}, capacity = disturbed(below(30));
    size_t samples = below(MOST_ROWS);
    for (size_t sample = 0; sample < samples; sample++) sizes[sample] = disturbed(below(20));
    Buffer lengths = copied(sizes, samples * 8), rows = allocated(disturbed(samples * 8) % 256);
    Status status = best_fit(lengths, capacity, rows);
    for (size_t sample = 0; status == OK && sample < samples; sample++) {
        uint64_t row = element(rows, sample);
        REQUIRE(row <= sample);
        REQUIRE(!used[row] || sizes[sample] <= capacity - used[row]);
        used[row] += sizes[sample];
    }
    free(lengths.data), free(rows.data);
}

/* A flat image must stay flat, whatever the box. */
static void fuzz_resizing(void) {
    size_t height = 1 + below(below(8) ? 12 : 200), width = 1 + below(below(8) ? 40 : 200);
    Image source = {allocated(height * width * 3), disturbed(height), disturbed(width)};
    uint8_t colour[3] = {(uint8_t)draw(), 0, 255};
    for (size_t at = 0; at < source.rgb.size; at++) source.rgb.data[at] = colour[at % 3];
    double top = below(height * 4) / 4.0, left = below(width * 4) / 4.0;
    Box box = {top, left, (height - top) / (1 + below(3)), (width - left) / (1 + below(3))};
    if (below(8) == 0) memcpy((char *)&box + 8 * below(4), &(uint64_t){draw() >> below(3)}, 8);
    height = 1 + below(12), width = 1 + below(12);
    Image out = {allocated(height * width * 3), disturbed(height), disturbed(width)};
    Status status = resize(source, box, out);
    outcomes[status]++;
    for (size_t at = 0; status == OK && at < out.rgb.size; at++) {
        REQUIRE(out.rgb.data[at] == colour[at % 3]);
    }
    free(source.rgb.data), free(out.rgb.data);
}

int main(int argc, char **argv) {
    unsigned long long rounds = argc > 1 ? strtoull(argv[1], NULL, 10) : 200000;
    state = argc > 2 ? strtoull(argv[2], NULL, 10) : 0;
    bool has_vectors = prepare_integers();
    printf("Vector instructions: %s\n", has_vectors ? "yes" : "no");
    Buffer content = allocated(200000);
    for (size_t at = 0; at < content.size; at++) content.data[at] = (uint8_t)draw();
    FILE *file = tmpfile();
    REQUIRE(file && fwrite(content.data, content.size, 1, file) == 1 && !fflush(file));
    char name[] = "/tmp/aioloader-fuzz-XXXXXX";
    int small = mkstemp(name);
    REQUIRE(small >= 0 && write(small, content.data, 100) == 100 && !close(small));
    for (; round_ < rounds; round_++) {
        if (round_ % 100 == 0) fuzz_files(name, content); /* It makes many system calls. */
        fuzz_integers();
        fuzz_compressing();
        fuzz_gather();
        fuzz_reading(fileno(file), content);
        fuzz_rows();
        fuzz_order();
        fuzz_mixing();
        fuzz_packing();
        if (has_vectors && round_ % 4 == 0) fuzz_resizing();
    }
    REQUIRE(dup(fileno(file)) == small); /* Or a descriptor was left open. */
    free(content.data), fclose(file), unlink(name);
    for (int status = OK; status <= UNREAD; status++) {
        printf("Status %d: %llu times\n", status, outcomes[status]);
        REQUIRE(outcomes[status] > 0); /* Or the input no longer reaches every check. */
    }
    return 0;
}
