"""What stands around the picture in every form of a view: headline, titles and findings."""

from typing import Any

from markupsafe import Markup

from shardviz.display import markup, palette
from shardviz.display.legend import legend
from shardviz.display.marks import Block, Panel
from shardviz.text import counted

TEXT = (
    "font-family:var(--jp-ui-font-family,system-ui,sans-serif);font-size:13px;line-height:1.45;"
    "color:var(--jp-ui-font-color1,inherit);overflow-wrap:break-word"
)
MOST_FINDINGS = 8
LONGEST_MESSAGE = 2000
_BADGES = {
    "error": ("✕ error", palette.ALERT),
    "warning": ("▲ warning", palette.ORANGE),
    "info": ("● note", palette.BLUE),
}


def headline(report: Any) -> Markup:
    sentence = _clipped(report.headline)
    return markup.styled(
        "div",
        TEXT,
        markup.styled("div", "font-size:17px;font-weight:600;line-height:1.3", sentence),
        markup.styled("div", f"{markup.FAINT};font-size:12px;margin-top:2px", report.origin),
    )


def heading(block: Block) -> Markup:
    """A block's title, and a panel's legend."""
    title = markup.styled("span", "font-weight:600;margin-right:18px", block.title)
    keys = legend(block) if isinstance(block, Panel) else ""
    return (
        markup.styled("div", "margin-bottom:3px", title, " ", keys)
        if block.title or keys
        else Markup()
    )


def footnote(block: Block) -> Markup:
    style = f"{markup.FAINT};font-size:12px;margin-top:2px"
    return markup.styled("div", style, block.note) if block.note else Markup()


def findings(report: Any) -> Markup:
    rows = [_finding(finding) for finding in report.findings[:MOST_FINDINGS]]
    hidden = len(report.findings) - len(rows)
    if hidden:
        rows.append(markup.faint(f"{counted(hidden, 'more finding')} in report.findings."))
    return markup.join(rows, "")


def _finding(finding: Any) -> Markup:
    badge, colour = _BADGES[finding.severity]
    message = markup.styled("span", "white-space:pre-wrap", _clipped(finding.message))
    code = markup.faint(markup.code(f"[{finding.code}]"))
    style = (
        f"border-left:3px solid {colour};background:{palette.faded(colour, 0.08)};"
        "padding:5px 10px;margin-top:5px"
    )
    return markup.styled(
        "div", style, markup.join([markup.strong(badge), message, code], " \u2009")
    )


def _clipped(message: str) -> str:
    return message if len(message) <= LONGEST_MESSAGE else message[:LONGEST_MESSAGE] + "…"
