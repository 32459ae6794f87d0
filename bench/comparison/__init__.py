"""The parts of compare.py: the rows, who runs them and where, and the report."""
