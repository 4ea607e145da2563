"""The names that the NumPy and PyTorch interfaces offer alike."""

from adaptrain._collectives import barrier as barrier
from adaptrain._collectives import join as join
from adaptrain._collectives import poll as poll
from adaptrain._collectives import synchronize as synchronize
from adaptrain._job_api import *  # noqa: F403
from adaptrain._objects import allgather_object as allgather_object
from adaptrain._objects import broadcast_object as broadcast_object
