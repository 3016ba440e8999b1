"""A real tracker and real workers on loopback, each in a process of its own."""

import os
import re
import subprocess
import sys

from tests.cli.commands import as_json
from tests.emulation import wait_until


class Farm:
    def __init__(self, folder):
        self.folder, self.credentials, self._logs = folder, folder / "farm keys.pem", {}
        self.address = "127.0.0.1:0"
        self.start_tracker()

    @property
    def flags(self):
        return "--tracker", self.address, "--credentials", self.credentials

    def start(self, *words):
        log = self.folder / f"log{len(self._logs)}"
        environment = os.environ | {"TMPDIR": str(self.folder), "PYTHONPATH": os.pathsep.join(sys.path)}
        with log.open("w") as file:
            process = subprocess.Popen([sys.executable, *map(str, words)], stderr=file, stdout=file, env=environment)
        self._logs[process] = log
        return process

    def said(self, process, pattern):
        """Waits for it."""

        def found():
            has_ended, text = process.poll() is not None, self._logs[process].read_text()
            match = re.search(pattern, text, re.DOTALL)
            assert match or not has_ended, text
            return match

        return wait_until(found)

    def start_tracker(self):
        port = self.address.partition(":")[2]
        self.tracker = self.start("-m", "luthier", "tracker", "--port", port, "--credentials", self.credentials)
        self.address = self.said(self.tracker, r"listens at (\S+),")[1]

    def offer(self, key, device="local:threads=1"):
        return self.start("-m", "luthier", "serve", "--device", device, "--key", key, *self.flags)

    def serve(self, key, count=1, device="local:threads=1"):
        workers = [self.offer(key, device) for _ in range(count)]
        for worker in workers:
            self.said(worker, "serving")
        return workers

    def state(self, key):
        """Free and busy devices, and queued jobs."""
        found = [each for each in as_json("devices", *self.flags)["keys"] if each["key"] == key]
        return tuple(sum(each[name] for each in found) for name in ("free", "busy", "queued"))

    def close(self):
        for process in self._logs:
            process.kill()
            process.wait()
