// The fast pickler, for scalars, the builtin containers, plain tensors and arrays, and whatever `reduce` accepts.
//
// It writes an ordinary pickle, which `pickle.loads` reads. At anything else it gives up, and Python's encoder starts
// again and raises what there is to raise. A function here gives up by returning false, with or without an exception.
#include "extension.h"

#define MOST_DEPTH 100
#define FIRST_BYTES 4096
#define FIRST_ENTRIES 32

enum {
    MARK = '(', STOP = '.', POP = '0', BINBYTES = 'B', BINFLOAT = 'G', BININT = 'J', BININT1 = 'K', NONE = 'N',
    REDUCE = 'R', BINUNICODE = 'X', EMPTY_LIST = ']', BUILD = 'b', APPENDS = 'e', BINGET = 'h', LONG_BINGET = 'j',
    TUPLE = 't', SETITEMS = 'u', EMPTY_DICT = '}', EMPTY_TUPLE = ')', TUPLE1 = 0x85, NEWTRUE = 0x88,
    NEWFALSE = 0x89, LONG1 = 0x8a, MEMOIZE = 0x94, BYTEARRAY8 = 0x96, NEXT_BUFFER = 0x97,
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
    Py_ssize_t always_inline, inline_left, part_bytes, most_bytes, tensor_count;
    char first_bytes[FIRST_BYTES];
    Entry first_entries[FIRST_ENTRIES];
} Walker;

static bool save(Walker *walker, PyObject *value);

static bool put(Walker *walker, const void *data, size_t size)
{
    if (size > walker->capacity - walker->size) {
        size_t capacity = 2 * walker->capacity + size;
        bool is_first = walker->bytes == walker->first_bytes;
        char *larger = PyMem_Realloc(is_first ? NULL : walker->bytes, capacity);
        if (!larger)
            return false;
        if (is_first)
            memcpy(larger, walker->first_bytes, walker->size);
        walker->bytes = larger, walker->capacity = capacity;
    }
    if (size)
        memcpy(walker->bytes + walker->size, data, size);
    walker->size += size;
    return true;
}

// An opcode, and its argument in little-endian order.
static inline bool put_with(Walker *walker, uint8_t opcode, uint64_t argument, size_t width)
{
    uint8_t bytes[9] = {opcode};
    for (size_t at = 0; at < width; at++)
        bytes[1 + at] = (uint8_t)(argument >> 8 * at);
    if (walker->capacity - walker->size < sizeof bytes)
        return put(walker, bytes, 1 + width);
    memcpy(walker->bytes + walker->size, bytes, sizeof bytes);
    walker->size += 1 + width;
    return true;
}

static inline bool put_op(Walker *walker, uint8_t opcode)
{
    return put_with(walker, opcode, 0, 0);
}

static bool put_sized(Walker *walker, uint8_t opcode, const void *data, Py_ssize_t size)
{
    return size <= INT32_MAX && put_with(walker, opcode, size, opcode == BYTEARRAY8 ? 8 : 4) && put(walker, data, size);
}

static bool put_integer(Walker *walker, int64_t number)
{
    if (0 <= number && number <= UINT8_MAX)
        return put_with(walker, BININT1, number, 1);
    if (INT32_MIN <= number && number <= INT32_MAX)
        return put_with(walker, BININT, number, 4);
    return put_op(walker, LONG1) && put_with(walker, 8, number, 8);
}

static bool put_memo(Walker *walker, uint32_t index)
{
    return index <= UINT8_MAX ? put_with(walker, BINGET, index, 1) : put_with(walker, LONG_BINGET, index, 4);
}

// The key's entry, or the empty one where it belongs.
static Entry *entry_in(Entry *entries, size_t capacity, const void *key)
{
    size_t at = (uint64_t)(uintptr_t)key * 0x9e3779b97f4a7c15 >> 32;
    while (entries[at &= capacity - 1].key && entries[at].key != key)
        at++;
    return &entries[at];
}

static Entry *entry_of(Walker *walker, const void *key)
{
    return entry_in(walker->entries, walker->entry_capacity, key);
}

// Gives up if the key has an entry already.
static bool enter(Walker *walker, const void *key, PyObject *object)
{
    if (2 * walker->entry_count >= walker->entry_capacity) {
        size_t capacity = 4 * walker->entry_capacity;
        Entry *larger = PyMem_Calloc(capacity, sizeof(Entry));
        if (!larger)
            return false;
        for (Entry *old = walker->entries; old < walker->entries + walker->entry_capacity; old++)
            if (old->key)
                *entry_in(larger, capacity, old->key) = *old;
        if (walker->entries != walker->first_entries)
            PyMem_Free(walker->entries);
        walker->entries = larger, walker->entry_capacity = capacity;
    }
    Entry *entry = entry_of(walker, key);
    if (entry->key)
        return false;
    *entry = (Entry){key, Py_XNewRef(object), object ? walker->memo_count++ : 0};
    walker->entry_count++;
    return true;
}

// Memoizes the top of the pickle's stack. It gives up on a cycle through an object that is made from its contents.
static bool memoize(Walker *walker, PyObject *value, bool is_shared)
{
    return !is_shared || (enter(walker, value, value) && put_op(walker, MEMOIZE));
}

// Takes a reference to the value, since `reduce` or another thread may remove it from its container meanwhile.
static bool save_held(Walker *walker, PyObject *value)
{
    bool saved = save(walker, Py_NewRef(value));
    Py_DECREF(value);
    return saved;
}

static bool save_tuple(Walker *walker, PyObject *tuple, bool is_shared)
{
    Py_ssize_t size = PyTuple_GET_SIZE(tuple);
    if (!size)
        return put_op(walker, EMPTY_TUPLE);
    bool saved = size <= 3 || put_op(walker, MARK);
    for (Py_ssize_t at = 0; saved && at < size; at++)
        saved = save_held(walker, PyTuple_GET_ITEM(tuple, at));
    return saved && put_op(walker, size <= 3 ? TUPLE1 + size - 1 : TUPLE) && memoize(walker, tuple, is_shared);
}

static bool save_list(Walker *walker, PyObject *list, bool is_shared)
{
    bool saved = put_op(walker, EMPTY_LIST) && memoize(walker, list, is_shared) && put_op(walker, MARK);
    for (Py_ssize_t at = 0; saved && at < PyList_GET_SIZE(list); at++)
        saved = save_held(walker, PyList_GET_ITEM(list, at));
    return saved && put_op(walker, APPENDS);
}

static bool save_pair(Walker *walker, PyObject *key, PyObject *value)
{
    Py_INCREF(value);
    bool saved = save_held(walker, key) && save(walker, value);
    Py_DECREF(value);
    return saved;
}

static bool save_dict(Walker *walker, PyObject *dict, bool is_shared)
{
    PyObject *key, *value;
    Py_ssize_t at = 0, size = PyDict_GET_SIZE(dict);
    bool saved = put_op(walker, EMPTY_DICT) && memoize(walker, dict, is_shared) && put_op(walker, MARK);
    while (saved && PyDict_Next(dict, &at, &key, &value))
        saved = save_pair(walker, key, value) && PyDict_GET_SIZE(dict) == size;
    return saved && put_op(walker, SETITEMS);
}

static bool save_memory(Walker *walker, PyObject *value, const Plain *plain)
{
    walker->tensor_count++;
    if (plain->size <= walker->always_inline || plain->size <= walker->inline_left) {
        if (!has_all_elements(value, plain))
            return false;
        walker->inline_left -= plain->size;
        return put_sized(walker, BYTEARRAY8, plain->data, plain->size);
    }
    PyObject *view = view_of_elements(value, plain);
    bool added = view && (walker->parts || (walker->parts = PyList_New(0))) && !PyList_Append(walker->parts, view);
    Py_XDECREF(view);
    walker->part_bytes += plain->size;
    return added && put_op(walker, NEXT_BUFFER);
}

// A view with gaps or overlaps sends its own elements. There may be far more of them than it has memory.
static bool save_elements(Walker *walker, PyObject *value, Plain *plain)
{
    if (plain->layout != SCATTERED)
        return save_memory(walker, value, plain);
    bool fits = plain->size <= walker->most_bytes - walker->part_bytes - (Py_ssize_t)walker->size;
    PyObject *copy = fits ? copy_in_order(value, plain) : NULL;
    bool saved = copy && save_memory(walker, copy, plain);
    Py_XDECREF(copy);
    return saved;
}

static bool save_numbers(Walker *walker, const int64_t *numbers, int count)
{
    bool saved = put_op(walker, MARK);
    for (int at = 0; saved && at < count; at++)
        saved = put_integer(walker, numbers[at]);
    return saved && put_op(walker, TUPLE);
}

// As `dense(elements, dtype[, shape[, strides]])`. Two tensors at one address may be tied, which Python decides.
static bool save_tensor(Walker *walker, PyObject *tensor)
{
    Plain plain;
    return describe_tensor(tensor, &plain) && (!plain.size || enter(walker, plain.data, NULL)) &&
           put_memo(walker, MEMO_OF_DENSE) && put_op(walker, MARK) && save_elements(walker, tensor, &plain) &&
           save_held(walker, plain.dtype_name) &&
           ((plain.ndim == 1 && plain.size && plain.layout == IN_ORDER) ||
            save_numbers(walker, plain.shape, plain.ndim)) &&
           (plain.layout == IN_ORDER || save_numbers(walker, plain.strides, plain.ndim)) && put_op(walker, TUPLE) &&
           put_op(walker, REDUCE);
}

// As `ndarray(shape, dtype, elements[, 0, strides])`.
static bool save_array(Walker *walker, PyObject *array)
{
    Plain plain;
    return describe_array(array, &plain) && put_memo(walker, MEMO_OF_ARRAY) && put_op(walker, MARK) &&
           save_numbers(walker, plain.shape, plain.ndim) && save_held(walker, plain.dtype_name) &&
           save_elements(walker, array, &plain) &&
           (plain.layout == IN_ORDER || (put_integer(walker, 0) && save_numbers(walker, plain.strides, plain.ndim))) &&
           put_op(walker, TUPLE) && put_op(walker, REDUCE);
}

// The items of a list or a dict that pickle gives as an iterator, which may be None.
static bool save_items(Walker *walker, PyObject *items, uint8_t opcode)
{
    if (items == Py_None)
        return true;
    bool saved = PyIter_Check(items) && put_op(walker, MARK);
    for (PyObject *item; saved && (item = PyIter_Next(items)); Py_DECREF(item)) {
        if (opcode == APPENDS)
            saved = save_held(walker, item);
        else
            saved = PyTuple_CheckExact(item) && PyTuple_GET_SIZE(item) == 2 &&
                    save_pair(walker, PyTuple_GET_ITEM(item, 0), PyTuple_GET_ITEM(item, 1));
    }
    return saved && !PyErr_Occurred() && put_op(walker, opcode);
}

// What `__reduce__` would return, of up to six items.
static bool save_reduced(Walker *walker, PyObject *value, PyObject *reduced, bool is_shared)
{
    PyObject *make, *args, *state = Py_None, *elements = Py_None, *pairs = Py_None, *set_state = Py_None;
    if (!PyArg_UnpackTuple(reduced, "reduce", 2, 6, &make, &args, &state, &elements, &pairs, &set_state))
        return false;
    is_shared = is_shared || set_state != Py_None;
    if (!(save_held(walker, make) && save_held(walker, args) && put_op(walker, REDUCE) &&
          memoize(walker, value, is_shared) && save_items(walker, elements, APPENDS) &&
          save_items(walker, pairs, SETITEMS)))
        return false;
    if (state == Py_None)
        return true;
    if (set_state == Py_None)
        return save_held(walker, state) && put_op(walker, BUILD);
    return save_held(walker, set_state) && put_memo(walker, entry_of(walker, value)->index) &&
           save_held(walker, state) && put_op(walker, TUPLE1 + 1) && put_op(walker, REDUCE) && put_op(walker, POP);
}

static bool save_other(Walker *walker, PyObject *value, bool is_shared)
{
    if (!walker->handles && !((walker->differentiable = PyList_New(0)) && (walker->handles = PyList_New(0))))
        return false;
    PyObject *how = PyObject_CallFunctionObjArgs(walker->reduce, value, walker->handles, walker->differentiable, NULL);
    bool saved = false;
    if (how && PyBytes_CheckExact(how))
        saved = put(walker, PyBytes_AS_STRING(how), PyBytes_GET_SIZE(how)) && memoize(walker, value, is_shared);
    else if (how && PyTuple_CheckExact(how))
        saved = save_reduced(walker, value, how, is_shared);
    Py_XDECREF(how);
    return saved;
}

static bool save_object(Walker *walker, PyObject *value, bool is_shared)
{
    PyTypeObject *type = Py_TYPE(value);
    if (type == &PyTuple_Type)
        return save_tuple(walker, value, is_shared);
    if (type == &PyList_Type)
        return save_list(walker, value, is_shared);
    if (type == &PyDict_Type)
        return save_dict(walker, value, is_shared);
    bool saved;
    if (type == &PyUnicode_Type) {
        Py_ssize_t size;
        const char *text = PyUnicode_AsUTF8AndSize(value, &size);
        saved = text && put_sized(walker, BINUNICODE, text, size);
    } else if (type == &PyBytes_Type)
        saved = put_sized(walker, BINBYTES, PyBytes_AS_STRING(value), PyBytes_GET_SIZE(value));
    else if ((PyObject *)type == tensor_type && !may_require_grad(value))
        saved = save_tensor(walker, value);
    else if ((PyObject *)type == array_type)
        saved = save_array(walker, value);
    else
        return !PyErr_Occurred() && save_other(walker, value, is_shared);
    return saved && memoize(walker, value, is_shared);
}

// The caller must hold a reference to the value.
static bool save(Walker *walker, PyObject *value)
{
    if (value == Py_None)
        return put_op(walker, NONE);
    if (PyBool_Check(value))
        return put_op(walker, value == Py_True ? NEWTRUE : NEWFALSE);
    if (PyLong_CheckExact(value)) {
        int overflow;
        long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && put_integer(walker, number);
    }
    if (PyFloat_CheckExact(value)) {
        char bytes[9] = {BINFLOAT};
        return !PyFloat_Pack8(PyFloat_AS_DOUBLE(value), bytes + 1, false) && put(walker, bytes, sizeof bytes);
    }
    // A value that only its container and the caller refer to cannot come up again, so it needs no entry in the memo.
    bool is_shared = Py_REFCNT(value) > 2;
    Entry *entry = is_shared ? entry_of(walker, value) : NULL;
    if (entry && entry->key)
        return entry->object && put_memo(walker, entry->index);
    bool saved = ++walker->depth <= MOST_DEPTH && save_object(walker, value, is_shared);
    walker->depth--;
    return saved;
}

static PyObject *outcome_of(Walker *walker)
{
    PyObject *data = PyBytes_FromStringAndSize(walker->bytes, walker->size), *none = PyTuple_New(0);
    PyObject *size = PyLong_FromSsize_t(walker->size + walker->part_bytes);
    PyObject *parts = walker->parts ? walker->parts : none, *handles = walker->handles ? walker->handles : none;
    PyObject *differentiable = walker->differentiable ? walker->differentiable : none;
    PyObject *outcome = data && size && none ? PyTuple_Pack(5, data, parts, size, handles, differentiable) : NULL;
    Py_XDECREF(data);
    Py_XDECREF(size);
    Py_XDECREF(none);
    return outcome;
}

static void finish(Walker *walker)
{
    for (Entry *entry = walker->entries; entry < walker->entries + walker->entry_capacity; entry++)
        Py_XDECREF(entry->object);
    if (walker->entries != walker->first_entries)
        PyMem_Free(walker->entries);
    if (walker->bytes != walker->first_bytes)
        PyMem_Free(walker->bytes);
    Py_XDECREF(walker->parts);
    Py_XDECREF(walker->handles);
    Py_XDECREF(walker->differentiable);
}

PyObject *walk(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!takes("walk", count, 8))
        return NULL;
    PyObject *prologue = args[1], *value = args[5], *result = NULL;
    if (!PyBytes_Check(prologue))
        return PyErr_Format(PyExc_TypeError, "the prologue is bytes");
    Walker walker;
    memset(&walker, 0, offsetof(Walker, first_bytes));
    memset(walker.first_entries, 0, sizeof walker.first_entries);
    walker.bytes = walker.first_bytes, walker.capacity = FIRST_BYTES;
    walker.entries = walker.first_entries, walker.entry_capacity = FIRST_ENTRIES;
    walker.reduce = args[0], walker.memo_count = (uint32_t)PyLong_AsLong(args[2]);
    walker.always_inline = PyLong_AsSsize_t(args[3]), walker.inline_left = PyLong_AsSsize_t(args[4]);
    walker.most_bytes = PyNumber_AsSsize_t(args[6], NULL);
    Py_ssize_t most_tensors = PyNumber_AsSsize_t(args[7], NULL);
    if (PyErr_Occurred())
        return NULL;

    if (put(&walker, PyBytes_AS_STRING(prologue), PyBytes_GET_SIZE(prologue)) && save_held(&walker, value) &&
        put_op(&walker, STOP) && (walker.handles || put_op(&walker, 0)) &&
        (Py_ssize_t)walker.size + walker.part_bytes <= walker.most_bytes && walker.tensor_count <= most_tensors) {
        result = outcome_of(&walker);
    } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_UnicodeEncodeError)) {
        PyErr_Clear();
        result = Py_NewRef(Py_None);
    }
    finish(&walker);
    return result;
}
