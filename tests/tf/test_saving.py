"""Saving a model with a distributed optimizer, and loading it with and without adaptrain."""

import json
import tempfile
import zipfile

import pytest

from support.keras_training import check
from support.remote import hvd_keras as hvd
from support.remote import keras


def make_optimizer(kind):
    if kind == "plain":
        return keras.optimizers.Adam(0.05)
    if kind == "scaled":
        return keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam(0.05))

    @keras.utils.register_keras_serializable("tests")
    class Own(keras.optimizers.Adam):
        pass

    return Own(0.05)


@pytest.mark.parametrize("kind", ["plain", "scaled", "registered"])
def test_training_resumes_as_in_one_process(any_keras, kind):
    def scenario(run):
        model, plain = run.model(), make_optimizer(kind)
        run.fit(model, run.wrap(hvd.DistributedOptimizer, plain), 2)
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := f"{folder}/model.keras")
            with zipfile.ZipFile(path) as saved:
                config = saved.read("config.json").decode()
            undistributed = keras.models.load_model(path)
            model = hvd.load_model(path) if run.distributed else undistributed
        assert "adaptrain" not in config
        assert type(undistributed.optimizer) is type(plain)
        assert json.loads(config)["compile_config"]["optimizer"]["class_name"].endswith(
            type(plain).__name__
        )
        run.fit(model, None, 3)
        inner = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        return [*model.get_weights(), inner.iterations.numpy()]

    assert check(any_keras, scenario, 1e-5)[-1] == 5


@pytest.mark.parametrize("name", ["model.h5", "saved_model"])
def test_the_older_formats_of_keras_2(keras2_job, name):
    def scenario(run):
        model = run.model()
        run.fit(model, run.wrap(hvd.DistributedOptimizer, keras.optimizers.legacy.Adam(0.05)), 2)
        with tempfile.TemporaryDirectory() as folder:
            model.save(path := f"{folder}/{name}")
            model = (hvd if run.distributed else keras.models).load_model(path)
            run.fit(model, None, 3)
        return model.get_weights()

    check(keras2_job, scenario, 1e-5)


def test_the_wrapper_keeps_the_name_and_config_and_leaves_the_original_alone(any_keras):
    def compare():
        schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
        plain = keras.optimizers.RMSprop(schedule, momentum=0.5)
        first, second = (hvd.DistributedOptimizer(plain) for _ in range(2))
        assert isinstance(first, type(plain))
        assert (type(first).__name__, first.get_config()) == ("RMSprop", plain.get_config())
        assert len({id(one.iterations) for one in (plain, first, second)}) == 3
        assert not hasattr(plain, "register_local_var")
        assert len(first.variables()) == len(plain.variables)
        first.from_config(first.get_config()).register_local_var(plain.iterations)

    any_keras(compare)
