/* The extension module aioloader._base._core, which lends Python's buffers to the loops.
 *
 * Each function takes contiguous buffers, releases the GIL, and returns what its loop does.
 * A Status that means wrong arguments raises instead.
 */
#include "extension.h"

#include "guard.h"

static void release(Py_buffer *views, size_t count) {
    for (size_t view = 0; view < count; view++) PyBuffer_Release(&views[view]);
}

static PyObject *finish(Status status, Py_buffer *views, size_t count) {
    release(views, count);
    if (status == OUTSIDE_SOURCE) {
        return PyErr_Format(PyExc_IndexError, "A range lies outside its source.");
    }
    if (status == WRONG_SIZE) {
        return PyErr_Format(PyExc_ValueError, "The sizes of the arrays do not match.");
    }
    if (status == NO_MEMORY) return PyErr_NoMemory();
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

/* Runs a loop whose source may be a mapped file. One that was cut short raises OSError. */
static PyObject *call_guarded(Status (*loop)(const Buffer *), Py_buffer *views, size_t count) {
    Buffer buffers[4];
    Status status;
    for (size_t view = 0; view < count; view++) buffers[view] = bytes_of(&views[view]);
    Py_BEGIN_ALLOW_THREADS
    status = guarded(loop, buffers);
    Py_END_ALLOW_THREADS
    if (status != UNREAD) return finish(status, views, count);
    release(views, count);
    return PyErr_Format(PyExc_OSError, "A mapped file was cut short, or cannot be read.");
}

static Status gather_rows_of(const Buffer *buffers) {
    return gather_rows(buffers[0], buffers[1], buffers[2]);
}

static PyObject *py_gather_rows(PyObject *module, PyObject *args) {
    Py_buffer views[3];
    if (!PyArg_ParseTuple(args, "y*y*w*", views, views + 1, views + 2)) return NULL;
    return call_guarded(gather_rows_of, views, 3);
}

static Status gather_ranges_of(const Buffer *buffers) {
    return gather_ranges(buffers[0], buffers[1], buffers[2], buffers[3]);
}

static PyObject *py_gather_ranges(PyObject *module, PyObject *args) {
    Py_buffer views[4];
    if (!PyArg_ParseTuple(args, "y*y*y*w*", views, views + 1, views + 2, views + 3)) return NULL;
    return call_guarded(gather_ranges_of, views, 4);
}

static PyObject *py_count_integers(PyObject *module, PyObject *args) {
    return call_with_three(args, count_integers);
}

static PyObject *py_find_runs(PyObject *module, PyObject *args) {
    return call_with_three(args, find_runs);
}

static PyObject *py_pick_sources(PyObject *module, PyObject *args) {
    Py_buffer views[5];
    Status status;
    if (!PyArg_ParseTuple(args, "w*y*y*y*w*", views, views + 1, views + 2, views + 3, views + 4)) {
        return NULL;
    }
    Py_BEGIN_ALLOW_THREADS
    status = pick_sources(
        bytes_of(views), bytes_of(views + 1), bytes_of(views + 2), bytes_of(views + 3),
        bytes_of(views + 4)
    );
    Py_END_ALLOW_THREADS
    return finish(status, views, 5);
}

static PyObject *py_best_fit(PyObject *module, PyObject *args) {
    Py_buffer views[2];
    Status status;
    long long capacity;
    if (!PyArg_ParseTuple(args, "y*Lw*", views, &capacity, views + 1)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = best_fit(bytes_of(views), capacity, bytes_of(views + 1));
    Py_END_ALLOW_THREADS
    return finish(status, views, 2);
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

static PyObject *py_stat_files(PyObject *module, PyObject *args) {
    Py_buffer views[2];
    Status status;
    if (!PyArg_ParseTuple(args, "y*w*", views, views + 1)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    status = stat_files(bytes_of(views), bytes_of(views + 1));
    Py_END_ALLOW_THREADS
    return finish(status, views, 2);
}

static PyObject *py_read_files(PyObject *module, PyObject *args) {
    return call_with_three(args, read_files);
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

static PyObject *py_compress_integers(PyObject *module, PyObject *args) {
    Py_buffer views[2];
    size_t size;
    int wide;
    if (!PyArg_ParseTuple(args, "y*w*p", views, views + 1, &wide)) return NULL;
    Py_BEGIN_ALLOW_THREADS
    size = compress_integers(bytes_of(views), bytes_of(views + 1), wide);
    Py_END_ALLOW_THREADS
    if (!size) return finish(WRONG_SIZE, views, 2);
    release(views, 2);
    return PyLong_FromSize_t(size);
}

static PyObject *py_resize(PyObject *module, PyObject *args) {
    Py_buffer views[2];
    Status status;
    Py_ssize_t sides[4];
    Box box;
    if (!PyArg_ParseTuple(
            args, "y*(nn)(dddd)w*(nn)", views, sides, sides + 1, &box.top, &box.left, &box.height,
            &box.width, views + 1, sides + 2, sides + 3
        )) {
        return NULL;
    }
    Image source = {bytes_of(views), sides[0], sides[1]};
    Image out = {bytes_of(views + 1), sides[2], sides[3]};
    Py_BEGIN_ALLOW_THREADS
    status = resize(source, box, out);
    Py_END_ALLOW_THREADS
    return finish(status, views, 2);
}

static PyMethodDef methods[] = {
    {"gather_rows", py_gather_rows, METH_VARARGS, "gather_rows(source, starts, out)"},
    {"gather_ranges", py_gather_ranges, METH_VARARGS,
     "gather_ranges(source, starts, lengths, out)"},
    {"read_ranges", py_read_ranges, METH_VARARGS, "read_ranges(fd, ranges, out)"},
    {"stat_files", py_stat_files, METH_VARARGS, "stat_files(paths, versions)"},
    {"read_files", py_read_files, METH_VARARGS, "read_files(paths, versions, out)"},
    {"find_rows", py_find_rows, METH_VARARGS, "find_rows(chunk, starts)"},
    {"find_runs", py_find_runs, METH_VARARGS, "find_runs(ends, values, out)"},
    {"permute", py_permute, METH_VARARGS, "permute(positions, keys, out, size)"},
    {"pick_sources", py_pick_sources, METH_VARARGS,
     "pick_sources(counts, shares, credits, patience, out)"},
    {"best_fit", py_best_fit, METH_VARARGS, "best_fit(lengths, capacity, out)"},
    {"count_integers", py_count_integers, METH_VARARGS, "count_integers(data, lengths, counts)"},
    {"expand_integers", py_expand_integers, METH_VARARGS,
     "expand_integers(data, lengths, out, wide, vector=True)"},
    {"compress_integers", py_compress_integers, METH_VARARGS,
     "compress_integers(values, out, wide)"},
    {"resize", py_resize, METH_VARARGS, "resize(rgb, shape, box, out, out_shape), if VECTOR"},
    {NULL},
};

static int prepare(PyObject *module) {
    if (PyModule_AddIntMacro(module, INTERFACE) < 0) return -1;
    return PyModule_AddObjectRef(module, "VECTOR", prepare_integers() ? Py_True : Py_False);
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, prepare}, LAST_SLOTS};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "aioloader._base._core",
    .m_doc = "The compiled core. VECTOR says whether it uses vector instructions here.",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__core(void) { return PyModuleDef_Init(&definition); }
