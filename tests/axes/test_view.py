"""The views from the kernel's side, and saved reports."""

import json
import re

import pytest

import shardviz as sv
from shardviz.display import Boxes
from shardviz.display.drawing.scene import Scene
from tests.axes.cases import MATMUL, TRIMMING
from tests.references import require

HOSTILE = "<img src=x onerror=alert(1)> $x$ %{y} 数据"


@pytest.fixture
def show():
    boards = []

    def shown(report):
        boards.append(report.widget())
        return boards[-1], boards[-1]._panes[0].fields

    yield shown
    for board in boards:
        board.close()


def drawn(board):
    """The text of the picture, without its tags."""
    blocks = json.loads(board._panes[0].canvas.blocks)
    return re.sub(r"<[^>]*>", "", json.dumps(blocks, ensure_ascii=False))


def reports():
    small = sv.axes.resolve(**{**MATMUL, "mesh": {"x": 2, "y": 2}})
    move = sv.axes.reshard_plan((8, 6, 4), ("x", "y"), (None, None, "x"), mesh="x=2, y=2")
    return [small, move, sv.axes.tiles((9, 4), ("x",), mesh="x=4"), small.run()]


def test_editing_a_sharding_and_the_mesh(show):
    board, fields = show(sv.axes.resolve(**MATMUL))
    fields["operand 1"].input.value = "P('y')"
    assert str(board.reports[0].operands[0]) == '[{"x"}, {"y"}]'
    assert fields["operand 1"].input.value == "P('y', None)"
    fields["mesh"].input.value = "x=2, y=2"
    assert board.reports[0].moved_bytes == 2 * 8 * 16 * 4 and board._selector.input.max == 3


def test_a_bad_entry_keeps_the_picture_until_the_rest_fits(show):
    board, fields = show(sv.axes.reshard_plan((8,), ("x",), None, mesh="x=4"))
    good = drawn(board)
    fields["mesh"].input.value = "data=2"
    assert drawn(board) == good and "In source: Unknown mesh axis" in fields["mesh"].message.value
    fields["source"].input.value = '[{"data"}]'
    assert board.reports[0].moved_bytes == 32 and not fields["mesh"].message.value


def test_an_edit_keeps_dtensors_way_of_cutting(show):
    shard = require("torch.distributed.tensor").Shard
    board, fields = show(sv.axes.tiles((10,), [shard(0), shard(0)], mesh="x=2, y=2"))
    fields["mesh"].input.value = "x=2, y=4"
    assert board.reports[0].tiles["elements"].tolist() == [2, 2, 1, 0] * 2
    assert fields["sharding"].input.value == "[Shard(0), Shard(0)]"
    fields["sharding"].input.value = "[Replicate(), Shard(0)]"
    assert board.reports[0].tiles["elements"].tolist() == [3, 3, 3, 1] * 2
    fields["sharding"].input.value = '[{"y":(1)2}]'
    assert board.reports[0].tiles["elements"].tolist() == [5] * 8


def test_strategy_step_tensor_and_dims(show):
    board, fields = show(sv.axes.resolve(**TRIMMING))
    assert "Candidates in step 1" in drawn(board) and "trimmed" in drawn(board)
    fields["step"].input.value = 2
    assert "Candidates in step 2" in drawn(board) and "Decided by: gain" in drawn(board)
    fields["tensor"].input.value = "operand 0"
    assert "Operand 0 before" in drawn(board) and "dim 2" not in drawn(board)
    fields["across"].input.value = 2
    assert "dim 2, whole" in drawn(board) and "Drawn at index 0 of dim 1" in drawn(board)
    fields["down"].input.value = 2
    assert fields["across"].input.value == 1
    fields["strategy"].input.value = "erase"
    assert board.reports[0].headline.startswith("This op runs 4 ways")


def test_what_a_rank_keeps_drops_and_receives():
    plan = sv.axes.reshard_plan((8, 8), ("x", None), (None, "x"), mesh="x=4")
    before, after, *_ = Scene.of(plan).at_rank(1).blocks

    def rectangles(panel):
        named = [mark for mark in panel.marks if isinstance(mark, Boxes) and mark.name]
        return {m.name: list(zip(m.x0, m.x1, m.y0, m.y1, strict=True)) for m in named}

    assert rectangles(before) == {"keeps": [(2, 4, 2, 4)], "drops": [(0, 2, 2, 4), (4, 8, 2, 4)]}
    assert rectangles(after) == {"keeps": [(2, 4, 2, 4)], "receives": [(2, 4, 0, 2), (2, 4, 4, 8)]}
    assert after.note == "Rank 1 keeps 16 B and receives 48 B."
    assert list(after.marks[-1].pick.values) == [0, 1, 2, 3]


@pytest.mark.parametrize("shape", [(), (0,), (5,), (4, 0, 3), (4, 4, 4, 4, 4)])
@pytest.mark.parametrize("ranks", [1, 8])
def test_any_ndim_is_drawn(shape, ranks):
    last = (*[None] * len(shape), "x")[1:]
    for report in (
        sv.axes.tiles(shape, last, mesh={"x": ranks}),
        sv.axes.reshard_plan(shape, last, last[::-1], mesh={"x": ranks}),
    ):
        assert report._repr_html_() and report.figure(rank=ranks - 1).data


def test_large_worlds_and_hostile_names(tmp_path):
    mesh, wide = {HOSTILE: 64, "y": 64}, sv.axes.elementwise(*[(256, 256, *[1] * 12)] * 20)
    given = [(HOSTILE, "y"), ("y", HOSTILE)] * 10
    plan = sv.axes.resolve(wide, mesh=mesh, operands=given, results=given[:1])
    held = sv.axes.tiles((256, 256), given[0], mesh=mesh)
    for report, left_out in ((plan, "9 more tensors not shown"), (held, "4,032 more tiles")):
        card = report._repr_html_()
        assert len(card.encode()) < 200_000 and left_out in card
        assert "<img src=x" not in card and "too large" not in card
        assert "among 4,096 tiles" in json.dumps([b.note for b in Scene.of(report).blocks])


def test_every_kind_is_saved_and_shown_again(tmp_path, show):
    for report in reports():
        loaded = sv.load(report.save(tmp_path / "report"))
        assert repr(loaded) == repr(report) and loaded.to_json() == report.to_json()
        assert drawn(show(loaded)[0]) == drawn(show(report)[0])
        assert not report.compare(loaded).summary.empty
        with pytest.raises(sv.InputError, match="cannot be run again"):
            loaded.rerun()


def test_a_loaded_plan_keeps_its_steps_and_its_device_order(tmp_path):
    mesh = sv.axes.Mesh(TRIMMING["mesh"], device_ids=range(63, 31, -1))
    plan = sv.axes.resolve(**{**TRIMMING, "mesh": mesh})
    loaded = sv.load(plan.save(tmp_path / "plan"))
    assert (loaded.steps, loaded.operands) == (plan.steps, plan.operands)
    assert loaded.traffic.equals(plan.traffic)


def test_the_dashboards_page_for_a_rank(tmp_path):
    page = sv.dashboard(*reports()).to_html(tmp_path / "page.html").read_text()
    for words in ("Rank 3 is at", "Rank 3 holds [9:9, 0:4]", "Rank 3 sent"):
        assert words in page
