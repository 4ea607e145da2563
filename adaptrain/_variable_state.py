"""What the elastic interfaces of TensorFlow and Keras share."""

import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar, cast

from adaptrain import _elastic, _runtime
from adaptrain._updates import drop_passes

Function = TypeVar("Function", bound=Callable[..., Any])


class Store(Protocol):
    """Some variables, and a copy of their values."""

    def save(self) -> None: ...
    def restore(self) -> None: ...
    def sync(self, source: int) -> None: ...
    def session(self) -> Any:
        """That of tf.compat.v1 which holds the variables, or None."""


class VariableState(_elastic.ObjectState):
    def __init__(self, store: Store, values: dict[str, Any]) -> None:
        super().__init__(**values)
        self._store = store
        store.save()

    def save(self) -> None:
        # First, since only these can be refused, and a commit must be of one moment.
        super().save()
        self._store.save()

    def restore(self) -> None:
        super().restore()
        self._store.restore()
        drop_passes(self._store.session())

    def sync(self) -> None:
        self._store.sync(self._source_rank)
        super().sync()


# The engine's session in which a function was last entered.
_latest_session: object = None


def run(func: Function, translate: Callable[[Exception], bool] | None = None) -> Function:
    if not callable(func):
        return _elastic.run(func)  # It says what is wrong.

    @functools.wraps(func)
    def in_phase(state: _elastic.State, *args: Any, **kwargs: Any) -> Any:
        global _latest_session
        # Ranks that have just met would otherwise reduce in different backward passes.
        if _latest_session is not _runtime.session():
            _latest_session = _runtime.session()
            drop_passes(state._store.session() if isinstance(state, VariableState) else None)
        return func(state, *args, **kwargs)

    return cast(Function, _elastic.run(in_phase, translate=translate))
