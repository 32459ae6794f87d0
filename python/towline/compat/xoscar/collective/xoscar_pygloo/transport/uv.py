"""Empty, as it is in xoscar on Linux."""
