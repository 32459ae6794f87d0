"""`towline bench`. One process, the driver, chooses and times; the other answers."""
