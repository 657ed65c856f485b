/* The extension module aioloader._base._core, which lends Python's buffers to the loops.
 *
 * Each function takes contiguous buffers, releases the GIL, and returns what its loop does.
 * A Status that means wrong arguments raises instead.
 */
#include <pyconfig.h>

/* Free-threaded Python has no stable ABI, so there the module is built for one version. */
#ifndef Py_GIL_DISABLED
#define Py_LIMITED_API 0x030B0000
#endif
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "loops.h"

/* Raise this, and its twin in native.py, whenever a function is added or its meaning changes. */
enum { INTERFACE = 2 };

static Buffer bytes_of(const Py_buffer *view) { return (Buffer){view->buf, (size_t)view->len}; }

static PyObject *finish(Status status, Py_buffer *views, size_t count) {
    for (size_t view = 0; view < count; view++) PyBuffer_Release(&views[view]);
    if (status == OUTSIDE_SOURCE) {
        return PyErr_Format(PyExc_IndexError, "A range lies outside its source.");
    }
    if (status == WRONG_SIZE) {
        return PyErr_Format(PyExc_ValueError, "The sizes of the arrays do not match.");
    }
    return PyLong_FromLong(status);
}

static PyObject *call_with_three(PyObject *args, Status (*loop)(Buffer, Buffer, Buffer)) {
    Py_buffer views[3];
    Status status;
    if (!PyArg_ParseTuple(args, "y*y*w*", views, views + 1, views + 2)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = loop(bytes_of(views), bytes_of(views + 1), bytes_of(views + 2));
    Py_END_ALLOW_THREADS
    return finish(status, views, 3);
}

static PyObject *py_gather_rows(PyObject *module, PyObject *args) {
    return call_with_three(args, gather_rows);
}

static PyObject *py_count_integers(PyObject *module, PyObject *args) {
    return call_with_three(args, count_integers);
}

static PyObject *py_find_runs(PyObject *module, PyObject *args) {
    return call_with_three(args, find_runs);
}

static PyObject *py_permute(PyObject *module, PyObject *args) {
    Py_buffer views[3];
    Status status;
    long long size;
    if (!PyArg_ParseTuple(args, "y*y*w*L", views, views + 1, views + 2, &size)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = permute(bytes_of(views), bytes_of(views + 1), bytes_of(views + 2), size);
    Py_END_ALLOW_THREADS
    return finish(status, views, 3);
}

static PyObject *py_gather_ranges(PyObject *module, PyObject *args) {
    Py_buffer views[4];
    Status status;
    if (!PyArg_ParseTuple(args, "y*y*y*w*", views, views + 1, views + 2, views + 3)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = gather_ranges(
        bytes_of(views), bytes_of(views + 1), bytes_of(views + 2), bytes_of(views + 3)
    );
    Py_END_ALLOW_THREADS
    return finish(status, views, 4);
}

static PyObject *py_read_ranges(PyObject *module, PyObject *args) {
    Py_buffer views[2];
    Status status;
    int fd;
    if (!PyArg_ParseTuple(args, "iy*w*", &fd, views, views + 1)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = read_ranges(fd, bytes_of(views), bytes_of(views + 1));
    Py_END_ALLOW_THREADS
    return finish(status, views, 2);
}

static PyObject *py_find_rows(PyObject *module, PyObject *args) {
    Py_buffer chunk, starts;
    size_t found;
    if (!PyArg_ParseTuple(args, "y*w*", &chunk, &starts)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    found = find_rows(bytes_of(&chunk), bytes_of(&starts));
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&chunk);
    PyBuffer_Release(&starts);
    return PyLong_FromSize_t(found);
}

static PyObject *py_expand_integers(PyObject *module, PyObject *args) {
    Py_buffer views[3];
    Status status;
    int wide, vector = 1;
    if (!PyArg_ParseTuple(args, "y*y*w*p|p", views, views + 1, views + 2, &wide, &vector)) {
        return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    status = expand_integers(
        bytes_of(views), bytes_of(views + 1), bytes_of(views + 2), wide, vector
    );
    Py_END_ALLOW_THREADS
    return finish(status, views, 3);
}

static PyMethodDef methods[] = {
    {"gather_rows", py_gather_rows, METH_VARARGS, "gather_rows(source, starts, out)"},
    {"gather_ranges", py_gather_ranges, METH_VARARGS,
     "gather_ranges(source, starts, lengths, out)"},
    {"read_ranges", py_read_ranges, METH_VARARGS, "read_ranges(fd, ranges, out)"},
    {"find_rows", py_find_rows, METH_VARARGS, "find_rows(chunk, starts)"},
    {"find_runs", py_find_runs, METH_VARARGS, "find_runs(ends, values, out)"},
    {"permute", py_permute, METH_VARARGS, "permute(positions, keys, out, size)"},
    {"count_integers", py_count_integers, METH_VARARGS, "count_integers(data, lengths, counts)"},
    {"expand_integers", py_expand_integers, METH_VARARGS,
     "expand_integers(data, lengths, out, wide, vector=True)"},
    {NULL},
};

static int prepare(PyObject *module) {
    if (PyModule_AddIntMacro(module, INTERFACE) < 0) return -1;
    return PyModule_AddObjectRef(module, "VECTOR", prepare_integers() ? Py_True : Py_False);
}

static PyModuleDef_Slot slots[] = {
    {Py_mod_exec, prepare},
#ifdef Py_GIL_DISABLED
    /* The only shared state is the tables that `prepare` fills, before any function can run. */
    {Py_mod_gil, Py_MOD_GIL_NOT_USED},
#endif
    {0},
};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "aioloader._base._core",
    .m_doc = "The compiled core. VECTOR says whether it uses vector instructions here.",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
