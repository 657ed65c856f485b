/* Encodes random JPEGs, damages some, and compares a part of each with the whole, under the
 * sanitizers. `make fuzz` builds and runs it.
 *
 * Usage: fuzz-jpeg [rounds] [seed]
 */
#include <setjmp.h>

#include "../fuzz.h"
#include "part.h"

#include <jpeglib.h>

enum { LONGEST_SIDE = 90, MOST_PIXELS = 1 << 18 };

static unsigned long long outcomes[REFUSED + 1];

static Buffer encode(void) {
    struct jpeg_compress_struct encoder;
    struct jpeg_error_mgr errors;
    unsigned char *bytes = NULL, samples[LONGEST_SIDE * 3];
    unsigned long size = 0;
    encoder.err = jpeg_std_error(&errors);
    jpeg_create_compress(&encoder);
    jpeg_mem_dest(&encoder, &bytes, &size);
    encoder.image_height = 1 + below(LONGEST_SIDE);
    encoder.image_width = 1 + below(LONGEST_SIDE);
    bool grey = below(6) == 0;
    encoder.input_components = grey ? 1 : 3;
    encoder.in_color_space = grey ? JCS_GRAYSCALE : JCS_RGB;
    jpeg_set_defaults(&encoder);
    jpeg_set_quality(&encoder, 30 + below(71), TRUE);
    encoder.comp_info[0].h_samp_factor = below(16) ? 1 + below(2) : 4;
    encoder.comp_info[0].v_samp_factor = 1 + below(2);
    encoder.restart_interval = below(4) ? 0 : 1 + below(9);
    encoder.optimize_coding = below(2);
    /* One scan for each component is a third layout, beside the interleaved and the progressive. */
    jpeg_scan_info scans[3] = {{1, {0}, 0, 63, 0, 0}, {1, {1}, 0, 63, 0, 0}, {1, {2}, 0, 63, 0, 0}};
    switch (below(6)) {
    case 0: jpeg_simple_progression(&encoder); break;
    case 1: encoder.scan_info = scans, encoder.num_scans = encoder.input_components; break;
    }
    jpeg_start_compress(&encoder, TRUE);
    for (JSAMPROW row = samples; encoder.next_scanline < encoder.image_height;) {
        for (size_t at = 0; at < sizeof samples; at++) samples[at] = (uint8_t)draw();
        jpeg_write_scanlines(&encoder, &row, 1);
    }
    jpeg_finish_compress(&encoder);
    jpeg_destroy_compress(&encoder);
    return (Buffer){bytes, size};
}

/* Returns a copy that may have changed bytes, or be cut, or be cut and given an end. */
static Buffer damaged(Buffer sound) {
    size_t size = below(4) ? sound.size : 2 + below(sound.size - 1);
    Buffer data = copied(sound.data, size);
    if (below(2)) memcpy(data.data + size - 2, "\xFF\xD9", 2);
    for (size_t left = below(3) ? 0 : 1 + below(3); left; left--) {
        data.data[below(size)] = (uint8_t)draw();
    }
    return data;
}

static jmp_buf escape;

static void give_up(j_common_ptr decoder) {
    (void)decoder;
    longjmp(escape, 1);
}

static void give_up_on_warning(j_common_ptr decoder, int level) {
    if (level < 0) give_up(decoder);
}

/* The plain decoding of a whole image. Its sides stay 1 if the header cannot be read. */
static struct {
    uint32_t height, width;
    uint8_t pixels[MOST_PIXELS * 3];
} whole;

/* Returns REFUSED if the library complains, and UNUSUAL if the image is too large to try. */
static Outcome decode_whole(Buffer data, uint32_t reduction) {
    static struct jpeg_decompress_struct decoder;
    struct jpeg_error_mgr errors;
    decoder.err = jpeg_std_error(&errors);
    errors.error_exit = give_up;
    errors.emit_message = give_up_on_warning;
    whole.height = whole.width = 1;
    jpeg_create_decompress(&decoder);
    if (setjmp(escape)) {
        jpeg_destroy_decompress(&decoder);
        return REFUSED;
    }
    jpeg_mem_src(&decoder, data.data, data.size);
    jpeg_read_header(&decoder, TRUE);
    if ((size_t)decoder.image_height * decoder.image_width > MOST_PIXELS) {
        jpeg_destroy_decompress(&decoder);
        return UNUSUAL;
    }
    decoder.out_color_space = JCS_RGB;
    decoder.scale_num = 1;
    decoder.scale_denom = reduction;
    jpeg_start_decompress(&decoder);
    whole.height = decoder.output_height;
    whole.width = decoder.output_width;
    while (decoder.output_scanline < whole.height) {
        JSAMPROW row = whole.pixels + (size_t)decoder.output_scanline * whole.width * 3;
        jpeg_read_scanlines(&decoder, &row, 1);
    }
    jpeg_finish_decompress(&decoder);
    jpeg_destroy_decompress(&decoder);
    return DECODED;
}

static void fuzz_part(Buffer data) {
    Part part = {.reduction = 1u << (below(2) ? 0 : below(4))};
    Outcome expected = decode_whole(data, part.reduction);
    if (expected == UNUSUAL) return;
    part.top = below(whole.height);
    part.left = below(whole.width);
    part.height = 1 + below(whole.height - part.top);
    part.width = 1 + below(whole.width - part.left);
    Part sound = part;
    part.top = disturbed(part.top);
    part.left = disturbed(part.left);
    part.height = disturbed(part.height) % 256;
    part.width = disturbed(part.width) % 256;
    size_t row_bytes = part.width * 3;
    Buffer out = allocated(below(50) ? part.height * row_bytes : below(100));
    bool intact = !memcmp(&part, &sound, sizeof part) && out.size == part.height * row_bytes;

    char message[MESSAGE_BYTES];
    Outcome outcome = decode_part(data, part, out, message);
    outcomes[outcome]++;
    REQUIRE(outcome != DECODED || expected == DECODED);
    REQUIRE(outcome != REFUSED || expected == REFUSED || !intact);
    for (size_t row = 0; outcome == DECODED && row < part.height; row++) {
        uint8_t *pixels = whole.pixels + ((part.top + row) * whole.width + part.left) * 3;
        REQUIRE(!memcmp(out.data + row * row_bytes, pixels, row_bytes));
    }
    free(out.data);
}

int main(int argc, char **argv) {
    unsigned long long rounds = argc > 1 ? strtoull(argv[1], NULL, 10) : 5000;
    state = argc > 2 ? strtoull(argv[2], NULL, 10) : 0;
    for (; round_ < rounds; round_++) {
        Buffer sound = encode();
        for (int copy = 0; copy < 4; copy++) {
            Buffer data = damaged(sound);
            fuzz_part(data);
            free(data.data);
        }
        free(sound.data);
    }
    for (int outcome = DECODED; outcome <= REFUSED; outcome++) {
        printf("Outcome %d: %llu times\n", outcome, outcomes[outcome]);
        REQUIRE(outcomes[outcome] > 0);
    }
    return 0;
}
