"""Stand-ins for modules that only a job's ranks import, each with its own Keras."""

import pkgutil


class _Remote:
    def __init__(self, name):
        self._name = name

    def __reduce__(self):
        return pkgutil.resolve_name, (self._name,)


tf = _Remote("tensorflow")
hvd = _Remote("horovod.tensorflow")
hvd_keras = _Remote("horovod.keras")
keras = _Remote("adaptrain.keras._flavour:keras")
