"""One module per library. Each runs as two processes, and spells out the same loops."""
