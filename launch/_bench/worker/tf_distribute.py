"""``tf.distribute.MultiWorkerMirroredStrategy``, on its ring over gRPC."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence

import tensorflow as tf

from adaptrain.launch._bench.cases import MIB, Case
from adaptrain.launch._bench.contenders import Contender
from adaptrain.launch._bench.protocol import Address
from adaptrain.launch._bench.worker.interfaces import Backend, Workload
from adaptrain.launch._bench.worker.tape_training import (
    Loss,
    TapeTraining,
    describe_tensorflow,
    local_gradients,
    use_one_thread,
)


class MultiWorkerMirrored(Backend):
    _strategy: tf.distribute.MultiWorkerMirroredStrategy

    def __init__(self, rank: int, addresses: Sequence[Address]) -> None:
        self._rank, self._addresses = rank, addresses

    def start(self) -> None:
        use_one_thread()
        workers = [
            f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
            for host, port in self._addresses
        ]
        os.environ["TF_CONFIG"] = json.dumps(
            {"cluster": {"worker": workers}, "task": {"type": "worker", "index": self._rank}}
        )
        # gRPC would otherwise reach the other ranks through the machine's HTTP proxy.
        os.environ["no_grpc_proxy"] = ",".join(host for host, _ in self._addresses)  # noqa: SIM112
        self._strategy = tf.distribute.MultiWorkerMirroredStrategy()

    def describe(self) -> dict[str, object]:
        return {
            "version": tf.__version__,
            "replicas": self._strategy.num_replicas_in_sync,
            **describe_tensorflow(),
        }

    def workload(self, case: Case, contender: Contender) -> Workload:
        strategy, size = self._strategy, len(self._addresses)
        # 0, the default, puts all gradients in one pack.
        options = tf.distribute.experimental.CommunicationOptions(
            bytes_per_pack=int((contender.bucket_cap_mb or 0) * MIB)
        )

        def differentiate(loss: Loss, variables: list[tf.Variable]) -> list[tf.Tensor]:
            # A Sum of scaled losses spares the pass over the gradients that a Mean would make.
            own = strategy.run(lambda: local_gradients(lambda: loss() / size, variables))
            # ReplicaContext.all_reduce would hold every update back until the last pack is in.
            sums = strategy.extended.batch_reduce_to("SUM", [(one, one) for one in own], options)
            return [strategy.experimental_local_results(one)[0] for one in sums]

        return TapeTraining(case, self._rank, size, differentiate)

    def close(self) -> None:
        """A strategy lasts as long as its process."""
