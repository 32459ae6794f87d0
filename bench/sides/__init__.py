"""One package per area, one module per library. Each runs once a rank, and has the same loops."""
