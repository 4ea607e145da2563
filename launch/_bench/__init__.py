"""``adaptrun bench``: adaptrain beside Open MPI, Gloo, DDP and ``tf.distribute``.

The command's own process is the *conductor*. It starts a *job* of worker processes for each group
of contenders that can share one, and tells one job at a time to run a *round*. Workers that are
not in a round sleep on their socket to the conductor, so the rounds of different jobs interleave.
"""

from adaptrain.launch._bench.command import bench

__all__ = ["bench"]
