"""The launcher's process. The caller may have threads, so it cannot fork one as adaptrun does."""

import json
import os
import pickle
import signal
import sys

from adaptrain.launch._job import launch
from adaptrain.launch._processes import end_with_parent

if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    caller, plan, finishers = pickle.load(sys.stdin.buffer)
    end_with_parent()
    if os.getppid() == caller:
        launch(plan, lambda workers: os.write(finishers, json.dumps(workers).encode()))
