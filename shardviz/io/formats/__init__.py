"""One `Source` (in `source`) for each kind of input.

- `delimited` (CSV, TSV and edge lists, with `dialect`) and `json_lines` build on `text`.
- `parquet_arrow` reads Parquet and Arrow files.
- `arrays` reads columns in memory, .npy, .npz and .pt.
"""
