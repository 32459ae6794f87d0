"""Collectives between the processes of pools."""
