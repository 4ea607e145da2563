import json
import textwrap

import pytest

START = """\
import numpy as np
import adaptrain as hvd
from adaptrain import _regrouping
from adaptrain._membership.worker import Worker
worker = json.loads(os.environ["_ADAPTRAIN_RENDEZVOUS"])["rank"]

def report(value):
    pathlib.Path(f"report{worker}").write_text(json.dumps(value))

def die():
    os.kill(os.getpid(), signal.SIGKILL)

def await_file(name):
    while not os.path.exists(name):
        time.sleep(0.01)

def before(owner, name, action):
    original = getattr(owner, name)
    setattr(owner, name, lambda *args, **kwargs: (action(), original(*args, **kwargs))[1])

def total(process_set=hvd.global_process_set):
    \"""Has a digit for each worker that has contributed.\"""
    return int(hvd.allreduce(np.int64(10**worker), op=hvd.Sum, process_set=process_set))
"""


@pytest.fixture
def run_job(adaptrun):
    def run(flags, source, status=0):
        """The reports by worker, and the standard error, of a job that ends with that status."""
        result = adaptrun.run(*flags.split(), *adaptrun.script(START + textwrap.dedent(source)))
        assert result.returncode == status, result.stderr
        files = adaptrun.folder.glob("report*")
        return {int(one.name[6:]): json.loads(one.read_text()) for one in files}, result.stderr

    return run
