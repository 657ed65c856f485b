/* The extension module aioloader._base._jpeg.
 *
 * It is apart from _core, so that a machine without libjpeg-turbo can still load that.
 */
#include "../extension.h"

#include "part.h"

/* The result is a new `bytes`, since cykooz.resizer takes no other buffer. */
static PyObject *py_decode_part(PyObject *module, PyObject *args) {
    Py_buffer data;
    unsigned short height, width; /* No JPEG is larger, and so their product cannot overflow. */
    Part part;
    if (!PyArg_ParseTuple(
            args, "y*IIIHH", &data, &part.reduction, &part.top, &part.left, &height, &width
        )) {
        return NULL;
    }
    part.height = height;
    part.width = width;
    Py_ssize_t size = (Py_ssize_t)height * width * 3;
    PyObject *pixels = PyBytes_FromStringAndSize(NULL, size);
    if (!pixels) {
        PyBuffer_Release(&data);
        return NULL;
    }
    Buffer out = {(uint8_t *)PyBytes_AsString(pixels), (size_t)size};
    char message[MESSAGE_BYTES];
    Outcome outcome;
    Py_BEGIN_ALLOW_THREADS
    outcome = decode_part(bytes_of(&data), part, out, message);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&data);
    if (outcome == DECODED) return pixels;
    Py_DECREF(pixels);
    if (outcome == REFUSED) return PyErr_Format(PyExc_ValueError, "%s", message);
    return Py_BuildValue("");
}

static PyMethodDef methods[] = {
    {"decode_part", py_decode_part, METH_VARARGS,
     "decode_part(data, reduction, top, left, height, width) -> RGB bytes, or None if unusual"},
    {NULL},
};

static int prepare(PyObject *module) { return PyModule_AddIntMacro(module, INTERFACE); }

static PyModuleDef_Slot slots[] = {{Py_mod_exec, prepare}, LAST_SLOTS};

static PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "aioloader._base._jpeg",
    .m_doc = "Decodes a part of a JPEG.",
    .m_methods = methods,
    .m_slots = slots,
};

PyMODINIT_FUNC PyInit__jpeg(void) { return PyModuleDef_Init(&definition); }
