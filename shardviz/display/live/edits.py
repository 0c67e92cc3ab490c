"""What follows from a change to a control: a new scene, and the entries that were refused."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardviz.display.drawing.scene import Scene
from shardviz.display.records.view import Control, Entry
from shardviz.errors import InputError
from shardviz.text import listed


@dataclass(frozen=True)
class RefusedEntry:
    """Text that stays in its entry, to be tried again with later changes."""

    control: Control
    text: str
    error: str
    message: str  # what is shown beside it


Refused = Mapping[str, RefusedEntry]  # by the control's name


def edited(scene: Scene, refused: Refused, control: Control, value: Any) -> tuple[Scene, Refused]:
    """An entry that cannot be applied joins `refused`; any other control raises."""
    refused = {name: one for name, one in refused.items() if name != control.name}
    if control.reruns:
        return _rerun(scene, refused, control, value)
    chosen = scene.choose(control.name, value)
    if not isinstance(control, Entry):
        return _with_look_ups(chosen, refused)
    if error := _error_of(chosen):
        return scene, {**refused, control.name: RefusedEntry(control, value, error, error)}
    return chosen, refused


def _rerun(scene: Scene, refused: Refused, control: Control, value: Any) -> tuple[Scene, Refused]:
    """Two edits may only be valid together, but one bad entry must not block the others."""
    failures: list[tuple[tuple[str, ...], str]] = []
    for names in _companions(refused):
        try:
            new = scene.rerun({**{name: refused[name].text for name in names}, control.name: value})
        except InputError as error:
            failures.append((names, str(error)))
            continue
        return _with_look_ups(new, {name: refused[name] for name in refused if name not in names})
    known = {one.error for one in refused.values()}
    names, why = next((one for one in failures if one[1] not in known), failures[-1])
    if not isinstance(control, Entry):
        raise InputError(failures[-1][1])
    labels = listed(refused[name].control.label for name in names)
    message = f"Together with {labels}: {why}" if names else why
    waiting = f"Not applied yet; see {control.label}."
    earlier = {name: replace(refused[name], message=waiting) for name in names}
    return scene, {**refused, **earlier, control.name: RefusedEntry(control, value, why, message)}


def _companions(refused: Refused) -> Iterator[tuple[str, ...]]:
    """The refused edits to try with a new one: all, all but one, and none."""
    names = tuple(name for name, one in refused.items() if one.control.reruns)
    but_one = (names[:at] + names[at + 1 :] for at in range(len(names)))
    return iter(dict.fromkeys([names, *but_one, ()]))


def _with_look_ups(scene: Scene, refused: Refused) -> tuple[Scene, Refused]:
    """After another change, a good look-up may find nothing, and a refused one may succeed."""
    entries = [one for one in scene.controls if isinstance(one, Entry) and not one.reruns]
    texts = {one.name: scene.state[one.name] for one in entries}
    texts |= {name: one.text for name, one in refused.items() if name in texts}
    kept = {name: one for name, one in refused.items() if one.control.reruns}
    whole = scene.with_chosen(texts)
    if not _error_of(whole):
        return whole, kept
    scene = scene.with_chosen({one.name: one.value for one in entries})
    for entry in entries:
        text = texts[entry.name]
        if text == entry.value:
            continue
        if error := _error_of(tried := scene.with_chosen({entry.name: text})):
            kept[entry.name] = RefusedEntry(entry, text, error, error)
        else:
            scene = tried
    return scene, kept


def _error_of(scene: Scene) -> str:
    try:
        scene.blocks  # noqa: B018
    except InputError as error:
        return str(error)
    return ""
