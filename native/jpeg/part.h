/* Decoding a part of a JPEG with libjpeg-turbo. Like the loops, it calls nothing of Python's. */
#ifndef AIOLOADER_PART_H
#define AIOLOADER_PART_H

#include "../loops.h"

/* Some rows and columns of an image, after it was shrunk by `reduction`: 1, 2, 4 or 8. */
typedef struct {
    uint32_t reduction, top, left, height, width;
} Part;

typedef enum {
    DECODED,
    /* The JPEG is of a rare kind, for which a part may not equal that part of the whole. */
    UNUSUAL,
    /* The library complained, or the part is not inside the image. */
    REFUSED,
} Outcome;

enum { MESSAGE_BYTES = 200 };

/* Fills `out` with the RGB pixels that decoding the whole image would give for this part.
 *
 * All of the file is checked, so what is cut or damaged below the part is REFUSED too. Then
 * `message` says why. */
Outcome decode_part(Buffer data, Part part, Buffer out, char message[MESSAGE_BYTES]);

#endif
