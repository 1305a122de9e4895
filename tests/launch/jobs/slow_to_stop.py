"""Takes a moment over SIGTERM, as a job that saves does. Its worker is its own to stop."""

import signal
import subprocess
import sys
import time
from pathlib import Path

heard = []
signal.signal(signal.SIGTERM, lambda *_: heard.append(True))
worker = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
print(flush=True)
while not heard:
    time.sleep(0.01)
time.sleep(0.5)
Path(sys.argv[1]).write_text(f"the worker's status: {worker.poll()}")
worker.communicate()
