"""Sphinx's settings. Nothing here may reach the network or depend on the date."""

import towline

project = html_title = "towline"
release = towline.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "python_reference"]

myst_heading_anchors = 6
smartquotes = False  # Quotes and dashes in the prose are often those of a value or an option.
highlight_language = "text"
suppress_warnings = ["misc.highlighting_failure"]
add_module_names = False
toc_object_entries_show_parents = "hide"

autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    "undoc-members": True,
    "inherited-members": "BaseException,OSError,tuple",
}

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
