"""Every timing constant of `farcall.train`, in seconds, with its reason."""

# After Ctrl-C, a step that was decided gets this long to end, so that a checkpoint which is saved next finds it whole.
# A longer step has begun by then, and copies wait for it on the owners.
INTERRUPTED_STEP = 1.0
