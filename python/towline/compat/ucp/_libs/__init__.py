"""UCX-Py's low-level interface. Programs import these modules, despite the underscore."""
