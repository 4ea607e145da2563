"""Each job lasts for all tests, since importing TensorFlow takes seconds."""

import importlib.util
import sys

import pytest

from support.jobs import Job

QUIET = ("TF_CPP_MIN_LOG_LEVEL=2", "TF_NUM_INTRAOP_THREADS=1")


def frameworks_after_import():
    import horovod.keras as hvd

    from adaptrain.keras._flavour import keras

    hvd.DistributedOptimizer(keras.optimizers.SGD())
    return {"tensorflow", "torch"} & sys.modules.keys()


def start(hosts, needs, *variables):
    for module in needs:
        if importlib.util.find_spec(module) is None:
            pytest.skip(f"needs {module}")
    with Job(hosts, prefix=("env", *QUIET, *variables), dynamic_process_sets=1) as started:
        # Before any test, since Keras itself imports whatever is installed for some purposes.
        started.frameworks = started(frameworks_after_import)[0]
        yield started


@pytest.fixture(scope="session")
def job():
    yield from start("aab", ["tensorflow"], "KERAS_BACKEND=tensorflow", "TF_USE_LEGACY_KERAS=0")


@pytest.fixture(scope="session")
def keras2_job():
    yield from start("ab", ["tensorflow", "tf_keras"], "TF_USE_LEGACY_KERAS=1")


@pytest.fixture(scope="session")
def torch_job():
    yield from start("ab", ["keras", "torch"], "KERAS_BACKEND=torch", "TF_USE_LEGACY_KERAS=0")


@pytest.fixture(params=["job", "keras2_job", "torch_job"])
def any_keras(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["job", "torch_job"])
def keras3(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["job", "keras2_job"])
def tf_keras(request):
    return request.getfixturevalue(request.param)
