"""How long `farcall.rpc` waits, in seconds, and why. `backends/timing.py` has those of the connections."""

from collections.abc import Iterator
from time import monotonic

NEVER = float("inf")
# Locks and queues refuse a timeout beyond some limit, so a longer wait is made of several.
LONGEST_SLEEP = 3600.0

# The period of the timer thread. Each tick takes the GIL from the program, and bookkeeping waits for the next one.
TICK = 0.005
# That thread goes to sleep after this long without work. Waking it costs a call more than a few idle ticks do.
QUIET_BEFORE_SLEEP = 4 * TICK

# Calls that follow each other this closely share a write. Without that, a burst over TCP takes twice as long.
BURST_GAP = 50e-6

# A function that usually takes less than this is over before another thread could be woken to poll in its place. For
# one that takes up to a tick, waking a thread pays only if there are other calls to serve.
QUICK_FUNCTION = 250e-6
# A pool thread ends after idling this long, so that a burst of blocked calls does not leave its threads behind.
IDLE_THREAD = 5.0

# Queued calls have stalled when none finishes for this long, which is more than the scheduler and the GIL explain.
STALL = 0.015
# The limit is this where a wrong verdict costs more:
# - while the process uses the CPU, so that the calls may only be slow;
# - before a hard limit on threads is exceeded, or its one thread is replaced;
# - before calls are refused because all of `max_threads` are stuck;
# - before a thread without a task is replaced, since it may only be waiting for the GIL.
LONG_STALL = 1.0
# After the system has refused to start a thread, farcall waits this long before it asks again.
RETRY_THREADS = 1.0

# Between searches for a cycle through a busy @serial object. A queued copy begins with a tick, and doubles up to this.
CYCLE_SEARCH = 0.25
# A wait whose object farcall cannot see is taken for a part of a cycle only once it has lasted this long.
# A wrong guess fails a call or a copy.
UNSEEN_WAIT = 10.0

# A start, a shutdown or a launcher that is waiting says what for this often.
PROGRESS_REPORT = 10.0
# Starting and shutting down poll for what nothing announces. The pause grows from the first of these to the second.
FIRST_POLL_PAUSE = 0.001
LONGEST_POLL_PAUSE = 0.1
# The limit for one request to the store.
STORE_REQUEST = 60.0
# The store's host may be down or stopped. This is how long it may hold up a probe, a close, or the end of init_timeout.
STORE_ANSWER = 2.0
# A member whose host accepts no connection in this time is taken for dead. The kernel accepts even for a busy process.
MEMBER_PROBE = 5.0
# A member that accepts a joiner's connection and then says nothing for this long is busy, and is not waited for.
BUSY_MEMBER = 1.0
# Such a member later waits this long for the greeting of a joiner that it has heard of, which may have died since.
EXPECTED_JOINER = 10.0

# Shutdown waits this long for functions whose callers are gone. They may be waiting for something from those callers.
ORPHANS = 10.0
# A worker that leaves an elastic job waits this long for async_execution futures, and for members that may be stuck.
LEAVING_FUTURES = 60.0
LEAVING_FAREWELLS = 3.0
# Closing must be prompt, so it gives running functions, idle threads and cancelled coroutines only this long to end.
CLOSING_FUNCTIONS = 0.2
CLOSING_THREADS = 5.0
CLOSING_COROUTINES = 0.5
# At exit, functions that are inside one of torch's operators get this long to come out of it.
EXITING_FUNCTIONS = 5.0

# Between polls of a GPU's events, the CUDA sender pauses for this share of the time that it has waited so far, up to
# the longest pause. So polling lengthens a wait by no more than that.
GPU_PAUSE_SHARE = 1 / 16
LONGEST_GPU_PAUSE = 0.001

# The member at which a collective meets keeps its time, and has this much longer to say how the round ended.
MEETING_GRACE = 1.0

# A change to `kv` waits for both copies, but only this long for the second, whose worker may be stuck.
KV_SECOND_COPY = 1.0
# For a worker to take one batch of keys. Each failure doubles it, so that batches do not pile up before a stuck one.
KV_BATCH = 10.0
# A `pop` that has read its value has this long beyond its timeout to remove it.
KV_REMOVAL = 5.0
# A worker that leaves an elastic job waits this long for the keys to reach workers that stay.
KV_HANDOVER = 10.0

# An evicted worker's connections stay open for this long, so that if it is awake it hears why before they break.
DISMISSAL = 0.05
# A worker is pinged this many times within unresponsive_timeout, with no longer a pause than this.
PINGS_PER_TIMEOUT = 8
LONGEST_PING_PAUSE = 1.0
# Workers and launchers poll the store for each other's notices this often.
ASK_LAUNCHER = 0.2
# A worker or a launcher that has had no answer from the store for this long may be the one that is cut off.
CUT_OFF = 1.5
# The pause before a restart doubles from the first to the longest. It is reset if the worker ran for HEALTHY_UPTIME.
FIRST_RESTART_PAUSE = 0.1
LONGEST_RESTART_PAUSE = 5.0
HEALTHY_UPTIME = 60.0
# A restarted worker is killed if its imports take unresponsive_timeout plus this many times what they first took.
SLOWER_START_UP = 5
# An on_start that has waited this long for one thing is taken to wait for the program, which then goes on.
BLOCKED_ON_START = 1.0

# A pool or a function that is to keep running looks this often whether a lost worker is back, or has been given up.
RETURN_POLL = 0.05
# While a pool's queue is long, a result may be read this much later, so that one waking serves many.
GATHER_RESULTS = 0.001

# For a launcher on this host to say how its worker has died, before the calls to that worker fail without the cause.
EXIT_STATUS = 0.1
# A worker's unfinished line is shown after this long, so that lines which are written in pieces stay whole.
UNFINISHED_LINE = 0.02
# A worker that has filled its buffer waits this long for the terminal or the log handlers. Then its output is dropped.
SLOW_OUTPUT = 1.0
# The handlers have this long for the workers' log records once the job has ended. Then they get only the last few.
LAST_OUTPUT = 5.0
# A debugger's prompt is announced if no client that is already attached has seen it in this time.
DEBUGGER_UNSEEN = 0.3

# For the coordinator to say that this worker's table of names is current. If it is stuck, the table must do.
CURRENT_NAMES = 1.0
# For a worker to keep a service's arguments, and for its own to end it. A stuck one is not waited for.
SERVICE_HELPER = 5.0
# Before a constructor that failed in a rebuild is tried again. It doubles, up to the longest pause of a restart.
FIRST_REBUILD_PAUSE = 1.0
# A constructor that is run again has this long to itself, before those start that first ran beside it.
REBUILD_ALONE = 1.0
# A service that has been built again takes no calls for this long, if other constructors have yet to finish.
REBUILD_UNDISTURBED = 10.0
# For the store to say whether a launcher has given up a worker that is away.
LAUNCHERS_ANSWER = 2 * ASK_LAUNCHER

# The owner of a queue or a Latest keeps the time of a wait. It has this much longer to answer, and then half as long
# again to say what became of a put.
OWNERS_GRACE = 1.0
# For a generator's `finally` to end when its stream is closed.
CLOSING_STREAM = 1.0
# A relay, which fetches a published value for its host, counts as stalled when its report is this late. It has a little
# longer for each byte of the value, since it cannot report while it allocates the memory.
RELAY = 1.0
ALLOCATION_PER_BYTE = 2e-9
# It reports this often while it fetches, or less often if all relays together would send the owner more than so many.
RELAY_REPORT = 0.2
RELAY_REPORTS_A_SECOND = 1000
# A piece is not requested from a second source sooner than this.
PIECE = 0.2
# For a piece of a version that has been dropped to be sent, so that its memory can take the next version.
SENDING_PIECE = 0.5
# A relay judges its rate over this long, to see whether the other hosts have failed it.
STARVATION = 1.0
# A relay may use the publishers for this long, if others are waiting to.
SEEDING_TURN = 1.0
# Once there is a version, a reader has this long beyond its timeout for each byte.
TRANSFER_PER_BYTE = 1e-8

# A waiting worker looks this often for ranks that run torch's RPC. Once it has found one, it waits this long for more.
LOOK_FOR_TORCH = 1.0
MORE_ON_TORCH = 5.0

# A worker sends its part of a trace this often, so its death loses about this much of it.
TRACE_DELIVERY = 0.5
# A worker that takes longer to answer the one that traces is not waited for.
TRACE_ANSWER = 3.0

# A launcher and its workers poll each other this often. For example, a worker may die while a fork keeps its pipe open.
SPAWN_POLL = 0.25
# A finished worker gets this long for its last calls, and for its threads.
SPAWN_EXIT = 30.0
# A worker gets this long to obey SIGTERM before it is killed.
SPAWN_TERMINATE = 2.0


def deadline_in(seconds: float) -> float:
    """0 means no limit."""
    return monotonic() + seconds if seconds else NEVER


def poll_pauses() -> Iterator[float]:
    """An endless series of pauses, so that a short wait ends promptly and a long one costs little."""
    pause = FIRST_POLL_PAUSE
    while True:
        yield pause
        pause = min(pause * 1.25, LONGEST_POLL_PAUSE)


def next_scan(began: float) -> float:
    """When a search through all calls may be repeated, so that such searches take about a twentieth of the time.

    The pause has a limit, since a wait for the GIL or a garbage collection may have made this search seem slow.
    """
    ended = monotonic()
    return ended + min(19 * (ended - began), LONGEST_POLL_PAUSE)
