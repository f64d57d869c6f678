// `EncryptedSocket.send` and `recv` for one short record that the socket takes or gives whole, as in a small call.
// Everything else is left to the Python methods, whose state these share. The cipher is `cryptography`'s here too.
#include "extension.h"

#define HEADER_BYTES 8
#define TAG_BYTES 16
#define SHORT_BELOW (16 << 10)

enum { SOCK, SENDING, RECEIVING, SEND_NUMBER, RECEIVE_NUMBER, RECORD, SENT, CHUNKS, SEND_ANY, RECV_ANY, SEND, RECV,
       ENCRYPT, DECRYPT, NAME_COUNT };
static const char *const spellings[NAME_COUNT] = {
    "_sock", "_sending", "_receiving", "_send_number", "_receive_number", "_record", "_sent", "_chunks", "_send_any",
    "_recv_any", "send", "recv", "encrypt", "decrypt"};
static PyObject *names[NAME_COUNT];

static void write_header(unsigned char *header, uint32_t size)
{
    for (int place = 0; place < 4; place++) {
        header[place] = size >> 8 * place;
        header[4 + place] = -size >> 8 * place;
    }
}

// 1 if the attribute is empty, 0 if not, and -1 with an exception.
static int is_empty(PyObject *self, int name)
{
    PyObject *value = PyObject_GetAttr(self, names[name]);
    int empty = value ? PyObject_Not(value) : -1;
    Py_XDECREF(value);
    return empty;
}

static PyObject *call_socket(PyObject *self, int method, PyObject *argument)
{
    PyObject *sock = PyObject_GetAttr(self, names[SOCK]);
    PyObject *result = sock ? PyObject_CallMethodOneArg(sock, names[method], argument) : NULL;
    Py_XDECREF(sock);
    return result;
}

// Encrypts or decrypts under the direction's current number. `next` gets the following one, for the caller to store.
static PyObject *call_cipher(PyObject *self, int direction, int method, int counter, PyObject *data, PyObject **next)
{
    PyObject *current = PyObject_GetAttr(self, names[counter]);
    unsigned long long number = current ? PyLong_AsUnsignedLongLong(current) : 0;
    Py_XDECREF(current);
    if (PyErr_Occurred() || !(*next = PyLong_FromUnsignedLongLong(number + 1)))
        return NULL;
    char bytes[12] = {0};
    for (int place = 0; place < 8; place++)
        bytes[11 - place] = number >> 8 * place;
    PyObject *cipher = PyObject_GetAttr(self, names[direction]);
    PyObject *nonce = cipher ? PyBytes_FromStringAndSize(bytes, sizeof bytes) : NULL;
    PyObject *arguments[] = {cipher, nonce, data, Py_None};
    PyObject *result = nonce ? PyObject_VectorcallMethod(names[method], arguments, 4, NULL) : NULL;
    Py_XDECREF(cipher);
    Py_XDECREF(nonce);
    return result;
}

static PyObject *with_header(PyObject *ciphertext)
{
    char *bytes;
    Py_ssize_t size;
    if (PyBytes_AsStringAndSize(ciphertext, &bytes, &size))
        return NULL;
    PyObject *record = PyBytes_FromStringAndSize(NULL, HEADER_BYTES + size);
    if (record) {
        write_header((unsigned char *)PyBytes_AS_STRING(record), size - TAG_BYTES);
        memcpy(PyBytes_AS_STRING(record) + HEADER_BYTES, bytes, size);
    }
    return record;
}

// The socket has taken only `count` bytes of the record. `_send_any` writes the rest.
static void keep_unsent(PyObject *self, PyObject *record, PyObject *count)
{
    if (!PyObject_SetAttr(self, names[SENT], count) && !PyObject_SetAttr(self, names[RECORD], record))
        PyErr_SetNone(PyExc_BlockingIOError);
}

static PyObject *send_record(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!takes("send", count, 2))
        return NULL;
    PyObject *self = args[0], *data = args[1];
    bool is_short = PyBytes_CheckExact(data) && PyBytes_GET_SIZE(data) < SHORT_BELOW;
    int is_usual = is_short ? is_empty(self, RECORD) : 0;
    if (is_usual <= 0)
        return is_usual ? NULL : PyObject_CallMethodOneArg(self, names[SEND_ANY], data);

    PyObject *next = NULL;
    PyObject *ciphertext = call_cipher(self, SENDING, ENCRYPT, SEND_NUMBER, data, &next);
    PyObject *record = ciphertext ? with_header(ciphertext) : NULL;
    PyObject *size = record ? PyLong_FromSsize_t(PyBytes_GET_SIZE(data)) : NULL;
    if (!size && PyErr_ExceptionMatches(PyExc_MemoryError))  // Nothing has changed, and the program may yet free some.
        PyErr_SetNone(PyExc_BlockingIOError);
    // If this raises, no byte has left, so the number may be used again.
    PyObject *taken = size ? call_socket(self, SEND, record) : NULL;
    bool is_whole = taken && PyLong_AsSsize_t(taken) == PyBytes_GET_SIZE(record);
    if (taken && !is_whole)
        keep_unsent(self, record, taken);
    if (!is_whole || PyObject_SetAttr(self, names[SEND_NUMBER], next))
        Py_CLEAR(size);
    Py_XDECREF(taken);
    Py_XDECREF(record);
    Py_XDECREF(ciphertext);
    Py_XDECREF(next);
    return size;
}

// NULL, with no exception, unless the chunk is exactly one short record that passes.
static PyObject *decrypt_chunk(PyObject *self, PyObject *chunk)
{
    Py_ssize_t size = PyBytes_CheckExact(chunk) ? PyBytes_GET_SIZE(chunk) - HEADER_BYTES - TAG_BYTES : 0;
    unsigned char header[HEADER_BYTES];
    write_header(header, size);
    if (size <= 0 || size >= SHORT_BELOW || memcmp(header, PyBytes_AS_STRING(chunk), HEADER_BYTES))
        return NULL;
    PyObject *next = NULL;
    PyObject *ciphertext = PyBytes_FromStringAndSize(PyBytes_AS_STRING(chunk) + HEADER_BYTES, size + TAG_BYTES);
    PyObject *plaintext = ciphertext ? call_cipher(self, RECEIVING, DECRYPT, RECEIVE_NUMBER, ciphertext, &next) : NULL;
    if (!plaintext || PyObject_SetAttr(self, names[RECEIVE_NUMBER], next)) {
        Py_CLEAR(plaintext);
        PyErr_Clear();  // `_recv_any` meets the same fault, and reports it.
    }
    Py_XDECREF(ciphertext);
    Py_XDECREF(next);
    return plaintext;
}

static PyObject *recv_record(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    if (!takes("recv", count, 2))
        return NULL;
    PyObject *self = args[0], *size = args[1];
    int is_usual = is_empty(self, CHUNKS);
    if (is_usual < 0)
        return NULL;
    if (is_usual) {
        PyObject *chunk = call_socket(self, RECV, size);
        if (!chunk)
            return NULL;
        PyObject *plaintext = decrypt_chunk(self, chunk);
        PyObject *chunks = plaintext ? NULL : Py_BuildValue("[O]", chunk);
        bool is_kept = chunks && !PyObject_SetAttr(self, names[CHUNKS], chunks);
        Py_XDECREF(chunks);
        Py_DECREF(chunk);
        if (!is_kept)
            return plaintext;
    }
    return PyObject_CallMethodOneArg(self, names[RECV_ANY], size);
}

static PyMethodDef methods[] = {FASTCALL("send_record", send_record), FASTCALL("recv_record", recv_record)};

int add_record_methods(PyObject *module)
{
    for (int name = 0; name < NAME_COUNT; name++)
        if (!(names[name] = PyUnicode_InternFromString(spellings[name])))
            return -1;
    for (size_t index = 0; index < Py_ARRAY_LENGTH(methods); index++) {
        PyObject *function = PyCFunction_New(&methods[index], NULL);
        PyObject *method = function ? PyInstanceMethod_New(function) : NULL;
        int status = PyModule_AddObjectRef(module, methods[index].ml_name, method);
        Py_XDECREF(function);
        Py_XDECREF(method);
        if (status)
            return -1;
    }
    return 0;
}
