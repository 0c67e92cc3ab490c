"""Records as plotly's JSON, HTML and SVG, for the live and the static forms alike."""
