"""Keeps the layers ahead of whatever a program has put in front of its children's PYTHONPATH.

Python runs the first module of this name as it starts, so this runs the one that it hides. Python
ignores the error if there is none. The interpreter may lack towline, so this imports none of that.
"""

import os
import sys

_LAYERS = os.path.dirname(__file__)

sys.path.remove(_LAYERS)
sys.modules.pop(__name__, None)
try:
    __import__(__name__)
finally:
    sys.path.insert(0, _LAYERS)
