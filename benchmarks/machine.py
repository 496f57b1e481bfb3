"""How fast the machine itself is while something is measured: a shared one can change a lot."""

import statistics
import threading
import time


class Gauge:
    """Twice a second, takes the CPU time of a fixed loop, which costs about 1% of a core."""

    def __init__(self):
        self._readings = []
        threading.Thread(target=self._read, daemon=True).start()

    def since(self, start):
        readings = [took for at, took in self._readings if at >= start]
        return f"loop {1e3 * statistics.mean(readings):.1f} ms" if readings else "loop unread"

    def _read(self):
        while True:
            start = time.thread_time()
            sorted(str(number * 7919 % 10007) for number in range(15_000))
            self._readings.append((time.monotonic(), time.thread_time() - start))
            time.sleep(0.5)
