"""`shardviz doctor`: its `command` runs the `checks`, and gives a `checkup` report."""
