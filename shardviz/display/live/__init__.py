"""The live view: a `board` has a `pane` for each report, with `field`s above a `canvas`."""
