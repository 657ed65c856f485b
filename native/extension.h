/* What each extension module needs of Python. Include it before anything else. */
#ifndef AIOLOADER_EXTENSION_H
#define AIOLOADER_EXTENSION_H

#include <pyconfig.h>

/* Free-threaded Python has no stable ABI, so there a module is built for one version. */
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030B0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "loops.h"

/* Raise this, and its twin in native.py, whenever a function is added or its meaning changes. */
enum { INTERFACE = 7 };

/* A module's last slots. It needs no GIL, since its functions share only constant tables. */
#ifdef Py_GIL_DISABLED
#define LAST_SLOTS {Py_mod_gil, Py_MOD_GIL_NOT_USED}, {0}
#else
#define LAST_SLOTS {0}
#endif

static inline Buffer bytes_of(const Py_buffer *view) {
    return (Buffer){view->buf, (size_t)view->len};
}

#endif
