"""Every timing constant of `farcall.train`, in seconds, with its reason."""

# After Ctrl-C, how long the trainer waits for the owners to end a step that was decided, so that a checkpoint which is
# saved next has all of it. A step that takes longer has begun by then, and the owners make copies wait for it.
INTERRUPTED_STEP = 1.0
