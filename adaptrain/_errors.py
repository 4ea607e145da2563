"""The exceptions that adaptrain defines."""


class HorovodInternalError(RuntimeError):
    """The job could not do what was asked: ranks disagreed, or one of them is gone."""

    __module__ = "adaptrain"


class Excluded(RuntimeError):
    """This process has no part in the job any more. Trying again cannot help."""


class HostsUpdatedInterrupt(RuntimeError):
    """The job's hosts have changed. With ``skip_sync``, the ranks' state is still in step."""

    def __init__(self, skip_sync: bool) -> None:
        super().__init__(skip_sync)
        self.skip_sync = skip_sync


class HorovodVersionMismatchError(ImportError):
    """For programs that catch it. adaptrain links to no framework, and so never raises it."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(name, version, installed_version, name=name)
        self.version = version
        self.installed_version = installed_version

    def __str__(self) -> str:
        return f"Found {self.name} {self.version}, but was built for {self.installed_version}."
