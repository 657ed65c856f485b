/* Decoding a part of a JPEG. The rest is only entropy-decoded, which finds any damage in it. */
#include <setjmp.h>
#include <stdio.h>

#include <jpeglib.h>

#include "part.h"

/* Earlier releases give wrong pixels, or crash, after some calls of jpeg_skip_scanlines. */
#if !defined(LIBJPEG_TURBO_VERSION_NUMBER) || LIBJPEG_TURBO_VERSION_NUMBER < 2001000
#error "Decoding a part of a JPEG needs libjpeg-turbo 2.1 or later."
#endif

_Static_assert(JMSG_LENGTH_MAX <= MESSAGE_BYTES, "A message of the library must fit.");

/* Colours are often stored at half the width and interpolated, and the library takes the edge of
 * a part for the image's. So this many more columns are decoded on each side. It also interpolates
 * only where it has more than two stored colours, which the margin gives to any part. */
enum { MARGIN = 4 };

/* The library writes an aligned row past the processor's cache, and copying it out is then slow. */
enum { UNALIGNED = 8 };

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf escape;
    char *message;
} Errors;

static void give_up(j_common_ptr decoder) {
    Errors *errors = (Errors *)decoder->err;
    errors->manager.format_message(decoder, errors->message);
    longjmp(errors->escape, 1);
}

/* After a warning, whose level is negative, the library would go on and make up pixels. */
static void give_up_on_warning(j_common_ptr decoder, int level) {
    if (level < 0) give_up(decoder);
}

/* Returns whether the image is grey, 4:4:4, 4:2:2 or 4:2:0, with Huffman codes. */
static bool is_usual(j_decompress_ptr decoder) {
    if (decoder->arith_code || decoder->data_precision != 8) return false;
    if (decoder->jpeg_color_space != JCS_YCbCr && decoder->jpeg_color_space != JCS_GRAYSCALE) {
        return false;
    }
    for (int index = 0; index < decoder->num_components; index++) {
        jpeg_component_info *component = &decoder->comp_info[index];
        int most = index == 0 && decoder->num_components == 3 ? 2 : 1;
        if (component->h_samp_factor > most) return false;
        if (component->v_samp_factor > component->h_samp_factor) return false;
    }
    return true;
}

/* Returns whether a progressive image lacks some scans. The library then smooths each block by
 * its neighbours, in a way that depends on its release and on the part's edge. */
static bool is_rough(j_decompress_ptr decoder) {
    for (int index = 0; decoder->coef_bits && index < decoder->num_components; index++) {
        for (int term = 0; term < DCTSIZE2; term++) {
            if (decoder->coef_bits[index][term]) return true;
        }
    }
    return false;
}

static bool fits(uint32_t start, uint32_t length, uint32_t size) {
    return length && start < size && length <= size - start;
}

static Outcome read_part(j_decompress_ptr decoder, Part part, Buffer out, char *message) {
    jpeg_read_header(decoder, TRUE);
    if (!is_usual(decoder)) return UNUSUAL;
    decoder->out_color_space = JCS_EXT_RGB;
    decoder->scale_num = 1;
    decoder->scale_denom = part.reduction;
    jpeg_calc_output_dimensions(decoder);
    JDIMENSION height = decoder->output_height, width = decoder->output_width;
    size_t row_bytes = (size_t)part.width * 3;
    if (!fits(part.top, part.height, height) || !fits(part.left, part.width, width) ||
        out.size != row_bytes * part.height) {
        strcpy(message, "The part is not inside the image.");
        return REFUSED;
    }
    jpeg_start_decompress(decoder);
    if (is_rough(decoder)) return UNUSUAL;

    JDIMENSION left = part.left > MARGIN ? part.left - MARGIN : 0;
    JDIMENSION right = part.left + part.width + MARGIN;
    JDIMENSION columns = (right < width ? right : width) - left;
    jpeg_crop_scanline(decoder, &left, &columns); /* It moves `left` back to a block's edge. */
    JSAMPARRAY row =
        decoder->mem->alloc_sarray((j_common_ptr)decoder, JPOOL_IMAGE, columns * 3 + UNALIGNED, 1);
    row[0] += UNALIGNED;

    jpeg_skip_scanlines(decoder, part.top);
    for (size_t index = 0; index < part.height; index++) {
        jpeg_read_scanlines(decoder, row, 1);
        memcpy(out.data + index * row_bytes, row[0] + (part.left - left) * 3, row_bytes);
    }
    /* A skip to the very end would read nothing, and so miss a cut. */
    if (decoder->output_scanline < height) {
        jpeg_skip_scanlines(decoder, height - 1 - decoder->output_scanline);
        jpeg_read_scanlines(decoder, row, 1);
    }
    jpeg_finish_decompress(decoder);
    return DECODED;
}

Outcome decode_part(Buffer data, Part part, Buffer out, char message[MESSAGE_BYTES]) {
    struct jpeg_decompress_struct decoder = {0};
    Errors errors = {.message = message};
    decoder.err = jpeg_std_error(&errors.manager);
    errors.manager.error_exit = give_up;
    errors.manager.emit_message = give_up_on_warning;
    if (setjmp(errors.escape)) {
        jpeg_destroy_decompress(&decoder);
        return REFUSED;
    }
    jpeg_create_decompress(&decoder);
    jpeg_mem_src(&decoder, data.data, data.size);
    Outcome outcome = read_part(&decoder, part, out, message);
    jpeg_destroy_decompress(&decoder);
    return outcome;
}
