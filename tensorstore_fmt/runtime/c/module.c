/* tensorstore_fmt.runtime._compiled: checks every length, and calls a kernel without the GIL.
 * _compiled.pyi has the signatures. */

#define PY_SSIZE_T_CLEAN
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "core.h"

static const Kernels *kernels[MAX_KERNELS];
static size_t kernel_count;

static size_t size_of(const Py_buffer *buffer) { return (size_t)buffer->len; }

static bool require(bool condition, const char *problem) {
    if (!condition) PyErr_SetString(PyExc_ValueError, problem);
    return condition;
}

static int to_kernels(PyObject *number, void *found) {
    size_t index = PyLong_AsSize_t(number);
    if (!require(index < kernel_count, "there is no such instruction set")) return 0;
    *(const Kernels **)found = kernels[index];
    return 1;
}

static PyObject *hash(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Kernels *chosen;
    Py_buffer data, copy = {0};
    int streaming = 0;
    if (!PyArg_ParseTuple(arguments, "O&y*|w*p", to_kernels, &chosen, &data, &copy, &streaming))
        return NULL;
    PyObject *result = NULL;
    if (require(data.len >= SHORTEST_HASH, "the data is too short") &&
        require(!copy.obj || (copy.len == data.len && data.len % GROUP == 0),
                "the copy and the data are not the same number of whole groups")) {
        Digest digest;
        Py_BEGIN_ALLOW_THREADS
        digest = chosen->hash(data.buf, size_of(&data), copy.buf, streaming);
        Py_END_ALLOW_THREADS
        result =
            Py_BuildValue("KK", (unsigned long long)digest.high, (unsigned long long)digest.low);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&copy);
    return result;
}

static bool holds_samples(const Py_buffer *samples, size_t length, size_t width) {
    size_t blocks = (length / width / GROUP * GROUP + BLOCK - 1) / BLOCK;
    return size_of(samples) >= blocks * width * sizeof(Histogram) &&
           (uintptr_t)samples->buf % sizeof(uint16_t) == 0;
}

static PyObject *encode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Kernels *chosen;
    Py_buffer data, out, samples, scratch;
    unsigned char width, exponent;
    if (!PyArg_ParseTuple(arguments, "O&y*bbw*w*w*", to_kernels, &chosen, &data, &width, &exponent,
                          &out, &samples, &scratch))
        return NULL;
    PyObject *result = NULL;
    if (require(width == 1 || width == 2 || width == 4, "the width is not 1, 2 or 4") &&
        require(out.len - SPARE >= data.len, "the output has no room to spare") &&
        require(holds_samples(&samples, size_of(&data), width), "the samples do not fit") &&
        require(size_of(&scratch) >= sizeof(Scratch), "the scratch memory is too short")) {
        size_t size;
        Py_BEGIN_ALLOW_THREADS
        size = chosen->encode(data.buf, size_of(&data), width, exponent, out.buf, samples.buf,
                              scratch.buf);
        Py_END_ALLOW_THREADS
        result = PyLong_FromSize_t(size);
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&out);
    PyBuffer_Release(&samples);
    PyBuffer_Release(&scratch);
    return result;
}

static PyObject *decode(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Kernels *chosen;
    Py_buffer stored, out, scratch;
    int streaming;
    if (!PyArg_ParseTuple(arguments, "O&y*w*pw*", to_kernels, &chosen, &stored, &out, &streaming,
                          &scratch))
        return NULL;
    const char *problem = "the scratch memory is too short";
    if (size_of(&scratch) >= sizeof(Scratch)) {
        Py_BEGIN_ALLOW_THREADS
        problem = chosen->decode(stored.buf, size_of(&stored), out.buf, size_of(&out), streaming,
                                 scratch.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&stored);
    PyBuffer_Release(&out);
    PyBuffer_Release(&scratch);
    return require(!problem, problem) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *subtract(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Kernels *chosen;
    Py_buffer data, base, planes;
    unsigned char width;
    if (!PyArg_ParseTuple(arguments, "O&y*y*bw*", to_kernels, &chosen, &data, &base, &width,
                          &planes))
        return NULL;
    bool fits = require((width == 1 || width == 2 || width == 4) && data.len % width == 0,
                        "the data is not whole elements of 1, 2 or 4 bytes") &&
                require(base.len == data.len && planes.len == data.len, "the lengths do not agree");
    if (fits) {
        Py_BEGIN_ALLOW_THREADS
        chosen->subtract(data.buf, base.buf, size_of(&data) / width, width, planes.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&data);
    PyBuffer_Release(&base);
    PyBuffer_Release(&planes);
    return fits ? Py_NewRef(Py_None) : NULL;
}

static PyObject *squeeze(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Kernels *chosen;
    Py_buffer plane, mask, packed;
    if (!PyArg_ParseTuple(arguments, "O&y*w*w*", to_kernels, &chosen, &plane, &mask, &packed))
        return NULL;
    PyObject *result = NULL;
    if (require(size_of(&mask) == (size_of(&plane) + 7) / 8 && packed.len == plane.len,
                "the lengths do not agree")) {
        size_t kept;
        Py_BEGIN_ALLOW_THREADS
        kept = chosen->squeeze(plane.buf, size_of(&plane), mask.buf, packed.buf);
        Py_END_ALLOW_THREADS
        result = PyLong_FromSize_t(kept);
    }
    PyBuffer_Release(&plane);
    PyBuffer_Release(&mask);
    PyBuffer_Release(&packed);
    return result;
}

static PyObject *apply(PyObject *Py_UNUSED(module), PyObject *arguments) {
    const Kernels *chosen;
    Py_buffer stored, base, out, room, scratch;
    int streaming;
    if (!PyArg_ParseTuple(arguments, "O&y*y*w*pw*w*", to_kernels, &chosen, &stored, &base, &out,
                          &streaming, &room, &scratch))
        return NULL;
    bool valid = require(base.len == out.len && out.len % GROUP == 0, "the lengths do not agree") &&
                 require(room.len / ROOM >= out.len && size_of(&scratch) >= sizeof(Scratch),
                         "the scratch memory is too short");
    if (valid) {
        Py_BEGIN_ALLOW_THREADS
        valid = chosen->apply(stored.buf, size_of(&stored), base.buf, out.buf, size_of(&out),
                              streaming, room.buf, scratch.buf);
        Py_END_ALLOW_THREADS
        require(valid, "its differences are malformed");
    }
    PyBuffer_Release(&stored);
    PyBuffer_Release(&base);
    PyBuffer_Release(&out);
    PyBuffer_Release(&room);
    PyBuffer_Release(&scratch);
    return valid ? Py_NewRef(Py_None) : NULL;
}

static PyObject *names(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    const char *formats[MAX_KERNELS] = {"(s)", "(ss)", "(sss)"}, *found[MAX_KERNELS] = {NULL};
    for (size_t i = 0; i < kernel_count; i++) found[i] = kernels[i]->name;
    return Py_BuildValue(formats[kernel_count - 1], found[0], found[1], found[2]);
}

static PyMethodDef methods[] = {
    {"names", names, METH_NOARGS, NULL},        {"hash", hash, METH_VARARGS, NULL},
    {"encode", encode, METH_VARARGS, NULL},     {"decode", decode, METH_VARARGS, NULL},
    {"subtract", subtract, METH_VARARGS, NULL}, {"squeeze", squeeze, METH_VARARGS, NULL},
    {"apply", apply, METH_VARARGS, NULL},       {NULL, NULL, 0, NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_compiled",
                                 .m_methods = methods};

PyMODINIT_FUNC PyInit__compiled(void) {
    kernel_count = tsf_find_kernels(kernels);
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntConstant(module, "SPARE", SPARE) ||
                   PyModule_AddIntConstant(module, "ROOM", ROOM) ||
                   PyModule_AddIntConstant(module, "SCRATCH_BYTES", sizeof(Scratch))))
        Py_CLEAR(module);
    return module;
}
