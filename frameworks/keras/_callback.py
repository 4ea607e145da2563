"""The base of adaptrain's callbacks."""

from typing import Any

from adaptrain.keras._flavour import IS_KERAS_2, keras, keras_of


class Callback(keras.callbacks.Callback):  # type: ignore[misc]
    def set_model(self, model: Any) -> None:
        check_keras(model, f"{type(self).__name__} is a callback")
        super().set_model(model)


def check_keras(model: Any, subject: str) -> None:
    if keras_of(model) not in (keras, None):
        wanted = "Unset TF_USE_LEGACY_KERAS" if IS_KERAS_2 else "Set TF_USE_LEGACY_KERAS=1"
        raise RuntimeError(
            f"{subject} of Keras {keras.__version__}, but the model is of the other Keras. "
            f"{wanted} before the program starts."
        )
