#include "extension.h"

static PyMethodDef functions[] = {
    FASTCALL("use_tensors", use_tensors),
    FASTCALL("dense", dense),
    {"take_apart", take_apart, METH_O},
    FASTCALL("dump", dump),
    FASTCALL("scatter", scatter),
    FASTCALL("gather", gather),
    {"free_spare", free_spare, METH_NOARGS},
    FASTCALL("store_release", store_release),
    FASTCALL("load_acquire", load_acquire),
    FASTCALL("await_mail", await_mail),
    {NULL},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_extension", .m_size = -1, .m_methods = functions};

PyMODINIT_FUNC PyInit__extension(void)
{
    PyObject *errors = PyImport_ImportModule("farcall.backends.net.errors");
    malformed_error = errors ? PyObject_GetAttrString(errors, "ProtocolError") : NULL;
    Py_XDECREF(errors);
    PyObject *module = malformed_error ? PyModule_Create(&definition) : NULL;
    if (module && (PyType_Ready(&SpanType) || PyModule_AddType(module, &MailboxType) ||
                   PyModule_AddIntConstant(module, "MAILBOX_BYTES", mailbox_bytes)))
        Py_CLEAR(module);
    return module;
}
