// The fast pickler, for scalars, the builtin containers, plain tensors and arrays, and whatever `reduce` accepts.
//
// It writes an ordinary pickle, which `pickle.loads` reads. At anything else it gives up, and Python's encoder starts
// again and raises what there is to raise. A function here gives up by returning false, with or without an exception.
#include "extension.h"

#define MOST_DEPTH 100
#define FIRST_BYTES 4096
#define FIRST_ENTRIES 32
#define MOST_REDUCERS 32

enum {
    MARK = '(', STOP = '.', POP = '0', BINBYTES = 'B', BINFLOAT = 'G', BININT = 'J', BININT1 = 'K', NONE = 'N',
    REDUCE = 'R', BINUNICODE = 'X', EMPTY_LIST = ']', BUILD = 'b', APPENDS = 'e', BINGET = 'h', LONG_BINGET = 'j',
    TUPLE = 't', SETITEMS = 'u', EMPTY_DICT = '}', EMPTY_TUPLE = ')', TUPLE1 = 0x85, NEWTRUE = 0x88,
    NEWFALSE = 0x89, LONG1 = 0x8a, MEMOIZE = 0x94, BYTEARRAY8 = 0x96, NEXT_BUFFER = 0x97, EMPTY_SET = 0x8f,
};

// The places in the memo that the prologue fills.
enum { MEMO_OF_DENSE, MEMO_OF_ARRAY };

// An entry of the memo. It keeps its object alive, so that no other object gets the same address.
// The entry for a tensor's memory has no object.
typedef struct {
    const void *key;
    PyObject *object;
    uint32_t index;
} Entry;

typedef struct {
    char *bytes;
    size_t size, capacity;
    Entry *entries;
    size_t entry_count, entry_capacity;
    uint32_t memo_count;
    int depth;
    PyObject *reduce, *parts, *handles, *differentiable;
    PyObject *reducers;  // Types, each followed by the function that `reduce` has given for all its instances.
    Py_ssize_t always_inline, inline_left, part_bytes, most_bytes, tensor_count;
    char first_bytes[FIRST_BYTES];
    Entry first_entries[FIRST_ENTRIES];
} Pickler;

static bool save(Pickler *pickler, PyObject *value);

static bool make_room(Pickler *pickler, size_t size)
{
    if (size > pickler->capacity - pickler->size) {
        size_t capacity = 2 * pickler->capacity + size;
        bool is_first = pickler->bytes == pickler->first_bytes;
        char *larger = PyMem_Realloc(is_first ? NULL : pickler->bytes, capacity);
        if (!larger)
            return false;
        if (is_first)
            memcpy(larger, pickler->first_bytes, pickler->size);
        pickler->bytes = larger, pickler->capacity = capacity;
    }
    return true;
}

static bool put(Pickler *pickler, const void *data, size_t size)
{
    if (!make_room(pickler, size))
        return false;
    if (size)
        memcpy(pickler->bytes + pickler->size, data, size);
    pickler->size += size;
    return true;
}

// An opcode, and its argument in little-endian order.
static inline bool put_with(Pickler *pickler, uint8_t opcode, uint64_t argument, size_t width)
{
    uint8_t bytes[9] = {opcode};
    for (size_t at = 0; at < width; at++)
        bytes[1 + at] = (uint8_t)(argument >> 8 * at);
    if (pickler->capacity - pickler->size < sizeof bytes)
        return put(pickler, bytes, 1 + width);
    memcpy(pickler->bytes + pickler->size, bytes, sizeof bytes);
    pickler->size += 1 + width;
    return true;
}

static inline bool put_op(Pickler *pickler, uint8_t opcode)
{
    return put_with(pickler, opcode, 0, 0);
}

static bool put_sized(Pickler *pickler, uint8_t opcode, const void *data, Py_ssize_t size)
{
    return size <= INT32_MAX && put_with(pickler, opcode, size, opcode == BYTEARRAY8 ? 8 : 4) &&
           put(pickler, data, size);
}

static bool put_integer(Pickler *pickler, int64_t number)
{
    if (0 <= number && number <= UINT8_MAX)
        return put_with(pickler, BININT1, number, 1);
    if (INT32_MIN <= number && number <= INT32_MAX)
        return put_with(pickler, BININT, number, 4);
    return put_op(pickler, LONG1) && put_with(pickler, 8, number, 8);
}

static bool put_memo(Pickler *pickler, uint32_t index)
{
    return index <= UINT8_MAX ? put_with(pickler, BINGET, index, 1) : put_with(pickler, LONG_BINGET, index, 4);
}

// The key's entry, or the empty one where it belongs.
static Entry *entry_in(Entry *entries, size_t capacity, const void *key)
{
    size_t at = (uint64_t)(uintptr_t)key * 0x9e3779b97f4a7c15 >> 32;
    while (entries[at &= capacity - 1].key && entries[at].key != key)
        at++;
    return &entries[at];
}

static Entry *entry_of(Pickler *pickler, const void *key)
{
    return entry_in(pickler->entries, pickler->entry_capacity, key);
}

// Gives up if the key has an entry already.
static bool enter(Pickler *pickler, const void *key, PyObject *object)
{
    if (2 * pickler->entry_count >= pickler->entry_capacity) {
        size_t capacity = 4 * pickler->entry_capacity;
        Entry *larger = PyMem_Calloc(capacity, sizeof(Entry));
        if (!larger)
            return false;
        for (Entry *old = pickler->entries; old < pickler->entries + pickler->entry_capacity; old++)
            if (old->key)
                *entry_in(larger, capacity, old->key) = *old;
        if (pickler->entries != pickler->first_entries)
            PyMem_Free(pickler->entries);
        pickler->entries = larger, pickler->entry_capacity = capacity;
    }
    Entry *entry = entry_of(pickler, key);
    if (entry->key)
        return false;
    *entry = (Entry){key, Py_XNewRef(object), object ? pickler->memo_count++ : 0};
    pickler->entry_count++;
    return true;
}

// Memoizes the top of the pickle's stack. It gives up on a cycle through an object that is made from its contents.
static bool memoize(Pickler *pickler, PyObject *value, bool is_shared)
{
    return !is_shared || (enter(pickler, value, value) && put_op(pickler, MEMOIZE));
}

// Takes a reference to the value, since `reduce` or another thread may remove it from its container meanwhile.
static bool save_held(Pickler *pickler, PyObject *value)
{
    bool saved = save(pickler, Py_NewRef(value));
    Py_DECREF(value);
    return saved;
}

static bool save_tuple(Pickler *pickler, PyObject *tuple, bool is_shared)
{
    Py_ssize_t size = PyTuple_GET_SIZE(tuple);
    if (!size)
        return put_op(pickler, EMPTY_TUPLE);
    bool saved = size <= 3 || put_op(pickler, MARK);
    for (Py_ssize_t at = 0; saved && at < size; at++)
        saved = save_held(pickler, PyTuple_GET_ITEM(tuple, at));
    return saved && put_op(pickler, size <= 3 ? TUPLE1 + size - 1 : TUPLE) && memoize(pickler, tuple, is_shared);
}

static bool save_list(Pickler *pickler, PyObject *list, bool is_shared)
{
    bool saved = put_op(pickler, EMPTY_LIST) && memoize(pickler, list, is_shared) && put_op(pickler, MARK);
    for (Py_ssize_t at = 0; saved && at < PyList_GET_SIZE(list); at++)
        saved = save_held(pickler, PyList_GET_ITEM(list, at));
    return saved && put_op(pickler, APPENDS);
}

static bool save_pair(Pickler *pickler, PyObject *key, PyObject *value)
{
    Py_INCREF(value);
    bool saved = save_held(pickler, key) && save(pickler, value);
    Py_DECREF(value);
    return saved;
}

static bool save_dict(Pickler *pickler, PyObject *dict, bool is_shared)
{
    PyObject *key, *value;
    Py_ssize_t at = 0, size = PyDict_GET_SIZE(dict);
    bool saved = put_op(pickler, EMPTY_DICT) && memoize(pickler, dict, is_shared) && put_op(pickler, MARK);
    while (saved && PyDict_Next(dict, &at, &key, &value))
        saved = save_pair(pickler, key, value) && PyDict_GET_SIZE(dict) == size;
    return saved && put_op(pickler, SETITEMS);
}

// Copies the elements along this axis and the later ones, and returns the end of what it has written.
static char *copy_axis(char *to, const char *from, const Plain *plain, int axis)
{
    if (axis == plain->ndim)
        return (char *)memcpy(to, from, plain->itemsize) + plain->itemsize;
    for (int64_t at = 0; at < plain->shape[axis]; at++)
        to = copy_axis(to, from + at * plain->strides[axis] * plain->itemsize, plain, axis + 1);
    return to;
}

// For a tiny tensor with gaps, this costs far less than asking torch for a contiguous copy.
static bool save_gathered(Pickler *pickler, PyObject *tensor, Plain *plain)
{
    if (!has_all_elements(tensor, plain) || !put_with(pickler, BYTEARRAY8, plain->size, 8) ||
        !make_room(pickler, plain->size))
        return false;
    copy_axis(pickler->bytes + pickler->size, plain->data, plain, 0);
    pickler->size += plain->size;
    pickler->inline_left -= plain->size;
    pickler->tensor_count++;
    plain->layout = IN_ORDER;
    return true;
}

static bool save_memory(Pickler *pickler, PyObject *value, const Plain *plain)
{
    pickler->tensor_count++;
    if (plain->size <= pickler->always_inline || plain->size <= pickler->inline_left) {
        if (!has_all_elements(value, plain))
            return false;
        pickler->inline_left -= plain->size;
        return put_sized(pickler, BYTEARRAY8, plain->data, plain->size);
    }
    PyObject *view = view_of_elements(value, plain);
    bool added = view && (pickler->parts || (pickler->parts = PyList_New(0))) && !PyList_Append(pickler->parts, view);
    Py_XDECREF(view);
    pickler->part_bytes += plain->size;
    return added && put_op(pickler, NEXT_BUFFER);
}

// A view with gaps or overlaps sends its own elements. There may be far more of them than it has memory.
static bool save_elements(Pickler *pickler, PyObject *value, Plain *plain)
{
    if (plain->layout != SCATTERED)
        return save_memory(pickler, value, plain);
    if (plain->size <= pickler->always_inline && plain->ndim < 4 && (PyObject *)Py_TYPE(value) == tensor_type)
        return save_gathered(pickler, value, plain);
    bool fits = plain->size <= pickler->most_bytes - pickler->part_bytes - (Py_ssize_t)pickler->size;
    PyObject *copy = fits ? copy_in_order(value, plain) : NULL;
    bool saved = copy && save_memory(pickler, copy, plain);
    Py_XDECREF(copy);
    return saved;
}

static bool save_numbers(Pickler *pickler, const int64_t *numbers, int count)
{
    bool saved = put_op(pickler, MARK);
    for (int at = 0; saved && at < count; at++)
        saved = put_integer(pickler, numbers[at]);
    return saved && put_op(pickler, TUPLE);
}

// As `dense(elements, dtype[, shape[, strides]])`. Two tensors at one address may be tied, which Python decides.
static bool save_tensor(Pickler *pickler, PyObject *tensor)
{
    Plain plain;
    return describe_tensor(tensor, &plain) && (!plain.size || enter(pickler, plain.data, NULL)) &&
           put_memo(pickler, MEMO_OF_DENSE) && put_op(pickler, MARK) && save_elements(pickler, tensor, &plain) &&
           save_held(pickler, plain.dtype_name) &&
           ((plain.ndim == 1 && plain.size && plain.layout == IN_ORDER) ||
            save_numbers(pickler, plain.shape, plain.ndim)) &&
           (plain.layout == IN_ORDER || save_numbers(pickler, plain.strides, plain.ndim)) && put_op(pickler, TUPLE) &&
           put_op(pickler, REDUCE);
}

// As `ndarray(shape, dtype, elements[, 0, strides])`.
static bool save_array(Pickler *pickler, PyObject *array)
{
    Plain plain;
    return describe_array(array, &plain) && put_memo(pickler, MEMO_OF_ARRAY) && put_op(pickler, MARK) &&
           save_numbers(pickler, plain.shape, plain.ndim) && save_held(pickler, plain.dtype_name) &&
           save_elements(pickler, array, &plain) &&
           (plain.layout == IN_ORDER ||
            (put_integer(pickler, 0) && save_numbers(pickler, plain.strides, plain.ndim))) &&
           put_op(pickler, TUPLE) && put_op(pickler, REDUCE);
}

// The items of a list or a dict that pickle gives as an iterator, which may be None.
static bool save_items(Pickler *pickler, PyObject *items, uint8_t opcode)
{
    if (items == Py_None)
        return true;
    bool saved = PyIter_Check(items) && put_op(pickler, MARK);
    for (PyObject *item; saved && (item = PyIter_Next(items)); Py_DECREF(item)) {
        if (opcode == APPENDS)
            saved = save_held(pickler, item);
        else
            saved = PyTuple_CheckExact(item) && PyTuple_GET_SIZE(item) == 2 &&
                    save_pair(pickler, PyTuple_GET_ITEM(item, 0), PyTuple_GET_ITEM(item, 1));
    }
    return saved && !PyErr_Occurred() && put_op(pickler, opcode);
}

// What `__reduce__` would return, of up to six items.
static bool save_reduced(Pickler *pickler, PyObject *value, PyObject *reduced, bool is_shared)
{
    PyObject *make, *args, *state = Py_None, *elements = Py_None, *pairs = Py_None, *set_state = Py_None;
    if (!PyArg_UnpackTuple(reduced, "reduce", 2, 6, &make, &args, &state, &elements, &pairs, &set_state))
        return false;
    is_shared = is_shared || set_state != Py_None;
    if (!(save_held(pickler, make) && save_held(pickler, args) && put_op(pickler, REDUCE) &&
          memoize(pickler, value, is_shared) && save_items(pickler, elements, APPENDS) &&
          save_items(pickler, pairs, SETITEMS)))
        return false;
    if (state == Py_None)
        return true;
    if (set_state == Py_None)
        return save_held(pickler, state) && put_op(pickler, BUILD);
    return save_held(pickler, set_state) && put_memo(pickler, entry_of(pickler, value)->index) &&
           save_held(pickler, state) && put_op(pickler, TUPLE1 + 1) && put_op(pickler, REDUCE) && put_op(pickler, POP);
}

// Asks `reduce`, unless that has given a function for the value's type already.
static PyObject *how_to_save(Pickler *pickler, PyObject *value)
{
    for (Py_ssize_t at = 0; at < PyList_GET_SIZE(pickler->reducers); at += 2)
        if (PyList_GET_ITEM(pickler->reducers, at) == (PyObject *)Py_TYPE(value))
            return PyObject_CallOneArg(PyList_GET_ITEM(pickler->reducers, at + 1), value);
    PyObject *how =
        PyObject_CallFunctionObjArgs(pickler->reduce, value, pickler->handles, pickler->differentiable, NULL);
    if (!how || !PyCallable_Check(how))
        return how;
    bool failed = PyList_GET_SIZE(pickler->reducers) < 2 * MOST_REDUCERS &&
                  (PyList_Append(pickler->reducers, (PyObject *)Py_TYPE(value)) || PyList_Append(pickler->reducers, how));
    Py_SETREF(how, failed ? NULL : PyObject_CallOneArg(how, value));
    return how;
}

static bool save_other(Pickler *pickler, PyObject *value, bool is_shared)
{
    if (!pickler->handles && !((pickler->differentiable = PyList_New(0)) && (pickler->reducers = PyList_New(0)) &&
                               (pickler->handles = PyList_New(0))))
        return false;
    PyObject *how = how_to_save(pickler, value);
    bool saved = false;
    if (how && PyBytes_CheckExact(how))
        saved = put(pickler, PyBytes_AS_STRING(how), PyBytes_GET_SIZE(how)) && memoize(pickler, value, is_shared);
    else if (how && PyTuple_CheckExact(how))
        saved = save_reduced(pickler, value, how, is_shared);
    Py_XDECREF(how);
    return saved;
}

static bool save_object(Pickler *pickler, PyObject *value, bool is_shared)
{
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyTuple_Type)
        return save_tuple(pickler, value, is_shared);
    if (type == &PyList_Type)
        return save_list(pickler, value, is_shared);
    if (type == &PyDict_Type)
        return save_dict(pickler, value, is_shared);
    bool saved;
    if (type == &PyUnicode_Type) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(value, &size);
        saved = text && put_sized(pickler, BINUNICODE, text, size);
    } else if (type == &PyBytes_Type)
        saved = put_sized(pickler, BINBYTES, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    else if (type == &PySet_Type && !PySet_GET_SIZE(value))
        saved = put_op(pickler, EMPTY_SET);
    else if (type == &PyODict_Type && !PyDict_GET_SIZE(value) && !has_attributes(value))  // A module has a dozen.
        saved = save_held(pickler, (PyObject *)type) && put_op(pickler, EMPTY_TUPLE) && put_op(pickler, REDUCE);
    else if ((PyObject *)type == tensor_type && !may_require_grad(value))
        saved = save_tensor(pickler, value);
    else if ((PyObject *)type == array_type)
        saved = save_array(pickler, value);
    else
        return !PyErr_Occurred() && save_other(pickler, value, is_shared);
    return saved && memoize(pickler, value, is_shared);
}

// The caller must hold a reference to the value.
static bool save(Pickler *pickler, PyObject *value)
{
    if (value == Py_None)
        return put_op(pickler, NONE);
    if (PyBool_Check(value))
        return put_op(pickler, value == Py_True ? NEWTRUE : NEWFALSE);
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return overflow ? save_other(pickler, value, false) : put_integer(pickler, number);
    }
    if (PyFloat_CheckExact(value)) {
        char bytes[9] = {BINFLOAT};
        return !PyFloat_Pack8(PyFloat_AS_DOUBLE(value), bytes + 1, false) && put(pickler, bytes, sizeof bytes);
    }
    // A value that only its container and the caller refer to cannot come up again, so it needs no entry in the memo.
    bool is_shared = Py_REFCNT(value) > 2;
    Entry *entry = is_shared ? entry_of(pickler, value) : NULL;
    if (entry && entry->key)
        return entry->object && put_memo(pickler, entry->index);
    bool saved = ++pickler->depth <= MOST_DEPTH && save_object(pickler, value, is_shared);
    pickler->depth--;
    return saved;
}

static PyObject *outcome_of(Pickler *pickler)
{
    PyObject *data = PyBytes_FromStringAndSize(pickler->bytes, pickler->size), *none = PyTuple_New(0);
    PyObject *size = PyLong_FromSsize_t(pickler->size + pickler->part_bytes);
    PyObject *parts = pickler->parts ? pickler->parts : none, *handles = pickler->handles ? pickler->handles : none;
    PyObject *differentiable = pickler->differentiable ? pickler->differentiable : none;
    PyObject *outcome = data && size && none ? PyTuple_Pack(5, data, parts, size, handles, differentiable) : NULL;
    Py_XDECREF(data);
    Py_XDECREF(size);
    Py_XDECREF(none);
    return outcome;
}

static void finish(Pickler *pickler)
{
    for (Entry *entry = pickler->entries; entry < pickler->entries + pickler->entry_capacity; entry++)
        Py_XDECREF(entry->object);
    if (pickler->entries != pickler->first_entries)
        PyMem_Free(pickler->entries);
    if (pickler->bytes != pickler->first_bytes)
        PyMem_Free(pickler->bytes);
    Py_XDECREF(pickler->parts);
    Py_XDECREF(pickler->handles);
    Py_XDECREF(pickler->differentiable);
    Py_XDECREF(pickler->reducers);
}

PyObject *dump(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!takes("dump", count, 8))
        return NULL;
    PyObject *prologue = args[1], *value = args[5], *result = NULL;
    if (!PyBytes_Check(prologue))
        return PyErr_Format(PyExc_TypeError, "the prologue is bytes");
    Pickler pickler;
    memset(&pickler, 0, offsetof(Pickler, first_bytes));
    memset(pickler.first_entries, 0, sizeof pickler.first_entries);
    pickler.bytes = pickler.first_bytes, pickler.capacity = FIRST_BYTES;
    pickler.entries = pickler.first_entries, pickler.entry_capacity = FIRST_ENTRIES;
    pickler.reduce = args[0], pickler.memo_count = (uint32_t)PyLong_AsLong(args[2]);
    pickler.always_inline = PyLong_AsSsize_t(args[3]), pickler.inline_left = PyLong_AsSsize_t(args[4]);
    pickler.most_bytes = PyNumber_AsSsize_t(args[6], NULL);
    Py_ssize_t most_tensors = PyNumber_AsSsize_t(args[7], NULL);
    if (PyErr_Occurred())
        return NULL;

    if (put(&pickler, PyBytes_AS_STRING(prologue), PyBytes_GET_SIZE(prologue)) && save_held(&pickler, value) &&
        put_op(&pickler, STOP) && (pickler.handles || put_op(&pickler, 0)) &&
        (Py_ssize_t)pickler.size + pickler.part_bytes <= pickler.most_bytes && pickler.tensor_count <= most_tensors) {
        result = outcome_of(&pickler);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) {
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    finish(&pickler);
    return result;
}
