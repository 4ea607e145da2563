"""Every name of Horovod's TensorFlow and Keras modules is here, and no other framework."""

import importlib
import subprocess
import sys
from unittest import mock

import pytest

from support.contract import MODULES, TENSORFLOW_MODULES, assert_follows, assert_has_methods
from support.remote import hvd, hvd_keras, keras, tf


def check_names(modules):
    for module in modules:
        ours = importlib.import_module(module.replace("horovod", "adaptrain"))
        for name in MODULES[module]:
            assert_follows(module, name, "horovod.keras")
            assert getattr(importlib.import_module(module), name) is getattr(ours, name)
    return sum(len(MODULES[module]) for module in modules)


def test_all_names_have_horovods_parameters(tf_keras):
    assert set(tf_keras(check_names, TENSORFLOW_MODULES)) == {150}


def test_the_names_of_keras_are_there_on_pytorch(torch_job):
    modules = ["horovod.keras", "horovod.keras.callbacks", "horovod.keras.elastic"]

    assert set(torch_job(check_names, modules)) == {44}


def test_wrapped_tapes_and_optimizers_have_horovods_methods(tf_keras):
    def check():
        for module in TENSORFLOW_MODULES:
            for name, listed in MODULES[module].items():
                if "Distributed" not in name:
                    continue
                plain = keras.optimizers.SGD()
                if module == "horovod.tensorflow":
                    v1_optimizer = tf.compat.v1.train.AdamOptimizer()
                    plain = tf.GradientTape() if "Tape" in name else v1_optimizer
                wrapped = getattr(importlib.import_module(module), name)(plain)
                assert_has_methods(wrapped, listed, module)
        assert (
            hvd.keras.callbacks.MetricAverageCallback is hvd_keras.callbacks.MetricAverageCallback
        )
        assert hvd.keras.elastic.KerasState is hvd_keras.elastic.KerasState
        assert callable(hvd.elastic.run)

    tf_keras(check)


@pytest.mark.parametrize(
    ("name", "loaded"),
    [("job", "tensorflow"), ("keras2_job", "tensorflow"), ("torch_job", "torch")],
)
def test_the_adapters_import_only_the_backends_framework(request, name, loaded):
    assert request.getfixturevalue(name).frameworks == {loaded}


def test_the_pytorch_adapter_imports_neither_tensorflow_nor_keras():
    pytest.importorskip("torch", reason="needs PyTorch")
    source = "import sys, horovod.torch; sys.exit(bool({'tensorflow', 'keras'} & set(sys.modules)))"

    assert subprocess.run([sys.executable, "-c", source], timeout=60).returncode == 0


def test_another_backend_of_keras_is_refused(keras3):
    def refuse():
        with mock.patch.dict(sys.modules), mock.patch("keras.backend.backend", return_value="jax"):
            for name in [name for name in sys.modules if name.startswith("adaptrain.keras")]:
                del sys.modules[name]
            with pytest.raises(ImportError, match=r"jax backend\. Set KERAS_BACKEND=tensorflow or"):
                importlib.import_module("adaptrain.keras")

    keras3(refuse)
