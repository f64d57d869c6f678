// What the files of farcall's one extension share. `_extension.pyi` documents what it gives to Python.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// Releasing the GIL costs about as much as a copy of this size, and far more if another thread takes it.
#define COPY_WITHOUT_GIL_FROM (2 << 20)

static inline bool takes(const char *name, Py_ssize_t given, Py_ssize_t wanted)
{
    if (given != wanted)
        PyErr_Format(PyExc_TypeError, "%s() takes %zd arguments, not %zd", name, wanted, given);
    return given == wanted;
}

#define FASTCALL(name, function) {name, (PyCFunction)(void (*)(void))function, METH_FASTCALL, NULL}

// spans.c
extern PyTypeObject SpanType;
PyObject *view_of(PyObject *owner, void *data, Py_ssize_t size);
PyObject *view_of_new_memory(Py_ssize_t size);
PyObject *free_spare(PyObject *module, PyObject *unused);

// tensors.c

#define MOST_DIMENSIONS 16

// A tensor or array in host memory.
typedef struct {
    // Only a SCATTERED one has gaps or overlaps. A PERMUTED tensor may also be expanded, with strides of 0.
    enum { IN_ORDER, PERMUTED, SCATTERED } layout;
    void *data;
    Py_ssize_t size;  // In bytes. What an expanded tensor repeats counts once.
    int itemsize, ndim;
    int64_t shape[MOST_DIMENSIONS], strides[MOST_DIMENSIONS];  // As its own library counts them.
    PyObject *dtype_name;  // Borrowed, and the same object each time.
} Plain;

extern PyObject *tensor_type, *array_type;

// Each is true also if asking raised an exception.
bool may_require_grad(PyObject *tensor);
bool has_attributes(PyObject *value);
// Each returns false for one that is not plain, and with an exception if Python code under a torch mode raised one.
bool describe_tensor(PyObject *tensor, Plain *plain);
bool describe_array(PyObject *array, Plain *plain);
// These too may give up with no exception, as they do for a tensor whose storage was shrunk.
bool has_all_elements(PyObject *value, const Plain *plain);
PyObject *copy_in_order(PyObject *value, Plain *plain);  // `plain` then describes the copy.
PyObject *view_of_elements(PyObject *value, const Plain *plain);
PyObject *use_tensors(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *dense(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *take_apart(PyObject *module, PyObject *tensor);

// fast_pickler.c
PyObject *dump(PyObject *module, PyObject *const *args, Py_ssize_t count);

// copies.c
PyObject *scatter(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *gather(PyObject *module, PyObject *const *args, Py_ssize_t count);

// marks.c
PyObject *store_release(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *load_acquire(PyObject *module, PyObject *const *args, Py_ssize_t count);

// mailbox.c
extern PyTypeObject MailboxType;
extern const Py_ssize_t mailbox_bytes;
extern PyObject *malformed_error;
PyObject *await_mail(PyObject *module, PyObject *const *args, Py_ssize_t count);
