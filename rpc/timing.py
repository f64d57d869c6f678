"""How long `farcall.rpc` waits, in seconds, and why. `backends/timing.py` has those of the connections."""

NEVER = float("inf")
# Locks and queues refuse a timeout beyond some limit, so a longer wait is made of several.
LONGEST_SLEEP = 3600.0

# The clock. Each tick takes the GIL from the program, and bookkeeping waits for the next one.
TICK = 0.005
# It sleeps after this much quiet. Waking it costs a call more than a few ticks in vain do.
QUIET_BEFORE_SLEEP = 4 * TICK

# Calls that follow each other this closely come from a loop, and are held back and merged into one write.
BURST_GAP = 50e-6
# Before a reply that could not be sent is tried again.
RESEND_REPLY = 0.01

# A quick function is over before another thread could be woken to poll in its place. For one that takes up to a tick,
# waking a thread pays only while calls compete, which they are taken to do for a while after each sign of it.
QUICK_FUNCTION = 250e-6
COMPETITION = 0.1
# A runner that was expected back at once is replaced after this long: in a task, or when it has yet to wake.
OVERDUE_IN_TASK = 0.002
OVERDUE_WAKING = 0.2
# An idle runner ends, so that a burst of blocked calls does not leave its threads behind.
IDLE_THREAD = 5.0

# Queued calls have stalled when none finishes for this long, which is more than the scheduler and the GIL explain.
STALL = 0.015
# The same while the process computes, when its threads are probably working and not blocked.
BUSY_STALL = 1.0
# With one worker thread, how long a function may wait for anything but a call before other threads serve the queue.
# Also how long those who fill a hard limit must be blocked on locks before a function goes on beyond it.
PINNED_STALL = 1.0
# After the system has refused a thread, before another is asked for.
RETRY_THREADS = 1.0
# How long all of `max_threads` must be stuck before queued calls are refused.
EXHAUSTED = 1.0

# Between searches for a cycle through a busy @serial object. A queued copy begins with a tick, and doubles up to this.
CYCLE_SEARCH = 0.25
# A wait whose object farcall cannot see is taken for a part of a cycle only once it has lasted this long.
# A wrong guess fails a call or a copy.
UNSEEN_WAIT = 10.0

# Between log lines that say what a start or a shutdown waits for.
PROGRESS_REPORT = 10.0
# Start-up: the first and the longest pause between looks at the store.
FIRST_STORE_PAUSE = 0.002
LONGEST_STORE_PAUSE = 0.1
# For one request to the store, and for the thread that makes them to notice that init_timeout has passed.
STORE_REQUEST = 60.0
STORE_THREAD_OVERRUN = 1.0
# For a closing worker's departure to be written. The store's host may be stopped, and must not hold it up.
STORE_LAST_WRITE = 2.0
# For a host to accept a connection, which its kernel does even for a busy process. Taking a member for dead is the
# graver mistake, so that gets the longer time.
STORE_PROBE = 2.0
MEMBER_PROBE = 5.0
# A member that accepts a joiner's connection and then says nothing for this long is busy, and is not waited for.
BUSY_MEMBER = 1.0
# How long such a member, once awake, waits for the greeting of a joiner that it has heard of. That may have died since.
EXPECTED_JOINER = 10.0

# Shutdown looks whether this worker is idle, at first quickly, since most jobs are, and then at leisure.
FIRST_IDLE_PAUSE = 0.001
LONGEST_IDLE_PAUSE = 0.05
# How long it waits for functions whose callers are gone, which may be waiting for what those would have done.
ORPHANS = 10.0
# A worker that leaves an elastic job waits this long for async_execution futures, and for members that may be stuck.
LEAVING_FUTURES = 60.0
LEAVING_FAREWELLS = 3.0
# Closing must be prompt: the time for running functions, idle runners and cancelled coroutines to end.
CLOSING_FUNCTIONS = 0.2
CLOSING_THREADS = 5.0
CLOSING_COROUTINES = 0.5
# At exit, for functions that are inside one of torch's operators.
EXITING_FUNCTIONS = 5.0

# The CUDA sender looks at a GPU's events this many times in the time that it has waited so far. So it adds at most that
# share to a wait, and never more than the longest pause.
GPU_LOOKS = 16
LONGEST_GPU_PAUSE = 0.001

# The member at which a collective meets keeps its time, and has this much longer to say how the round ended.
MEETING_GRACE = 1.0

# A change to `kv` waits for both copies, but only this long for the second, whose worker may be stuck.
KV_SECOND_COPY = 1.0
# For a worker to take one batch of keys. Each failure doubles it, so that batches do not pile up before a stuck one.
KV_BATCH = 10.0
# Between attempts while the keys move to another worker, doubling up to the longest.
FIRST_KV_PAUSE = 0.005
LONGEST_KV_PAUSE = 0.5
# A `pop` that has read its value has this long beyond its timeout to remove it.
KV_REMOVAL = 5.0
# A worker that leaves an elastic job waits this long for the keys to reach workers that stay.
KV_HANDOVER = 10.0

# An evicted worker's connections stay open for this long, so that if it is awake it hears why before they break.
DISMISSAL = 0.05
# With unresponsive_timeout, how often a worker is asked in that time, and at least how often.
PINGS_A_TIMEOUT = 8
LONGEST_PING_PAUSE = 1.0
# Between looks in the store for a launcher's word, and the launcher's looks for the job's.
ASK_LAUNCHER = 0.2
# A worker or a launcher that has had no answer from the store for this long may be the one that is cut off.
CUT_OFF = 1.5
# Before a worker's first restart, doubling up to the longest. A life of some length begins that anew.
FIRST_RESTART_PAUSE = 0.1
LONGEST_RESTART_PAUSE = 5.0
HEALTHY_LIFE = 60.0
# With unresponsive_timeout, a new life is killed if its imports take that, and this many times the first one's.
SLOWER_START_UP = 5
# An on_start that has waited this long for one thing is taken to wait for the program, which then goes on.
BLOCKED_ON_START = 1.0
LOOK_AT_ON_START = 0.25

# For the coordinator to say that this worker's table of names is current. If it is stuck, the table must do.
CURRENT_NAMES = 1.0
CURRENT_NAMES_AT_LEAST = 0.25  # A `lookup` waits this long for it even if its own timeout is shorter.
# For a worker to keep a service's arguments, and for its own to end it. A stuck one is not waited for.
SERVICE_HELPER = 5.0
# Before a constructor that failed in a rebuild is tried again. It doubles, up to the longest pause of a restart.
FIRST_REBUILD_PAUSE = 1.0
# A constructor that is run again has this long to itself, before those start that first ran beside it.
REBUILD_ALONE = 1.0
# For the store to say whether a launcher has given up a worker that is away.
LAUNCHERS_ANSWER = 2 * ASK_LAUNCHER

# The owner of a queue or a Latest keeps the time of a wait. It has this much longer to answer, and then half as long
# again to say what became of a put.
OWNERS_GRACE = 1.0
# For a generator's `finally` to end when its stream is closed.
CLOSING_STREAM = 1.0
# For the worker that fetches a published value for its host, before a reader goes to the owner itself. The second is
# for each byte. That worker keeps the value for a while after the last reader.
RELAY = 1.0
RELAY_PER_BYTE = 1e-8
IDLE_RELAY = 5.0

# Between a waiting worker's looks for ranks that run torch's RPC, and for more of them to show once one has.
LOOK_FOR_TORCH = 1.0
MORE_ON_TORCH = 5.0

# Between a worker's deliveries to the one that traces, which is about what its death can cost. And for it to answer.
TRACE_DELIVERY = 0.5
TRACE_ANSWER = 3.0

# Launchers: between looks for a rank that died while its children keep its pipe open; for news of a death to catch up
# with the errors that it caused; for a finished worker's last calls, and for its threads; and for one to obey SIGTERM.
SPAWN_POLL = 0.5
SPAWN_NEWS_OF_DEATH = 0.1
SPAWN_EXIT = 30.0
SPAWN_TERMINATE = 2.0


def next_scan(began: float, ended: float) -> float:
    """When a search through all calls may be repeated, so that such searches take a twentieth of the time at most."""
    return began + 20 * (ended - began)
