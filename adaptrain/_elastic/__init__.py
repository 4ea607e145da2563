"""Horovod's elastic interface, as far as it is the same for every framework."""

from adaptrain._elastic.retrying import run as run
from adaptrain._elastic.state import ObjectState as ObjectState
from adaptrain._elastic.state import State as State
