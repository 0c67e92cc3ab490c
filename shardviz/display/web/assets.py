"""The scripts and styles that browsers are sent."""

from importlib.resources import files

from shardviz.display import palette


def asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def canvas_script() -> str:
    """The script that draws blocks, told which colours stand for the theme's."""
    colours = f'const INK = "{palette.INK}", PAPER = "{palette.PAPER}";\n'
    return colours + asset("labels.js") + asset("canvas.js")


def plotly_script() -> str:
    """plotly.js, from the installed plotly package: nothing is fetched from the network."""
    return files("plotly").joinpath("package_data", "plotly.min.js").read_text(encoding="utf-8")
