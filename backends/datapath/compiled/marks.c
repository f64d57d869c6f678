// The bytes by which shared blocks are handed back. A plain store could overtake the reads of the block, as on Arm.
#include "extension.h"

#include <stdatomic.h>

// The caller's reference keeps the memory mapped after the buffer is released.
static atomic_uchar *find_mark(PyObject *const *args)
{
    Py_buffer memory;
    if (PyObject_GetBuffer(args[0], &memory, PyBUF_WRITABLE))
        return NULL;
    Py_ssize_t index = PyLong_AsSsize_t(args[1]);
    atomic_uchar *mark = index >= 0 && index < memory.len ? (atomic_uchar *)memory.buf + index : NULL;
    PyBuffer_Release(&memory);
    if (!mark && !PyErr_Occurred())
        PyErr_SetString(PyExc_IndexError, "the mark lies outside the memory");
    return mark;
}

PyObject *store_release(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    atomic_uchar *mark = takes("store_release", count, 3) ? find_mark(args) : NULL;
    long value = mark ? PyLong_AsLong(args[2]) : -1;
    if (PyErr_Occurred())
        return NULL;
    atomic_store_explicit(mark, value, memory_order_release);
    Py_RETURN_NONE;
}

PyObject *load_acquire(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    atomic_uchar *mark = takes("load_acquire", count, 2) ? find_mark(args) : NULL;
    return mark ? PyLong_FromLong(atomic_load_explicit(mark, memory_order_acquire)) : NULL;
}
