import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile

import cloudpickle
import pytest

from support import nursery
from support.jobs import WORKER_ENVIRONMENT, Job


@pytest.fixture(scope="session")
def job():
    with Job("aab", dynamic_process_sets=1) as started:
        yield started


@pytest.fixture(scope="session")
def nursery_address():
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            [sys.executable, "-m", nursery.__name__, "serve", f"{folder}/socket"],
            stdout=subprocess.PIPE,
            env={**os.environ, **WORKER_ENVIRONMENT},
            start_new_session=True,
        ) as process,
    ):
        try:
            assert process.stdout.readline() == b"ready\n"
            yield f"{folder}/socket"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@pytest.fixture
def mortal_job(adaptrun, nursery_address):
    """Runs a function as a job of its own, in which exactly `deaths` ranks must be killed.

    Returns the survivors' results.
    """

    def run(flags, deaths, function, *arguments):
        folder = adaptrun.folder
        cloudpickle.register_pickle_by_value(sys.modules[function.__module__])
        (folder / "task").write_bytes(cloudpickle.dumps((function, arguments)))
        stand_in = [sys.executable, "-I", "-S", nursery.__file__, "stand-in", nursery_address]
        try:
            outcome = adaptrun.run(*flags.split(), *stand_in, str(folder))
        finally:
            for failure in sorted(folder.glob("failure.*"), key=os.path.getmtime):
                pytest.fail(f"{failure.name}:\n{failure.read_text()}", pytrace=False)
        assert outcome.returncode == 0, outcome.stderr
        assert len(list(folder.glob("death.*"))) == deaths, outcome.stderr
        return [pickle.loads(one.read_bytes()) for one in sorted(folder.glob("result.*"))]

    return run
