"""`vllm serve`, with each process's CPU time booked to whoever spends it. `benchmarks.host` starts it.

Control passes between vLLM and us only at the methods that we override, the middleware and our own threads.
The clock is read at each such crossing, and the least that a crossing costs is taken off.
"""

import inspect
import mmap
import os
import sys
import threading
import types
from collections.abc import Callable, Generator, Iterator
from functools import wraps
from importlib import import_module
from time import thread_time_ns

LEDGER = "BENCHMARK_LEDGER"  # A file of counters, in nanoseconds: one for each owner.
OWNERS = ["front end", "scheduler", "runner", "audit and metrics", "watching files", "device"]
FRONT_END, SCHEDULER, RUNNER, RECORDS, WATCHING, DEVICE = range(len(OWNERS))
VLLM = -1  # It gets what is left of the processes' time.


class Ledger(threading.local):
    owner, since, toll = VLLM, 0, 0

    def __init__(self, counters: memoryview) -> None:
        self.counters = counters

    def switch(self, owner: int) -> int:
        now, before = thread_time_ns(), self.owner
        if before != VLLM:
            self.counters[before] += now - self.since - self.toll
        self.owner, self.since = owner, now
        return before

    def booked(self, function: Callable, owner: int) -> Callable:
        @wraps(function)
        def plain(*args: object, **kwargs: object) -> object:
            before = self.switch(owner)
            try:
                return function(*args, **kwargs)
            finally:
                self.switch(before)

        @wraps(function)
        async def awaited(*args: object, **kwargs: object) -> object:
            return await self._stepped(function(*args, **kwargs).__await__(), owner)

        return awaited if inspect.iscoroutinefunction(function) else plain

    @types.coroutine
    def _stepped(self, steps: Generator, owner: int) -> Generator:
        """Other tasks run while it waits, so only its own steps are booked."""
        resume, value = steps.send, None
        while True:
            before = self.switch(owner)
            try:
                waiting = resume(value)
            except StopIteration as end:
                return end.value
            finally:
                self.switch(before)
            try:
                resume, value = steps.send, (yield waiting)
            except BaseException as error:
                resume, value = steps.throw, error

    def book(self, holder: object, name: str, owner: int) -> None:
        found = inspect.getattr_static(holder, name)
        is_static = isinstance(found, staticmethod)
        booked = self.booked(found.__func__ if is_static else found, owner)
        setattr(holder, name, staticmethod(booked) if is_static else booked)


def least_toll() -> int:
    """What is booked for a call that does nothing."""
    ledger, found = Ledger(memoryview(bytearray(8)).cast("q")), []
    nothing = ledger.booked(lambda: None, 0)
    for _ in range(1000):
        ledger.counters[0] = 0
        nothing()
        found.append(ledger.counters[0])
    return min(found)


def _family(kind: type) -> Iterator[type]:
    yield kind
    for child in kind.__subclasses__():
        yield from _family(child)


def book_ours(ledger: Ledger) -> None:
    from vllm_probes.engine.frontend import admission, answer, origins, outputs
    from vllm_probes.engine.scheduler import routing
    from vllm_probes.engine.worker import output, runner
    from vllm_probes.server import audit, gate, metrics, middleware, reload

    import_module("vllm.v1.worker.gpu.async_utils")  # Defines the outputs that ours wraps, which are booked to vLLM.
    mixins = {
        FRONT_END: [
            origins.MarkingRenderer,
            admission.AdmittingProcessor,
            outputs.RoutingOutputProcessor,
            answer.Answer,
        ],
        SCHEDULER: [routing.RoutingScheduler],
        RUNNER: [runner.ProbeRunner, output.AsyncScoredOutput],
    }
    for owner, mixin in ((owner, mixin) for owner, own in mixins.items() for mixin in own):
        for name in [name for name, method in vars(mixin).items() if getattr(method, "__override__", False)]:
            ledger.book(mixin, name, owner)
            for stock in {*_family(mixin.__base__), *mixin.__mro__}:
                if stock.__module__.startswith("vllm.") and name in vars(stock):
                    ledger.book(stock, name, VLLM)
    ledger.book(routing, "_stock_update", VLLM)
    ledger.book(origins.Chat, "located", FRONT_END)
    ledger.book(gate.Gate, "send", FRONT_END)
    ledger.book(audit.AuditLog, "flush", RECORDS)
    ledger.book(metrics.Metrics, "keep_publishing", RECORDS)
    ledger.book(reload, "_state", WATCHING)

    class BookedMiddleware(middleware.ProbesMiddleware):
        def __init__(self, app: Callable, service: object) -> None:
            super().__init__(ledger.booked(app.__call__, VLLM), service)
            self.ours = ledger.booked(super().__call__, FRONT_END)

        async def __call__(self, scope: dict, receive: Callable, send: Callable) -> None:
            await self.ours(scope, ledger.booked(receive, VLLM), ledger.booked(send, VLLM))

    import_module("vllm_probes.server.service").ProbesMiddleware = BookedMiddleware


def book_device(ledger: Ledger) -> None:
    """On a CPU the host also does the device's work: the model's layers, and every Triton kernel."""
    from triton.runtime.interpreter import GridExecutor
    from vllm.v1.worker.gpu.model_runner import GPUModelRunner

    load_model = GPUModelRunner.load_model

    def load_booked_model(runner: GPUModelRunner, *args: object, **kwargs: object) -> None:
        load_model(runner, *args, **kwargs)
        runner.model.forward = ledger.booked(runner.model.forward, DEVICE)

    GPUModelRunner.load_model = load_booked_model
    ledger.book(GridExecutor, "__call__", DEVICE)


def main() -> None:
    from vllm_probes import portable

    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # So that the engine's process has the same clocks.
    on_cpu = portable.select_if_needed()
    Ledger.toll = least_toll()
    ledger = Ledger(memoryview(mmap.mmap(os.open(os.environ[LEDGER], os.O_RDWR), 0)).cast("q"))
    if on_cpu:
        import_module("vllm_probes.portable.worker")
        book_device(ledger)
    if "--worker-cls" in sys.argv:
        book_ours(ledger)
    import_module("vllm.entrypoints.cli.main").main()


if __name__ == "__main__":
    main()
