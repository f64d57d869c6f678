"""How long the backends wait, in seconds, and why. `rpc/timing.py` has the rest."""

# Locks refuse a timeout beyond some limit, so a longer wait is made of several.
LONGEST_SLEEP = 3600.0

# Waking an idle core costs more than a small call, so a waiter looks for its answer for this long before it sleeps.
SPIN = 4e-3
# Under a CPU quota an idle core is not free, so a waiter spins for about as long as sleeping and waking would take.
SPIN_UNDER_QUOTA = 100e-6
# A look that takes this long means that a thread that computes had the core or the GIL, and that spinning is in its
# way. A tick of the clock or another worker's small call is shorter, and a time slice longer.
DISPLACED = 400e-6

# A real peer finishes its handshake in a few round trips, so whoever takes this long is a stranger.
HANDSHAKE = 10.0
# A listener hangs up on a dialler that is slow or one of too many. The pause before the next attempt grows by this.
REDIAL_STEP = 0.01
# Between attempts to dial, and to accept, while descriptors or ports are short. Others must free some meanwhile.
REDIAL_AFTER_SHORTAGE = 0.25
ACCEPT_AFTER_SHORTAGE = 1.0
# The same for reading while there is no memory at all.
READ_AFTER_SHORTAGE = 0.01

# Buffers and shared memory stay warm across the pauses of a training step, and are returned after a longer one.
IDLE_MEMORY = 2.0

# A thread that waits for a lock notices Ctrl-C within this time.
INTERRUPT_DELAY = 0.05

# Closing must be prompt. It gives the last small frames, and the carrier's responses, this long.
LAST_WRITES = 0.25
LAST_RESPONSES = 1.0

# The longest that fault injection holds a frame back: several ticks, so that notes and calls overtake each other.
REORDER = 0.02
