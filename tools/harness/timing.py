"""How long the pytest plugin waits, in seconds, and why."""

# Between looks for a worker that died while its children keep its pipe open.
POLL = 0.25
# For news of a death to catch up with the errors that it caused.
NEWS_OF_DEATH = 0.1
# For news of a dropped reference to reach its owner, and between looks, before it counts as a leak.
LEAK = 2.0
LEAK_POLL = 0.01
# For a hung test to obey its signal. One that does not is waiting in C++, so the workers are killed to end its call.
INTERRUPT = 2.0
# For the fork server to end its workers and exit.
SERVER_EXIT = 10.0
