"""Other libraries' interfaces, on towline.

`towline compat -- CMD` runs a program so that `import starway` gives `towline.compat.starway`, and
likewise for each package here. Outside that command, those names are left to the real libraries.
"""
