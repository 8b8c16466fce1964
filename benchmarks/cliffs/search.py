"""Workers that take seeds from one queue, compile side by side, and take turns to measure."""

import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack
from queue import SimpleQueue

from benchmarks.cliffs import trials
from benchmarks.cliffs.formulas import draw
from benchmarks.pool import ENVIRONMENT, Worker


def records(seeds, device, scale, worker_count, threads, limit, earlier=()):
    """Yield each seed's record when it is done. `earlier` holds records whose peers' times still stand."""
    known = {(each["seed"], each["formula"]): each for each in earlier if "peer_milliseconds" in each}
    workers = [Worker(device, scale, ENVIRONMENT) for _ in range(min(worker_count, len(seeds)))]
    idle, turn = SimpleQueue(), threading.Lock()
    for worker in workers:
        idle.put(worker)

    def tried(seed, worker):
        record = {"seed": seed, "formula": draw(seed, device.type, scale).description}
        peer = known.get((seed, record["formula"]))
        worker.wait_until_idle()
        record |= worker.run(trials.first_result, seed, threads, limit)
        if "failure" in record:
            return record
        if not peer:
            worker.run(trials.compile_peer, seed, threads, 2 * limit)
        with turn:
            record |= worker.run(trials.judge, seed, threads, limit)
            if "failure" in record:
                return record
            with alone(worker):
                record |= worker.run(trials.time_ours, seed, threads, limit)
            if not peer and "peer" in (peer := worker.run(trials.choose_peer, seed, threads, limit)):
                with alone(worker):
                    peer |= worker.run(trials.time_peer, (seed, peer["peer"]), threads, limit)
        return record | {key: value for key, value in peer.items() if key.startswith("peer")}

    def alone(worker):
        """With one thread on a CPU, the times are the process's own."""
        stack = ExitStack()
        for other in workers if device.type != "cpu" or threads > 1 else ():
            if other is not worker:
                stack.enter_context(other.paused())
        return stack

    def on_a_worker(seed):
        worker = idle.get()
        try:
            return tried(seed, worker)
        finally:
            idle.put(worker)

    pool = ThreadPoolExecutor(len(workers))
    try:
        for done in as_completed([pool.submit(on_a_worker, seed) for seed in seeds]):
            yield done.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.stop()
