// Looks at plain tensors and arrays, and makes a tensor from memory. Whatever is not plain is left to Python.
#include "extension.h"
#include "dlpack.h"

#define MOST_DTYPES 48

typedef struct {
    PyObject *dtype, *name;
    DLType type;  // For torch's only.
} Dtype;

typedef struct {
    Dtype all[MOST_DTYPES];
    int count;
} Dtypes;

PyObject *tensor_type, *array_type;
static const DLExchange *exchange;
static Dtypes tensor_dtypes, array_dtypes;
static PyObject *dtypes_by_name, *reference_dense;
static struct {
    PyObject *dtype, *requires_grad, *is_neg, *is_conj, *storage_offset, *untyped_storage, *nbytes, *contiguous, *copy;
} names;

static const Dtype *dtype_of(PyObject *value, const Dtypes *dtypes)
{
    PyObject *dtype = PyObject_GetAttr(value, names.dtype);
    const Dtype *found = NULL;
    for (int index = 0; index < dtypes->count && !found; index++)
        found = dtypes->all[index].dtype == dtype ? &dtypes->all[index] : NULL;
    Py_XDECREF(dtype);
    return found;
}

static bool is_false(PyObject *taken)
{
    bool result = taken == Py_False;
    Py_XDECREF(taken);
    return result;
}

bool has_attributes(PyObject *value)
{
    PyObject *attributes = PyObject_GenericGetDict(value, NULL);
    bool result = !attributes || PyDict_GET_SIZE(attributes);
    Py_XDECREF(attributes);
    return result;
}

static bool not_plain(void)
{
    PyErr_Clear();
    return false;
}

// -1 with an exception, if there is one.
static int64_t ask(PyObject *value, PyObject *method)
{
    PyObject *answer = PyObject_CallMethodNoArgs(value, method);
    int64_t number = answer ? PyLong_AsLongLong(answer) : -1;
    Py_XDECREF(answer);
    return number;
}

// If a storage has no memory, a view's address is just its offset. A high address is real, which saves asking torch.
static bool has_memory(PyObject *tensor, uint64_t address, int itemsize)
{
    return address >> 40 || (address != (uint64_t)ask(tensor, names.storage_offset) * itemsize && !PyErr_Occurred());
}

// Whether the strides are those of a contiguous tensor with its dimensions in some other order.
static bool is_dense(const Plain *plain)
{
    int64_t filled = 1;
    for (int round = 0; round < plain->ndim; round++)
        for (int axis = 0; axis < plain->ndim; axis++)
            if (plain->shape[axis] > 1 && plain->strides[axis] == filled)
                filled *= plain->shape[axis];
    return filled == plain->size / plain->itemsize;
}

bool may_require_grad(PyObject *tensor)
{
    return !is_false(PyObject_GetAttr(tensor, names.requires_grad));
}

bool describe_tensor(PyObject *tensor, Plain *plain)
{
    // DLPack gives several of torch's dtypes one code, so the tensor is asked for its own.
    const Dtype *dtype = dtype_of(tensor, &tensor_dtypes);
    if (!dtype || has_attributes(tensor) || !is_false(PyObject_CallMethodNoArgs(tensor, names.is_neg)) ||
        (dtype->type.code == DL_COMPLEX && !is_false(PyObject_CallMethodNoArgs(tensor, names.is_conj))))
        return false;
    DLTensor seen;
    if (exchange->describe(tensor, &seen) || seen.device_type != DL_CPU || seen.ndim > MOST_DIMENSIONS ||
        seen.type.bits != dtype->type.bits)
        return not_plain();
    plain->size = plain->itemsize = seen.type.bits / 8;
    plain->ndim = seen.ndim;
    plain->dtype_name = dtype->name;
    plain->layout = IN_ORDER;
    bool is_expanded = false;
    for (int axis = seen.ndim - 1; axis >= 0; axis--) {
        plain->shape[axis] = seen.shape[axis], plain->strides[axis] = seen.strides[axis];
        // The stride of a dimension of one element can still say that an image has its channels last.
        if ((seen.shape[axis] > 1 || seen.ndim >= 4) && seen.strides[axis] != plain->size / plain->itemsize)
            plain->layout = SCATTERED;
        if (seen.shape[axis] > 1 && !seen.strides[axis])
            is_expanded = true;
        else if (__builtin_mul_overflow(plain->size, seen.shape[axis], &plain->size))
            return false;
    }
    if (!plain->size) {
        plain->layout = IN_ORDER, plain->data = NULL;
        return true;
    }
    if (plain->layout == SCATTERED && is_dense(plain))
        plain->layout = PERMUTED;
    if (is_expanded && plain->layout == SCATTERED)
        return false;
    if (!seen.data || !has_memory(tensor, (uintptr_t)seen.data, plain->itemsize))
        return false;
    plain->data = (char *)seen.data + seen.byte_offset;
    return true;
}

bool describe_array(PyObject *array, Plain *plain)
{
    const Dtype *dtype = dtype_of(array, &array_dtypes);
    Py_buffer seen;
    if (!dtype || PyObject_GetBuffer(array, &seen, PyBUF_STRIDES))
        return not_plain();
    plain->data = seen.buf, plain->size = seen.len, plain->ndim = seen.ndim, plain->dtype_name = dtype->name;
    plain->layout = PyBuffer_IsContiguous(&seen, 'C') ? IN_ORDER : SCATTERED;
    if (plain->layout == SCATTERED && PyBuffer_IsContiguous(&seen, 'F'))
        plain->layout = PERMUTED;
    for (int axis = 0; axis < seen.ndim && axis < MOST_DIMENSIONS; axis++)
        plain->shape[axis] = seen.shape[axis], plain->strides[axis] = seen.strides[axis];
    PyBuffer_Release(&seen);
    return plain->ndim <= MOST_DIMENSIONS;
}

// NULL also if the storage has been shrunk under the tensor, which torch itself would read beyond.
static PyObject *storage_of(PyObject *tensor, const Plain *plain)
{
    int64_t offset = ask(tensor, names.storage_offset), last = offset;
    for (int axis = 0; axis < plain->ndim; axis++)
        last += (plain->shape[axis] - 1) * plain->strides[axis];
    PyObject *storage = offset < 0 ? NULL : PyObject_CallMethodNoArgs(tensor, names.untyped_storage);
    if (storage && plain->size && ask(storage, names.nbytes) / plain->itemsize <= last)
        Py_CLEAR(storage);
    return storage;
}

// For a tensor this is its storage, since after `tensor.data = other` the tensor no longer keeps this memory alive.
static PyObject *owner_of(PyObject *value, const Plain *plain)
{
    return (PyObject *)Py_TYPE(value) == tensor_type ? storage_of(value, plain) : Py_NewRef(value);
}

bool has_all_elements(PyObject *value, const Plain *plain)
{
    PyObject *owner = owner_of(value, plain);
    bool found = owner != NULL;
    Py_XDECREF(owner);
    return found;
}

PyObject *copy_in_order(PyObject *value, Plain *plain)
{
    if (!has_all_elements(value, plain))
        return NULL;
    bool is_tensor = (PyObject *)Py_TYPE(value) == tensor_type;
    PyObject *copy = PyObject_CallMethodNoArgs(value, is_tensor ? names.contiguous : names.copy);
    // Under a torch mode the call may have returned anything.
    if (copy && !(Py_TYPE(copy) == Py_TYPE(value) && (is_tensor ? describe_tensor : describe_array)(copy, plain) &&
                  plain->layout != SCATTERED))
        Py_CLEAR(copy);
    return copy;
}

PyObject *view_of_elements(PyObject *value, const Plain *plain)
{
    PyObject *owner = owner_of(value, plain);
    PyObject *view = owner ? view_of(owner, plain->data, plain->size) : NULL;
    Py_XDECREF(owner);
    return view;
}

// One allocation holds this, the shape, the strides and, if they are few, the elements.
typedef struct {
    DLManaged managed;
    Py_buffer borrowed;
    int64_t dimensions[];
} Made;

// torch frees a tensor without the GIL, and taking it again costs more than a copy of this size.
#define COPIED_UP_TO 4096
#define ALIGNMENT 16

static void release_copy(DLManaged *managed)
{
    free(managed);
}

static void release_borrowed(DLManaged *managed)
{
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        PyBuffer_Release(&((Made *)managed)->borrowed);
        PyGILState_Release(state);
    }
    free(managed);
}

// The peer wrote the shape, so it must account for exactly the bytes that came.
static bool read_shape(PyObject *given, Py_ssize_t size, int itemsize, Plain *plain)
{
    if (size < 1 || size % itemsize)
        return false;
    int64_t left = size / itemsize;
    if (!given) {
        plain->ndim = 1, plain->shape[0] = left;
        return true;
    }
    if (!PyTuple_CheckExact(given) || PyTuple_GET_SIZE(given) > MOST_DIMENSIONS)
        return false;
    plain->ndim = (int)PyTuple_GET_SIZE(given);
    for (int axis = 0; axis < plain->ndim; axis++) {
        PyObject *item = PyTuple_GET_ITEM(given, axis);
        int64_t length = plain->shape[axis] = PyLong_CheckExact(item) ? PyLong_AsLongLong(item) : 0;
        if (length < 1 || left % length)
            return false;
        left /= length;
    }
    return left == 1;
}

static PyObject *make_tensor(Py_buffer *data, DLType type, const Plain *plain)
{
    bool copies = data->len <= COPIED_UP_TO;
    size_t header = (sizeof(Made) + 2 * plain->ndim * sizeof(int64_t) + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
    Made *made = malloc(header + (copies ? data->len : 0));
    if (!made) {
        PyBuffer_Release(data);
        return PyErr_NoMemory();
    }
    int64_t *shape = made->dimensions, *strides = shape + plain->ndim, elements = 1;
    for (int axis = plain->ndim - 1; axis >= 0; axis--) {
        strides[axis] = elements;
        elements *= shape[axis] = plain->shape[axis];
    }
    void *start = copies ? memcpy((char *)made + header, data->buf, data->len) : data->buf;
    made->managed = (DLManaged){
        .major = DL_MAJOR,
        .minor = DL_MINOR,
        .release = copies ? release_copy : release_borrowed,
        .tensor = {.data = start, .device_type = DL_CPU, .ndim = plain->ndim, .type = type, shape, strides},
    };
    if (copies)
        PyBuffer_Release(data);
    else
        made->borrowed = *data;
    void *tensor;
    return exchange->import_managed(&made->managed, &tensor) ? NULL : tensor;
}

PyObject *dense(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!exchange)
        return PyErr_Format(PyExc_RuntimeError, "use_tensors() has not succeeded");
    bool is_contiguous = count == 2 || count == 3 || (count == 4 && args[3] == Py_None);
    PyObject *index = is_contiguous && PyUnicode_CheckExact(args[1]) ? PyDict_GetItem(dtypes_by_name, args[1]) : NULL;
    Py_buffer data;
    if (index && !PyObject_GetBuffer(args[0], &data, PyBUF_WRITABLE)) {
        DLType type = tensor_dtypes.all[PyLong_AsLong(index)].type;
        Plain plain;
        if (read_shape(count > 2 ? args[2] : NULL, data.len, type.bits / 8, &plain))
            return make_tensor(&data, type, &plain);
        PyBuffer_Release(&data);
    }
    PyErr_Clear();
    return PyObject_Vectorcall(reference_dense, args, count, NULL);
}

// Reads `{name: sample}`. They are kept for the life of the process.
static bool learn_dtypes(PyObject *samples, PyObject *kind, Dtypes *dtypes)
{
    PyObject *name, *sample;
    dtypes->count = 0;
    for (Py_ssize_t at = 0; dtypes->count < MOST_DTYPES && PyDict_Next(samples, &at, &name, &sample);) {
        Dtype *dtype = &dtypes->all[dtypes->count];
        if ((PyObject *)Py_TYPE(sample) != kind || !PyUnicode_CheckExact(name)) {
            PyErr_Format(PyExc_TypeError, "%R is no sample of a dtype", sample);
            return false;
        }
        if (!(dtype->dtype = PyObject_GetAttr(sample, names.dtype)))
            return false;
        dtype->name = Py_NewRef(name);
        if (kind == tensor_type) {
            DLTensor seen;
            PyObject *index = exchange->describe(sample, &seen) ? NULL : PyLong_FromLong(dtypes->count);
            int failed = !index || PyDict_SetItem(dtypes_by_name, name, index);
            Py_XDECREF(index);
            if (failed)
                return false;
            dtype->type = seen.type;
        }
        dtypes->count++;
    }
    return true;
}

PyObject *use_tensors(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!takes("use_tensors", count, 5))
        return NULL;
    if (!PyDict_Check(args[1]) || !PyDict_Check(args[3]))
        return PyErr_Format(PyExc_TypeError, "the samples come in a dict");
    PyObject *capsule = PyObject_GetAttrString(args[0], "__dlpack_c_exchange_api__");
    const DLExchange *table = capsule ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    Py_XDECREF(capsule);
    if (!table || table->major != DL_MAJOR || table->minor < DL_MINOR || !table->describe) {
        PyErr_Clear();
        Py_RETURN_FALSE;
    }
    exchange = table, tensor_type = Py_NewRef(args[0]), array_type = Py_NewRef(args[2]);
    reference_dense = Py_NewRef(args[4]);
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
    if (INTERN(dtype) && INTERN(requires_grad) && INTERN(is_neg) && INTERN(is_conj) && INTERN(storage_offset) &&
        INTERN(untyped_storage) && INTERN(nbytes) && INTERN(contiguous) && INTERN(copy) &&
        (dtypes_by_name = PyDict_New()) &&
        learn_dtypes(args[1], tensor_type, &tensor_dtypes) && learn_dtypes(args[3], array_type, &array_dtypes))
        Py_RETURN_TRUE;
    exchange = NULL, tensor_type = array_type = NULL;
    return NULL;
}

static PyObject *shape_of(const Plain *plain)
{
    PyObject *shape = PyTuple_New(plain->ndim);
    for (int axis = 0; shape && axis < plain->ndim; axis++) {
        PyObject *length = PyLong_FromLongLong(plain->shape[axis]);
        if (length)
            PyTuple_SET_ITEM(shape, axis, length);
        else
            Py_CLEAR(shape);
    }
    return shape;
}

PyObject *take_apart(PyObject *module, PyObject *tensor)
{
    Plain plain;
    bool is_plain = (PyObject *)Py_TYPE(tensor) == tensor_type && !may_require_grad(tensor) &&
                    describe_tensor(tensor, &plain) && plain.size && plain.layout == IN_ORDER;
    PyObject *view = is_plain ? view_of_elements(tensor, &plain) : NULL;
    if (!view)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    return Py_BuildValue("NNON", PyLong_FromVoidPtr(plain.data), view, plain.dtype_name, shape_of(&plain));
}
