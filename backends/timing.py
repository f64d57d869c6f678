"""How long the backends wait, in seconds, and why. `rpc/timing.py` has the rest."""

# Locks refuse a timeout beyond some limit, so a longer wait is made of several.
LONGEST_SLEEP = 3600.0

# Waking an idle core costs more than a small call, so a thread spins for its reply for this long before it sleeps.
SPIN = 4e-3
# Under a CPU quota an idle core is not free, so a waiter spins for about as long as sleeping and waking would take.
SPIN_UNDER_QUOTA = 100e-6
# If one round of a spin takes this long, a busy thread had the core or the GIL, and spinning only slows that thread.
# A timer interrupt or another worker's small call is shorter than this, and a time slice is longer.
DISPLACED = 400e-6

# A connection that has not finished its handshake in this time is closed. A real peer needs a few round trips.
HANDSHAKE = 10.0
# A listener closes a connection that is slow or one of too many. The pause before each new attempt grows by this.
REDIAL_STEP = 0.01
# Between attempts to dial or to accept, while the process is out of descriptors or ports.
CONNECT_AFTER_SHORTAGE = 0.5
# Between attempts to read, while the process is out of memory.
READ_AFTER_SHORTAGE = 0.01

# Buffers and shared memory stay warm across the pauses of a training step, and are returned after a longer one.
IDLE_MEMORY = 2.0

# A wait that Ctrl-C has not ended at once notices it within this time.
INTERRUPT_DELAY = 0.25
# Once Ctrl-C has been held back for this long, a second one is not.
SECOND_CTRL_C = 2.0

# Closing must be prompt. It gives the last small frames, and the carrier's responses, this long.
LAST_WRITES = 0.25
LAST_RESPONSES = 1.0

# The longest that fault injection holds a frame back. Calls and control messages can overtake it in this time.
REORDER = 0.02

# A debugger's client asks this often for the next prompt, and leaves once the worker has run on for the second.
DEBUGGER_POLL = 0.02
DEBUGGER_LINGER = 0.5
