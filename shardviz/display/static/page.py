"""Views as one HTML file that needs no network and no kernel."""

import json
from collections.abc import Sequence
from typing import Any

import jinja2
from markupsafe import Markup

from shardviz.display.drawing import captions
from shardviz.display.drawing.scene import RANK_PAGE, Scene, for_browser, rank_page, tab_titles
from shardviz.display.records.marks import Block
from shardviz.display.web.assets import asset, canvas_script, plotly_script

MOST_RANKS = 64
BUDGET = 12_000_000  # characters of pictures, beside plotly.js


class _Pool:
    """Stores each distinct part once: most of a picture is the same for every rank."""

    def __init__(self) -> None:
        self.places: dict[str, int] = {}
        self.size = 0

    def add(self, part: Any) -> int:
        text = json.dumps(part, separators=(",", ":"))
        if text not in self.places:
            self.places[text] = len(self.places)
            self.size += len(text)
        return self.places[text]

    def add_blocks(self, blocks: Sequence[Block]) -> list[int]:
        parts = [for_browser(block) for block in blocks]
        for part in parts:
            if "data" in part:
                part["data"] = [self.add(trace) for trace in part["data"]]
        return [self.add(part) for part in parts]


def offline_page(reports: Sequence[Any], *, tabbed: bool = False) -> str:
    scenes = [Scene.of(report) for report in reports]
    world = max(1, *(scene.view.ranks for scene in scenes))
    pool, pictures = _Pool(), {}
    for rank in _ranks_to_keep(scenes, world):
        tabs = [scene.at_rank(rank).blocks for scene in scenes]
        if tabbed:
            tabs.append(rank_page(scenes, rank))
        pictures[rank] = [pool.add_blocks(blocks) for blocks in tabs]
        if pool.size > BUDGET:
            break
    data = f'{{"pictures":{json.dumps(pictures)},"pool":[{",".join(pool.places)}]}}'
    template = jinja2.Template(asset("page.html"), autoescape=True)
    return template.render(
        title="shardviz" if tabbed else reports[0].headline,
        tabs=[*tab_titles(scenes), RANK_PAGE] if tabbed else [],
        headlines=[captions.headline(report) for report in reports],
        ranks=sorted(pictures) if any(scene.view.ranks for scene in scenes) else [],
        world=world,
        style=Markup(asset("canvas.css")),
        data=Markup(data.replace("<", "\\u003c")),  # so that no name can close the script element
        plotly=Markup(plotly_script()),
        script=Markup(canvas_script() + asset("page.js")),
    )


def _ranks_to_keep(scenes: Sequence[Scene], world: int) -> list[int]:
    """Every rank of a small world; of a large one, the notable ranks and an even spread."""
    notable = [rank for scene in scenes for rank in scene.view.notable_ranks()[:8]]
    spread = [*range(0, world, -(-world // (MOST_RANKS // 2))), *range(min(world, MOST_RANKS))]
    return list(dict.fromkeys([0, *map(int, notable), world - 1, *spread]))[:MOST_RANKS]
