// Copies many parts into one stretch of memory, and out of it, in one call.
#include "extension.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define PIECE (512 << 10)
#define LINE 64
#define READ_AHEAD 2048

typedef struct {
    Py_buffer from;
    char *to;
} Move;

// The peer may have written these numbers, so they are checked.
static bool read_start(PyObject *number, Py_ssize_t size, const Py_buffer *memory, Py_ssize_t *start)
{
    if ((*start = PyLong_AsSsize_t(number)) >= 0 && size >= 0 && size <= memory->len - *start)
        return true;
    PyErr_SetString(PyExc_ValueError, "a part lies outside the memory");
    return false;
}

#ifdef __x86_64__
// `to` must be the start of a cache line. Returns how many of the bytes it copied.
__attribute__((target("avx"))) static size_t stream_lines(char *to, const char *from, size_t size)
{
    size_t done = 0;
    for (; size - done >= LINE; done += LINE) {
        const __m256i *line = (const __m256i *)(from + done);
        _mm_prefetch(from + Py_MIN(done + READ_AHEAD, size - 1), _MM_HINT_T0);
        __m256i first = _mm256_loadu_si256(line), second = _mm256_loadu_si256(line + 1);
        _mm256_stream_si256((__m256i *)(to + done), first);
        _mm256_stream_si256((__m256i *)(to + done) + 1, second);
    }
    _mm_sfence();
    return done;
}
#endif

// An ordinary store first reads its cache line, which is wasted work in a copy that is larger than the cache.
static void copy_past_cache(char *to, const char *from, size_t size)
{
    size_t done = 0;
#ifdef __x86_64__
    if (size >= LINE && __builtin_cpu_supports("avx")) {
        memcpy(to, from, done = -(uintptr_t)to % LINE);
        done += stream_lines(to + done, from + done, size - done);
    }
#endif
    if (done < size)
        memcpy(to + done, from + done, size - done);
}

// Two threads each take the next piece that is left, so that neither waits long for the other.
typedef struct {
    const Move *moves;  // They end with one that has no target.
    _Atomic size_t taken;
} Pieces;

static void *copy_pieces(void *shared)
{
    Pieces *pieces = shared;
    size_t number = 0, mine = atomic_fetch_add_explicit(&pieces->taken, 1, memory_order_relaxed);
    for (const Move *move = pieces->moves; move->to; move++)
        for (size_t start = 0, size = move->from.len; start < size; start += PIECE)
            if (number++ == mine) {
                copy_past_cache(move->to + start, (char *)move->from.buf + start, Py_MIN(size - start, PIECE));
                mine = atomic_fetch_add_explicit(&pieces->taken, 1, memory_order_relaxed);
            }
    return NULL;
}

// One core cannot keep the memory busy. Signals are for Python's threads, so the helper starts with all blocked.
static void copy_on_two_cores(const Move *moves)
{
    Pieces pieces = {moves, 0};
    pthread_t helper;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool has_help = !pthread_create(&helper, NULL, copy_pieces, &pieces);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    copy_pieces(&pieces);
    if (has_help)
        pthread_join(helper, NULL);
}

// Lets other threads run after every so many bytes, which `copied` counts.
static void copy(char *to, const char *from, Py_ssize_t size, Py_ssize_t *copied)
{
    PyThreadState *state = (*copied += size) >= COPY_WITHOUT_GIL_FROM ? PyEval_SaveThread() : NULL;
    if (size)
        memcpy(to, from, size);
    if (state) {
        PyEval_RestoreThread(state);
        *copied = 0;
    }
}

// Copies both sequences, since other threads may change them meanwhile.
static bool as_tuples(PyObject *const *args, PyObject **first, PyObject **second)
{
    *second = (*first = PySequence_Tuple(args[0])) ? PySequence_Tuple(args[1]) : NULL;
    if (*second && PyTuple_GET_SIZE(*first) != PyTuple_GET_SIZE(*second))
        PyErr_SetString(PyExc_ValueError, "each part needs one start");
    return !PyErr_Occurred();
}

static bool plan_moves(Move *moves, const Py_buffer *memory, PyObject *starts, PyObject *parts)
{
    for (Py_ssize_t at = 0, start; at < PyTuple_GET_SIZE(parts); at++) {
        if (PyObject_GetBuffer(PyTuple_GET_ITEM(parts, at), &moves[at].from, PyBUF_SIMPLE) ||
            !read_start(PyTuple_GET_ITEM(starts, at), moves[at].from.len, memory, &start))
            return false;
        moves[at].to = (char *)memory->buf + start;
    }
    return true;
}

PyObject *scatter(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    Py_buffer memory;
    PyObject *starts, *parts;
    if (!takes("scatter", count, 4) || PyObject_GetBuffer(args[0], &memory, PyBUF_WRITABLE))
        return NULL;
    Move *moves = NULL;
    if (as_tuples(args + 1, &starts, &parts) && !(moves = PyMem_Calloc(PyTuple_GET_SIZE(parts) + 1, sizeof(Move))))
        PyErr_NoMemory();
    bool is_well = moves && plan_moves(moves, &memory, starts, parts);
    if (is_well && args[3] == Py_True) {
        Py_BEGIN_ALLOW_THREADS
        copy_on_two_cores(moves);
        Py_END_ALLOW_THREADS
    } else if (is_well)
        for (Py_ssize_t at = 0, copied = 0; moves[at].to; at++)
            copy(moves[at].to, moves[at].from.buf, moves[at].from.len, &copied);
    for (Py_ssize_t at = 0; moves && at < PyTuple_GET_SIZE(parts); at++)
        PyBuffer_Release(&moves[at].from);
    PyMem_Free(moves);
    PyBuffer_Release(&memory);
    Py_XDECREF(starts);
    Py_XDECREF(parts);
    return is_well ? Py_NewRef(Py_None) : NULL;
}

PyObject *gather(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    Py_buffer memory;
    PyObject *starts, *sizes;
    if (!takes("gather", count, 3) || PyObject_GetBuffer(args[0], &memory, PyBUF_SIMPLE))
        return NULL;
    PyObject *parts = as_tuples(args + 1, &starts, &sizes) ? PyList_New(0) : NULL;
    for (Py_ssize_t at = 0, start, copied = 0; parts && at < PyTuple_GET_SIZE(sizes); at++) {
        Py_ssize_t size = PyLong_AsSsize_t(PyTuple_GET_ITEM(sizes, at));
        bool fits = read_start(PyTuple_GET_ITEM(starts, at), size, &memory, &start);
        PyObject *view = fits ? view_of_new_memory(size) : NULL;
        if (view)
            copy(PyMemoryView_GET_BUFFER(view)->buf, (char *)memory.buf + start, size, &copied);
        if (!view || PyList_Append(parts, view))
            Py_CLEAR(parts);
        Py_XDECREF(view);
    }
    PyBuffer_Release(&memory);
    Py_XDECREF(starts);
    Py_XDECREF(sizes);
    return parts;
}
