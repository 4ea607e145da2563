"""The order that makes a supervisor start its ranks."""

import functools
from collections.abc import Mapping, Sequence

from adaptrain.launch._job.supervisors import Supervisor
from adaptrain.launch._starter import Starter


def start_ranks(
    supervisors: Sequence[Supervisor], seats: Mapping[int, dict[str, str]], starter: Starter
) -> None:
    """``seats`` has the variables of each of their ranks."""
    variables_for = functools.cache(starter.variables_for_interface)
    proven = dict.fromkeys(address for one in supervisors for address in one.proven_addresses)

    def proven_address(supervisor: Supervisor) -> str | None:
        """An address of its host at which a connection between hosts has worked."""
        return next((one for one in proven if one in supervisor.greeting.addresses), None)

    # Where torch.distributed's ranks meet.
    store = {}
    if first := next((one for one in supervisors if 0 in one.greeting.ranks), None):
        together = all(one.greeting.network == first.greeting.network for one in supervisors)
        master = "127.0.0.1" if together else proven_address(first) or first.greeting.host
        store = {"MASTER_ADDR": master, "MASTER_PORT": str(first.greeting.spare_port)}
    for supervisor in supervisors:
        greeting, address = supervisor.greeting, proven_address(supervisor)
        defaults = store | (variables_for(greeting.addresses[address]) if address else {})
        supervisor.tell({"defaults": defaults, "seats": [seats[rank] for rank in greeting.ranks]})
