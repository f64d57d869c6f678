"""The list of rows. To add one, write a function from `Context` to its `Series` and name it here."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from benchmarks import calls, conditions, counts, load, resources, split_model, traffic, training
from benchmarks.calls import KIB, MIB
from benchmarks.links import FARCALL, IMPLS, RPCS
from benchmarks.measure import Context, Series


@dataclass(frozen=True)
class Row:
    name: str
    measure: Callable[[Context], list[Series]]
    impls: tuple[str, ...] = RPCS
    world_size: int = 2
    alone: bool = False  # Needs processes that no other row has used, or spoils them for the next.
    whole_job: bool = False  # Runs on rank 0 too, and calls init_rpc itself.
    slow: tuple[str, ...] = ()  # On these it takes so long that it runs in the first round only.
    cuda: bool = False  # Also makes sense with --device cuda.


def _example(
    name: str, title: str, folder: str, mode: str, impls: tuple[str, ...] = RPCS, callers: int = 2, cuda: bool = False
) -> Row:
    measure = partial(training.example, title, folder, ("--mode", mode))
    return Row(name, measure, impls, world_size=1 + callers, alone=True, whole_job=True, cuda=cuda)


_WITH_PORTAL = (*RPCS, "portal")

ROWS = (
    Row("observation", traffic.observation),
    Row("transitions", traffic.transitions),
    Row("named-tuples", traffic.named_tuples),
    Row("gaps", traffic.rows_with_gaps),
    Row("module", traffic.module),
    Row("20mib", traffic.weights_to_one),
    Row("state-dict", traffic.state_dict),
    Row("rollout", traffic.rollout),
    Row("weights", traffic.weights, world_size=5, alone=True),
    Row("publish", traffic.publishing, FARCALL, world_size=5, alone=True),
    Row("queue", traffic.queue_items, FARCALL),
    Row("observers", traffic.observers, world_size=5, alone=True),
    Row("train", split_model.step_time, alone=True, cuda=True),
    Row("step1", split_model.optimizer_step, alone=True),
    Row("step4", split_model.optimizer_step, world_size=5, alone=True),
    Row("noop", calls.noop, IMPLS, cuda=True),
    Row("floats", partial(calls.echo, "4 floats", 16, 1), IMPLS, cuda=True),
    Row("async", calls.async_calls, _WITH_PORTAL),
    Row("wait", calls.async_wait),
    Row("lambda", calls.by_value),
    Row("remote", calls.remote_to_here),
    Row("proxy", calls.proxy_method),
    Row("pause", conditions.after_a_pause),
    Row("threads", conditions.many_threads),
    Row("busy", partial(conditions.busy_worker, "a small call to a worker that trains", conditions.train), alone=True),
    Row("busy-python", partial(conditions.busy_worker, "the same while it loops in Python", conditions.loop_in_python)),
    Row("dict", partial(calls.echo, "200 x 16 KiB", 16 * KIB, 200), IMPLS, cuda=True),
    Row("1mib", partial(calls.echo, "1 MiB", MIB, 1), IMPLS, cuda=True),
    Row("64mib", partial(calls.echo, "64 MiB", 64 * MIB, 1), IMPLS, slow=("portal",), cuda=True),
    Row("callers2", load.many_callers, _WITH_PORTAL, world_size=3, alone=True),
    Row("callers8", load.many_callers, _WITH_PORTAL, world_size=9, alone=True),
    Row("callers32", load.many_callers, _WITH_PORTAL, world_size=33, alone=True, slow=IMPLS),
    _example("rl-step", "RL, a call a step, steps", "rl_agent", "step"),
    _example("rl-step8", "RL, 8 observers, a call a step, steps", "rl_agent", "step", callers=8),
    _example("rl-batched8", "RL, 8 observers, @rpc.batched, steps", "rl_agent", "batched", FARCALL, callers=8),
    _example("rl-futures8", "RL, 8 observers, async_execution, steps", "rl_agent", "futures", FARCALL, callers=8),
    _example("ps-async", "parameter server, async, steps", "param_server", "async", cuda=True),
    _example("ps-sync", "parameter server, sync, steps", "param_server", "sync", FARCALL, cuda=True),
    Row("memory", resources.peak_memory, _WITH_PORTAL, alone=True, slow=("portal",)),
    Row("train-memory", split_model.memory_growth, FARCALL, alone=True, slow=IMPLS),
    Row("idle", resources.idle_cpu, _WITH_PORTAL, alone=True, slow=IMPLS),
    Row("pending", load.pending_calls, alone=True, slow=IMPLS),
    Row("python-calls", counts.python_calls, ("torch", *FARCALL), alone=True, whole_job=True, slow=IMPLS),
    Row("system-calls", counts.system_calls, ("torch", *FARCALL), alone=True, slow=IMPLS),
    Row("references", load.live_references, alone=True, slow=IMPLS),
)

GROUPS = {
    "all": [row.name for row in ROWS if row.name not in ("train-memory", "system-calls")],  # Minutes; `perf`.
    "train-memory": ["train-memory"],
    "system-calls": ["system-calls"],
    "counts": ["python-calls", "system-calls"],
    "jobs": ["observation", "transitions", "state-dict", "rollout", "weights", "observers", "train"],
    "conditions": ["pause", "threads", "busy", "busy-python"],
    "classes": ["named-tuples", "gaps", "module"],
    "steps": ["step1", "step4"],
    "small": ["noop", "floats", "async", "wait", "lambda", "remote", "proxy"],
    "bulk": ["dict", "1mib", "64mib"],
    "callers": ["callers2", "callers8", "callers32"],
    "examples": ["rl-step", "rl-step8", "rl-batched8", "rl-futures8", "ps-async", "ps-sync"],
}
