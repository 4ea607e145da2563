"""A flag of the launcher, which may set variables for the ranks."""

from collections.abc import Callable
from typing import Any

import click

from adaptrain.launch._flag_kinds import Kind

# horovodrun takes the start of a flag if no other starts like that. These starts are shared only
# with flags that Horovod lacks, so they keep their meaning.
_ABBREVIATIONS = {
    "--binding-args": ("--bi", "--bin", "--bind"),
    "--cache-capacity": ("--ca",),
    "--no-autotune": ("--no-a",),
    "--reset-limit": ("--r", "--re"),
}


def _spell(value: object) -> str:
    return str(int(value) if isinstance(value, bool) else value)


class Flag(click.Option):
    """Its value, put through ``spell``, goes into each variable that it ``sets``.

    ``outranks`` names the variables that would otherwise take precedence over those.
    """

    def __init__(
        self,
        declarations: str,
        kind: Kind | None = None,
        help: str = "",
        *,
        sets: str = "",
        outranks: str = "",
        spell: Callable[[Any], str] = _spell,
        **options: Any,
    ) -> None:
        options |= {"type": kind} if kind else {"is_flag": True}
        super().__init__(declarations.split(), help=help, hidden=not help, **options)
        self._sets, self._outranks, self._spell = sets.split(), outranks.split(), spell

    @property
    def spelling(self) -> str:
        return max(self.opts, key=len)

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        super().add_to_parser(parser, ctx)
        for whole in _ABBREVIATIONS.keys() & {*self.opts, *self.secondary_opts}:
            if ctx.command.name == "horovodrun":
                action = "store_const" if self.is_flag else "store"
                parser.add_option(
                    self, _ABBREVIATIONS[whole], self.name, action, const=whole in self.opts
                )

    def variables(self, value: object) -> dict[str, str]:
        # Emptied and not removed, since a rank also inherits what its own host has set.
        return dict.fromkeys(self._outranks, "") | dict.fromkeys(self._sets, self._spell(value))
