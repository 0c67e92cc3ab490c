"""What ranks must have in common before their splits can agree."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from shardviz.errors import InputError
from shardviz.splits.model.rule import SplitRule
from shardviz.text import name_ranks


def _sides(values: Sequence[Any]) -> str:
    """Who holds what, if ranks hold different things. None takes no side."""
    ranks = defaultdict(list)
    for rank, value in enumerate(values):
        if value is not None:
            ranks[value].append(rank)
    sides = [f"{value} on {name_ranks(holders)}" for value, holders in ranks.items()]
    return "; ".join(sides[:4]) if len(sides) > 1 else ""


def terms(rule: SplitRule) -> str:
    """A rule in words that are equal on ranks whose rules are."""
    own = ", own hash" if rule.hash else ""
    return f"(method={rule.method!r}, val={rule.val}, test={rule.test}, seed={rule.seed}{own})"


def require_same_options(options: Sequence[str]) -> None:
    if sides := _sides(options):
        raise InputError(f"The ranks disagree: {sides}. Pass the same options on every rank.")


def agreed_form(forms: Sequence[str | None], node_type: str, *, exact: bool) -> str:
    """The form of a type's ids, from each rank's. If `exact`, int32 does not pass for int64."""
    present = set(forms) - {None}
    fussy = {"string", "int32"} if exact else {"string"}
    if len(present) > 1 and present & fussy:
        raise InputError(
            f"The ranks disagree on the dtype of the {node_type} ids: {_sides(forms)}. An id would "
            "hash differently on each and leak between splits. Convert them to one dtype."
        )
    return next(
        (form for form in ("string", "uint64", "int64", "int32") if form in present), "int64"
    )


def common_form(first: str | None, second: str, node_type: str) -> str:
    """The form that holds ids of both forms, within one rank."""
    if first not in (None, second) and "string" in (first, second):
        raise InputError(
            f"Some {node_type} ids are strings and others are integers, so one node could have two "
            "ids. Convert them to one dtype (for files, with sv.File's ids='text'), or give the "
            "two kinds of node types of their own."
        )
    return agreed_form([first, second], node_type, exact=False)
