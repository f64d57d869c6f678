"""`Pool`."""

from __future__ import annotations

import concurrent.futures
import threading
import weakref
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from farcall.rpc import hooks, job, timing
from farcall.rpc.api import get_worker_info
from farcall.rpc.calling import Worker, rpc_sync
from farcall.rpc.errors import ClosedError, RpcError, WorkerLostError
from farcall.rpc.options import Seconds
from farcall.rpc.serving.steps import deadline_after, to_count
from farcall.rpc.worker_info import WorkerInfo, check_name

from .lives import is_loss_of
from .ordered_map import OrderedMap, TaskQueue
from .tasks import PoolTask, SubmittedTask

T = TypeVar("T")


class Pool(concurrent.futures.Executor):
    """A `concurrent.futures.Executor` whose tasks run on workers. Each task goes to the next worker that has room.

    A worker that joins or is restarted gets tasks too. If none is left and none is about to be restarted, the tasks
    fail with `WorkerLostError`. A task has no timeout, and gradients do not flow through it.

    Args:
        workers: The workers to use. By default, all but this one.
        per_worker: How many tasks each worker runs at once.
        retries: How often a task is run again after its worker died with it. One that was not sent always moves on.
    """

    # Each worker has `per_worker` threads here, which take tasks from one queue and make synchronous calls. That costs
    # half as much as a callback for each reply would.

    def __init__(self, workers: Iterable[Worker] | None = None, *, per_worker: int = 1, retries: int = 0) -> None:
        if isinstance(workers, str | int | WorkerInfo):
            raise TypeError(f"`workers` is a list, such as ['a', 'b'], not {workers!r}. By default it is all others.")
        self._per_worker = to_count(per_worker, "`per_worker` is a number of tasks from 1, not {!r}.", least=1)
        self._retries = to_count(retries, "`retries` is a number from 0, not {!r}.", least=0)
        self._takes_any = workers is None
        self._me = get_worker_info().name
        self._names = dict.fromkeys(map(_name_of, workers or ()))
        if not (self._takes_any or self._names):
            raise ValueError("`workers` is empty. Name some, or leave it out for all the others.")
        self.lock = threading.RLock()
        self._work_or_end = threading.Condition(self.lock)
        self._tasks: deque[PoolTask] = deque()
        self._threads: Counter[str] = Counter()  # By worker.
        self._idle_threads = 0
        self._lacks_threads = True  # Whether some worker may have fewer than `per_worker`.
        self._is_polling = False  # Whether it is waiting for a restart.
        self._is_shut_down = False
        self._is_cancelled = False
        self._has_job_ended = False
        self._finite_maps: list[OrderedMap] = []  # Those that may have input left.
        self._ended = hooks.Signal("the pool's tasks")
        hooks.state(_Pools).add(self)
        self._live_workers()

    def submit(self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> concurrent.futures.Future[T]:
        """Queue `fn(*args, **kwargs)`, with a copy of the arguments as they are now."""
        self._check_open()
        task = SubmittedTask(fn, args, kwargs, self._tasks)
        self._add(task)
        return task.future

    def map(
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: Seconds | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """The results of `fn` for each item, in order.

        The input is read only as fast as the workers need it, so it may be an endless generator. A generator is read
        only while you iterate over the results. A list, or any input with a length, is finished by `shutdown` too,
        unless that is called from a signal's handler which has interrupted the reading.
        `buffersize` limits the results that wait behind a slow one, by default to 1,024 for each running task.
        `timeout` is for all of them. `chunksize` has no effect.
        """
        self._check_open()
        deadline = deadline_after(timeout)
        room = self._per_worker * max(len(self._live_workers()), 1)
        queue = TaskQueue(self._add, self._tasks.__len__, lambda: self._is_cancelled, room)
        mapping = OrderedMap(queue, fn, zip(*iterables, strict=False), buffersize)
        if any(map(_has_length, iterables)):
            self._keep_unfinished(mapping)
        return mapping.results(deadline)

    @hooks.locked
    def _keep_unfinished(self, *new: OrderedMap) -> None:
        self._finite_maps = [each for each in (*self._finite_maps, *new) if each.has_input() and not self._is_cancelled]

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more tasks, and by default wait for those that were submitted. The workers stay in the job."""
        self._is_cancelled |= cancel_futures
        self._close()
        if cancel_futures:
            self._cancel_queued()
        if wait:
            self._review()  # Ctrl-C may have left a queued task with no thread.
            for mapping in self._finite_maps:
                mapping.read_the_rest()
            self._keep_unfinished()
            self._ended.wait_until(self._has_ended)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Waits for the tasks, except that Ctrl-C cancels those that are queued, and waits for none."""
        try:
            if error is None or isinstance(error, Exception):
                self.shutdown()
                return
        except BaseException:
            self.shutdown(wait=False, cancel_futures=True)
            raise
        self.shutdown(wait=False, cancel_futures=True)

    @hooks.locked
    def _has_ended(self) -> bool:
        return not self._tasks and not self._threads.total()

    @hooks.locked
    def _close(self) -> None:
        self._is_shut_down = True
        self._work_or_end.notify_all()

    def _check_open(self) -> None:
        if self._is_shut_down:
            raise ClosedError("This pool has been shut down, or its job has ended. Make a new one.")

    def _add(self, task: PoolTask) -> None:
        """A map that is still being iterated may add tasks after the pool's shutdown."""
        self._queue(task)
        if self._is_cancelled:
            self._cancel_queued()
        if self._lacks_threads:
            self._review()

    @hooks.locked
    def _queue(self, task: PoolTask) -> None:
        self._tasks.append(task)
        if self._idle_threads:
            self._work_or_end.notify()

    def _cancel_queued(self) -> None:
        for task in self._take_all():
            task.cancel()

    def _take_all(self) -> list[PoolTask]:
        return list(iter(self._take_one, None))

    def _take_one(self) -> PoolTask | None:
        try:
            return self._tasks.popleft()
        except IndexError:
            return None

    @hooks.locked
    def _live_workers(self) -> list[str]:
        live = [each.name for each in job.workers()]
        if self._takes_any:
            self._names.update(dict.fromkeys(name for name in live if name != self._me))
        return [name for name in live if name in self._names]

    def _review(self) -> None:
        """Give the live workers their threads, or fail the tasks if there is none to wait for."""
        error: RuntimeError | None
        try:
            error = self._start_threads()
        except RuntimeError as failure:  # The job has ended, or the system has refused a thread.
            error = None if self._threads.total() else failure
        if error is not None:
            for task in self._take_all():
                if task.begin():
                    task.end(None, task.losses[-1] if task.losses else error)  # It may be what has killed them.
        self._ended.notify()

    @hooks.locked
    def _start_threads(self) -> RpcError | None:
        self._lacks_threads = True
        if not self._tasks:
            return None
        if self._has_job_ended:
            return ClosedError("This task has not run, since the job has ended. Use the pool's results before that.")
        live = self._live_workers()
        for count in range(self._per_worker):  # In this order, so that the first tasks go to different workers.
            for name in [each for each in live if self._threads[each] <= count]:
                threading.Thread(target=self._work, args=(name,), name="farcall-pool-feeder", daemon=True).start()
                self._threads[name] += 1
        self._lacks_threads = not live
        return None if live else self._wait_for_restart()

    def _wait_for_restart(self) -> RpcError | None:
        if not any(hooks.will_return(name) for name in self._names):
            return self._no_worker_error()
        if not self._is_polling:
            self._is_polling = True
            hooks.call_later(timing.RETURN_POLL, self._poll)
        return None

    def _poll(self) -> None:
        self._is_polling = False
        self._review()

    def _no_worker_error(self) -> WorkerLostError:
        names = ", ".join(map(repr, self._names)) or "this job has no other worker"
        advice = "Start one and call rpc.wait_for_worker, or allow more restarts with max_restarts."
        error = WorkerLostError(
            f"The pool has no live worker ({names}), and none is about to be restarted. {advice}",
            worker=WorkerInfo(next(iter(self._names), self._me), -1),
        )
        error.was_sent = False
        return error

    def _work(self, name: str) -> None:
        try:
            while self._run_next(name):
                pass
        except RpcError:  # The job has ended.
            pass
        finally:
            with self.lock:
                self._threads[name] -= 1
                self._work_or_end.notify()  # It may have been woken for a task that it did not take.
            self._review()

    def _run_next(self, name: str) -> bool:
        incarnation = hooks.incarnation(name)
        if incarnation is None or self._has_job_ended:
            return False
        task = self._take_one()
        if task is None:
            return self._wait_for_work()
        if task.begin():
            self._run(task, name, incarnation)
        return True

    def _wait_for_work(self) -> bool:
        with self.lock:
            self._idle_threads += 1
            self._work_or_end.wait_for(lambda: self._tasks or self._is_shut_down, timing.IDLE_THREAD)
            self._idle_threads -= 1
            return bool(self._tasks)

    def _run(self, task: PoolTask, name: str, incarnation: int) -> None:
        try:
            fn, args, kwargs = task.call.take()
            result = rpc_sync(name, fn, args, kwargs, 0)
        except Exception as error:
            if self._is_to_be_repeated(task, error, name, incarnation):
                self._put_back(task)
            else:
                task.end(None, error)
        else:
            task.end(result, None)

    def _is_to_be_repeated(self, task: PoolTask, error: Exception, name: str, incarnation: int) -> bool:
        try:
            is_lost = is_loss_of(error, name, incarnation)
        except RpcError:  # The job has ended.
            return False
        if is_lost and getattr(error, "was_sent", True):
            task.losses += (error,)
        return is_lost and len(task.losses) <= self._retries

    @hooks.locked
    def _put_back(self, task: PoolTask) -> None:
        self._tasks.appendleft(task)
        self._work_or_end.notify()

    def _end_with_job(self) -> None:
        self._has_job_ended = True
        self._close()
        self._review()


def _has_length(iterable: Any) -> bool:
    """A `DataLoader` or a progress bar has `__len__` even over an endless source, and then raises in it."""
    try:
        len(iterable)
    except Exception as error:
        if hooks.is_interruption(error):
            raise
        return False
    return True


def _name_of(worker: Worker) -> str:
    """In an elastic job a name may be that of a worker that has yet to join."""
    if isinstance(worker, str) and hooks.is_elastic():
        check_name(worker)
        return worker
    if worker is None:
        raise TypeError("A worker is given as a name, a rank or a WorkerInfo, not None.")
    return get_worker_info(worker).name


class _Pools:
    """Tells the pools of one worker about joins, and about the end of the job."""

    def __init__(self) -> None:
        self._pools: list[weakref.ref[Pool]] = []
        self.lock = threading.RLock()
        job.on_worker_joined(self._review_all)

    @hooks.locked
    def add(self, pool: Pool) -> None:
        self._pools = [*(each for each in self._pools if each() is not None), weakref.ref(pool)]

    def _alive(self) -> list[Pool]:
        return [pool for pool in (each() for each in self._pools) if pool is not None]

    def _review_all(self, _: WorkerInfo) -> None:
        for pool in self._alive():
            pool._review()

    def close(self) -> None:
        for pool in self._alive():
            pool._end_with_job()
