// Small frames between two workers on one host, with no system call while their reader is awake.
//
// Each direction has a `Box` in the sender's arena. A sender may only use what the receiver has opened, and commits
// with one compare-and-swap. If that fails, or it dies before, the frame was never there, and takes the socket instead.
// Zeros mean closed, so a worker without this extension needs to do nothing.
//
// The ring buffer is read by whichever thread polls. A *reply slot* is read by one thread that waits for one reply.
//
// The GIL orders the threads of one process: only the waits are without it, and they change nothing but their own slot.
// The peer may write anything at any moment, so each of its numbers is read once and checked.
#include "extension.h"

#include <errno.h>
#include <linux/futex.h>
#include <poll.h>
#include <sched.h>
#include <stdalign.h>
#include <stdatomic.h>
#include <structmember.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define LINE 128  // What one side writes shares no cache line with what the other does.
#define RING_BYTES (128 << 10)
#define SLOTS 4
#define SLOT_BYTES ((40 << 10) - 24)
#define PREFIX_BYTES 8  // See `wire.py`.
#define TAG_START (PREFIX_BYTES + 2)  // See `base.py`.
// A system call slows the core's other hardware thread far more than a read of memory does.
// So a spin yields less often while no other thread takes the core.
#define FEWEST_LOOKS_A_YIELD 32
#define MOST_LOOKS_A_YIELD 512
#define UNTAKEN_YIELD 1.5e-6

// A slot's state is one of these, plus a count of its uses, so that an answer to an earlier use cannot commit.
enum { SHUT, AWAKE, ASLEEP, FILLED, PHASES };
enum { RING_IS_OPEN = 1 };

typedef struct {
    alignas(LINE) _Atomic uint32_t state;
    _Atomic uint32_t size;
    _Atomic uint64_t tag;
    _Atomic uint64_t takes_parts;
    char frame[SLOT_BYTES];
} ReplySlot;

typedef struct {
    alignas(LINE) _Atomic uint64_t written;  // Twice the bytes, plus RING_IS_OPEN.
    alignas(LINE) _Atomic uint64_t taken;
    alignas(LINE) char ring[RING_BYTES];
    ReplySlot slots[SLOTS];
} Box;

const Py_ssize_t mailbox_bytes = sizeof(Box);
PyObject *malformed_error;

typedef struct {
    PyObject_HEAD
    Py_buffer buffers[2];
    Box *outgoing, *incoming;
    uint64_t taken, peer_has_taken;
    uint32_t uses;
    bool is_slot_used[SLOTS];
    _Atomic bool is_closed;
    char is_diverted;
} Mailbox;

// Spinning, by the same rules as in `net/spinner.py`.

typedef struct {
    double longest, displaced_from;
    double began, displaced;
    int looks;
    bool has_missed;
} Spin;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static bool begin_spin(Spin *spin, PyObject *longest, PyObject *displaced_from)
{
    *spin = (Spin){.longest = PyFloat_AsDouble(longest), .displaced_from = PyFloat_AsDouble(displaced_from)};
    spin->looks = FEWEST_LOOKS_A_YIELD;
    return !PyErr_Occurred();
}

static inline void relax(void)
{
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// Yields the core. Returns whether to go on spinning.
static bool spin_on(Spin *spin)
{
    double before = now();
    if (!spin->began)
        spin->began = before;
    sched_yield();
    double time = now();
    spin->looks = time - before > UNTAKEN_YIELD ? FEWEST_LOOKS_A_YIELD : Py_MIN(4 * spin->looks, MOST_LOOKS_A_YIELD);
    if (time - before > spin->displaced_from)
        spin->displaced += time - before;
    spin->has_missed = spin->displaced > (time - spin->began) / 2 || time - spin->began > spin->longest;
    return !spin->has_missed;
}

// Frames.

static bool is_frame(PyObject *frame)
{
    if (PyBytes_CheckExact(frame) && PyBytes_GET_SIZE(frame) >= PREFIX_BYTES)
        return true;
    PyErr_SetString(PyExc_TypeError, "a frame is bytes, and begins with its prefix");
    return false;
}

static uint32_t read_size(const void *bytes)
{
    const uint8_t *at = bytes;
    return at[0] | at[1] << 8 | at[2] << 16 | (uint32_t)at[3] << 24;
}

static uint64_t tag_of(PyObject *frame)
{
    uint64_t tag = 0;
    Py_ssize_t end = Py_MIN(PREFIX_BYTES + (Py_ssize_t)read_size(PyBytes_AS_STRING(frame)), PyBytes_GET_SIZE(frame));
    if (end > TAG_START)
        memcpy(&tag, PyBytes_AS_STRING(frame) + TAG_START, Py_MIN(end - TAG_START, (Py_ssize_t)sizeof tag));
    return tag;
}

static PyObject *malformed(void)
{
    return PyErr_Format(malformed_error, "its mailbox holds no whole frame");
}

// Reads `size` bytes from a place in `capacity` bytes that wrap around.
static void read_wrapped(void *to, const char *from, size_t capacity, uint64_t place, size_t size)
{
    size_t start = place % capacity, first = Py_MIN(size, capacity - start);
    memcpy(to, from + start, first);
    memcpy((char *)to + first, from, size - first);
}

// Returns `(head, rest)`, and moves `place` on.
static PyObject *read_frame(const char *from, size_t capacity, uint64_t *place, uint64_t end)
{
    char prefix[PREFIX_BYTES];
    if (end - *place < PREFIX_BYTES || end - *place > capacity)
        return malformed();
    read_wrapped(prefix, from, capacity, *place, PREFIX_BYTES);
    uint64_t at = *place + PREFIX_BYTES, sizes[2] = {read_size(prefix), read_size(prefix + 4)};
    if (sizes[0] + sizes[1] > end - at)
        return malformed();
    PyObject *frame = PyTuple_New(2);
    for (int half = 0; frame && half < 2; at += sizes[half++]) {
        PyObject *bytes = PyBytes_FromStringAndSize(NULL, sizes[half]);
        if (!bytes) {
            Py_DECREF(frame);
            return NULL;
        }
        read_wrapped(PyBytes_AS_STRING(bytes), from, capacity, at, sizes[half]);
        PyTuple_SET_ITEM(frame, half, bytes);
    }
    if (frame)
        *place = at;
    return frame;
}

// The ring.

static bool has_room(Mailbox *self, uint64_t end, size_t size)
{
    return size <= RING_BYTES && end - self->peer_has_taken <= RING_BYTES - size;
}

static bool write_ring(Mailbox *self, PyObject *frame)
{
    Box *box = self->outgoing;
    size_t size = PyBytes_GET_SIZE(frame);
    uint64_t written = atomic_load_explicit(&box->written, memory_order_relaxed), end = written / 2;
    if (!(written & RING_IS_OPEN) || self->is_closed)
        return false;
    if (!has_room(self, end, size)) {
        self->peer_has_taken = atomic_load_explicit(&box->taken, memory_order_acquire);
        if (!has_room(self, end, size))
            return false;
    }
    size_t start = end % RING_BYTES, first = Py_MIN(size, RING_BYTES - start);
    memcpy(box->ring + start, PyBytes_AS_STRING(frame), first);
    memcpy(box->ring, PyBytes_AS_STRING(frame) + first, size - first);
    return atomic_compare_exchange_strong(&box->written, &written, written + 2 * size);
}

static PyObject *post(Mailbox *self, PyObject *frame)
{
    return is_frame(frame) ? PyBool_FromLong(!self->is_diverted && write_ring(self, frame)) : NULL;
}

static PyObject *is_awake(Mailbox *self, PyObject *unused)
{
    return PyBool_FromLong(atomic_load_explicit(&self->outgoing->written, memory_order_relaxed) & RING_IS_OPEN);
}

static bool has_mail(Mailbox *self)
{
    return atomic_load_explicit(&self->incoming->written, memory_order_relaxed) / 2 != self->taken;
}

static PyObject *take(Mailbox *self, PyObject *unused)
{
    Box *box = self->incoming;
    uint64_t place = self->taken, end = atomic_load_explicit(&box->written, memory_order_acquire) / 2;
    PyObject *frames = PyList_New(0);
    if (self->is_closed || place == end)
        return frames;
    while (frames && place != end) {
        PyObject *frame = read_frame(box->ring, RING_BYTES, &place, end);
        if (!frame || PyList_Append(frames, frame))
            Py_CLEAR(frames);
        Py_XDECREF(frame);
    }
    if (frames)
        atomic_store_explicit(&box->taken, self->taken = place, memory_order_release);
    return frames;
}

static PyObject *open_ring(Mailbox *self, PyObject *unused)
{
    if (!self->is_closed)
        atomic_fetch_or(&self->incoming->written, RING_IS_OPEN);
    Py_RETURN_NONE;
}

static PyObject *shut_ring(Mailbox *self, PyObject *unused)
{
    return PyBool_FromLong(atomic_fetch_and(&self->incoming->written, ~(uint64_t)RING_IS_OPEN) / 2 != self->taken);
}

PyObject *await_mail(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    Spin spin;
    if (!takes("await_mail", count, 4))
        return NULL;
    struct pollfd descriptor = {.fd = (int)PyLong_AsLong(args[1]), .events = POLLIN};
    PyObject *all = begin_spin(&spin, args[2], args[3]) ? PySequence_Tuple(args[0]) : NULL;
    if (!all)
        return NULL;
    Mailbox **first = (Mailbox **)&PyTuple_GET_ITEM(all, 0), **end = first + PyTuple_GET_SIZE(all);
    for (Mailbox **each = first; each < end; each++)
        if (!Py_IS_TYPE(*each, &MailboxType)) {
            Py_DECREF(all);
            return PyErr_Format(PyExc_TypeError, "await_mail() takes mailboxes");
        }
    bool has_found = false, is_readable = false;
    Py_BEGIN_ALLOW_THREADS
    // The sockets are checked each time, or a busy mailbox would starve them.
    while (!(is_readable = poll(&descriptor, 1, 0) != 0)) {
        for (int look = 0; look < spin.looks && !has_found; look++, relax())
            for (Mailbox **each = first; each < end; each++)
                has_found = has_found || has_mail(*each);
        if (has_found || !(spin.longest > 0) || !spin_on(&spin))
            break;
    }
    Py_END_ALLOW_THREADS
    Py_DECREF(all);
    return PyTuple_Pack(2, is_readable ? Py_True : Py_False, spin.has_missed ? Py_True : Py_False);
}

// Reply slots.

static void wake(ReplySlot *slot)
{
    syscall(SYS_futex, &slot->state, FUTEX_WAKE, 1, NULL, NULL, 0);
}

// Ends the wait of the peer's thread that waits for this frame, if one does. Returns whether that took the frame.
static bool fill(Mailbox *self, PyObject *frame, bool may_take)
{
    uint64_t tag = tag_of(frame);
    bool has_parts = read_size(PyBytes_AS_STRING(frame) + 4);
    for (ReplySlot *slot = self->outgoing->slots; slot < self->outgoing->slots + SLOTS; slot++) {
        uint32_t state = atomic_load_explicit(&slot->state, memory_order_acquire), use = state - state % PHASES;
        if ((state != use + AWAKE && state != use + ASLEEP) ||
            atomic_load_explicit(&slot->tag, memory_order_relaxed) != tag)
            continue;
        may_take = may_take && (!has_parts || atomic_load_explicit(&slot->takes_parts, memory_order_relaxed));
        size_t size = may_take && PyBytes_GET_SIZE(frame) <= SLOT_BYTES ? PyBytes_GET_SIZE(frame) : 0;
        memcpy(slot->frame, PyBytes_AS_STRING(frame), size);
        atomic_store_explicit(&slot->size, size, memory_order_relaxed);
        while (state == use + AWAKE || state == use + ASLEEP)
            if (atomic_compare_exchange_strong(&slot->state, &state, use + FILLED)) {
                if (state == use + ASLEEP)
                    wake(slot);
                return size;
            }
        return false;
    }
    return false;
}

static PyObject *turn_away(Mailbox *self, PyObject *frame)
{
    if (!is_frame(frame))
        return NULL;
    if (!self->is_closed)
        fill(self, frame, false);
    Py_RETURN_NONE;
}

static PyObject *answer(Mailbox *self, PyObject *frame)
{
    return is_frame(frame) ? PyBool_FromLong(!self->is_closed && fill(self, frame, true)) : NULL;
}

// Returns the slot's number, or -1.
static int open_slot(Mailbox *self, uint64_t tag, bool takes_parts, uint32_t *use)
{
    for (int number = 0; number < SLOTS && !self->is_closed; number++)
        if (!self->is_slot_used[number]) {
            ReplySlot *slot = &self->incoming->slots[number];
            self->is_slot_used[number] = true;
            atomic_store_explicit(&slot->tag, tag, memory_order_relaxed);
            atomic_store_explicit(&slot->takes_parts, takes_parts, memory_order_relaxed);
            atomic_store_explicit(&slot->state, (*use = self->uses += PHASES) + AWAKE, memory_order_release);
            return number;
        }
    return -1;
}

// Returns the frame that has come, or None, together with whether the spin was a miss.
static PyObject *shut_slot(Mailbox *self, int number, uint32_t use, const Spin *spin)
{
    ReplySlot *slot = &self->incoming->slots[number];
    bool is_filled = !self->is_closed && atomic_exchange(&slot->state, use + SHUT) == use + FILLED;
    uint64_t place = 0, size = is_filled ? atomic_load_explicit(&slot->size, memory_order_relaxed) : 0;
    PyObject *frame = size ? read_frame(slot->frame, SLOT_BYTES, &place, size) : Py_NewRef(Py_None);
    self->is_slot_used[number] = false;
    PyObject *result = frame ? PyTuple_Pack(2, frame, spin->has_missed ? Py_True : Py_False) : NULL;
    Py_XDECREF(frame);
    return result;
}

// Without the GIL. Returns whether the wait is over.
static bool spin_at(Mailbox *self, ReplySlot *slot, uint32_t use, Spin *spin, const _Atomic char *stop)
{
    do
        for (int look = 0; look < spin->looks; look++, relax())
            if (atomic_load_explicit(&slot->state, memory_order_relaxed) != use + AWAKE || self->is_closed ||
                (stop && atomic_load_explicit(stop, memory_order_relaxed)))
                return true;
    while (spin_on(spin));
    return false;
}

// Without the GIL. A signal ends it early, and the reply then goes to the polling thread.
static void sleep_at(Mailbox *self, ReplySlot *slot, uint32_t use, double deadline)
{
    uint32_t awake = use + AWAKE;
    double seconds = deadline - now();
    if (self->is_closed || !(seconds > 0))
        return;
    if (!atomic_compare_exchange_strong(&slot->state, &awake, use + ASLEEP) || self->is_closed)
        return;
    seconds = Py_MIN(seconds, INT32_MAX);
    struct timespec timeout = {(time_t)seconds, (long)((seconds - (time_t)seconds) * 1e9)};
    syscall(SYS_futex, &slot->state, FUTEX_WAIT, use + ASLEEP, &timeout, NULL, 0);
}

// Returns false if a signal's handler has raised.
static bool wait_at(Mailbox *self, ReplySlot *slot, uint32_t use, Spin *spin, double deadline, PyObject *signals)
{
    if (spin->longest > 0) {
        bool is_over;
        Py_BEGIN_ALLOW_THREADS
        is_over = spin_at(self, slot, use, spin, NULL);
        Py_END_ALLOW_THREADS
        if (is_over)
            return true;
    }
    // A signal that came before now would not end the sleep.
    int is_signalled = PyErr_CheckSignals() ? -1 : PyObject_IsTrue(signals);
    if (is_signalled)
        return is_signalled > 0;
    Py_BEGIN_ALLOW_THREADS
    sleep_at(self, slot, use, deadline);
    Py_END_ALLOW_THREADS
    return true;
}

static PyObject *round_trip(Mailbox *self, PyObject *const *args, Py_ssize_t count)
{
    Spin spin;
    uint32_t use;
    if (!takes("round_trip", count, 5) || !is_frame(args[0]))
        return NULL;
    double deadline = PyFloat_AsDouble(args[3]);
    if (!begin_spin(&spin, args[1], args[2]))
        return NULL;
    int number = open_slot(self, tag_of(args[0]), true, &use);
    if (number < 0)
        Py_RETURN_NONE;
    ReplySlot *slot = &self->incoming->slots[number];
    bool is_sent = write_ring(self, args[0]);
    if (is_sent && wait_at(self, slot, use, &spin, deadline, args[4]))
        return shut_slot(self, number, use, &spin);
    if (!self->is_closed)
        atomic_store(&slot->state, use + SHUT);
    self->is_slot_used[number] = false;
    return is_sent ? NULL : Py_NewRef(Py_None);
}

static PyObject *poll_for_reply(Mailbox *self, PyObject *const *args, Py_ssize_t count)
{
    Spin spin;
    uint32_t use;
    Py_buffer is_over;
    if (!takes("poll_for_reply", count, 4) || !is_frame(args[0]) || !begin_spin(&spin, args[1], args[2]) ||
        PyObject_GetBuffer(args[3], &is_over, PyBUF_WRITABLE))
        return NULL;
    int number = is_over.len ? open_slot(self, tag_of(args[0]), false, &use) : -1;
    if (number >= 0) {
        Py_BEGIN_ALLOW_THREADS
        spin_at(self, &self->incoming->slots[number], use, &spin, is_over.buf);
        Py_END_ALLOW_THREADS
    }
    PyBuffer_Release(&is_over);
    return number < 0 ? PyTuple_Pack(2, Py_None, Py_False) : shut_slot(self, number, use, &spin);
}

static PyObject *close_mailbox(Mailbox *self, PyObject *unused)
{
    self->is_closed = true;
    atomic_fetch_and(&self->incoming->written, ~(uint64_t)RING_IS_OPEN);
    for (int number = 0; number < SLOTS; number++)
        if (self->is_slot_used[number]) {
            // The state must change, or a thread that is about to sleep would miss the waking.
            ReplySlot *slot = &self->incoming->slots[number];
            uint32_t state = atomic_load(&slot->state);
            if (state % PHASES == ASLEEP)
                atomic_compare_exchange_strong(&slot->state, &state, state - ASLEEP + AWAKE);
            wake(slot);
        }
    Py_RETURN_NONE;
}

static PyObject *disown(Mailbox *self, PyObject *unused)
{
    self->is_closed = true;
    Py_RETURN_NONE;
}

static void mailbox_free(Mailbox *self)
{
    PyBuffer_Release(&self->buffers[0]);
    PyBuffer_Release(&self->buffers[1]);
    Py_TYPE(self)->tp_free(self);
}

static PyObject *mailbox_new(PyTypeObject *type, PyObject *args, PyObject *keywords)
{
    Py_buffer buffers[2];
    if (!PyArg_ParseTuple(args, "w*w*", &buffers[0], &buffers[1]))
        return NULL;
    Mailbox *self = NULL;
    if (Py_MIN(buffers[0].len, buffers[1].len) < mailbox_bytes ||
        ((uintptr_t)buffers[0].buf | (uintptr_t)buffers[1].buf) % LINE)
        PyErr_SetString(PyExc_ValueError, "a mailbox takes two aligned buffers of MAILBOX_BYTES");
    else
        self = (Mailbox *)type->tp_alloc(type, 0);
    if (self) {
        memcpy(self->buffers, buffers, sizeof buffers);
        self->outgoing = buffers[0].buf, self->incoming = buffers[1].buf;
    } else {
        PyBuffer_Release(&buffers[0]);
        PyBuffer_Release(&buffers[1]);
    }
    return (PyObject *)self;
}

PyTypeObject MailboxType = {
    PyVarObject_HEAD_INIT(NULL, 0).tp_name = "_extension.Mailbox",
    .tp_basicsize = sizeof(Mailbox),
    .tp_new = mailbox_new,
    .tp_dealloc = (destructor)mailbox_free,
    .tp_members = (PyMemberDef[]){{"is_diverted", T_BOOL, offsetof(Mailbox, is_diverted)}, {NULL}},
    .tp_methods =
        (PyMethodDef[]){
            {"post", (PyCFunction)post, METH_O},
            {"is_awake", (PyCFunction)is_awake, METH_NOARGS},
            {"take", (PyCFunction)take, METH_NOARGS},
            {"open", (PyCFunction)open_ring, METH_NOARGS},
            {"shut", (PyCFunction)shut_ring, METH_NOARGS},
            {"answer", (PyCFunction)answer, METH_O},
            {"turn_away", (PyCFunction)turn_away, METH_O},
            FASTCALL("round_trip", round_trip),
            FASTCALL("poll_for_reply", poll_for_reply),
            {"close", (PyCFunction)close_mailbox, METH_NOARGS},
            {"disown", (PyCFunction)disown, METH_NOARGS},
            {NULL},
        },
};
