/* Reading a mapped file that may be cut short, without being killed by SIGBUS. */
#ifndef AIOLOADER_GUARD_H
#define AIOLOADER_GUARD_H

#include "loops.h"

/* Returns what `loop(buffers)` does, or UNREAD if it touched a page that its file no longer has.
 * The loop is then left halfway, so it must hold no lock and no memory of its own. */
Status guarded(Status (*loop)(const Buffer *), const Buffer *buffers);

#endif
