"""`python -m shardviz`."""

from shardviz.cli import main

if __name__ == "__main__":
    main(prog_name="shardviz")
