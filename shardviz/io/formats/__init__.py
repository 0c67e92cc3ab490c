"""One `Source` for each kind of input. `detection` picks a file's by its first bytes."""
