"""A node in another process, which does what the test tells it, step by step."""

import types

import towline
from harness.process import Child


def _obey(parent, target, options):
    side = types.SimpleNamespace(node=towline.Node(**options), parent=parent)
    try:
        if target is not None:
            side.peer = side.node.connect(target).wait()
        parent.tell()
        while True:
            function, args = parent.hear()
            parent.tell(function(side, *args))
    finally:
        side.node.close(abort=True).wait()


class Remote(Child):
    """Each step is a `function(side, *args)`. `side` holds `node`, `parent`, `peer` (if there was a
    target to connect to) and whatever earlier steps have put there.
    """

    def __init__(self, target=None, *, env=None, fresh=False, prefix=(), host=None, **options):
        super().__init__(_obey, target, options, env=env, fresh=fresh, prefix=prefix, host=host)

    def run(self, function, *args):
        """Runs one step, and gives its result."""
        self.start(function, *args)
        return self.hear()

    def start(self, function, *args):
        """Starts one step. hear() gives its result."""
        self.tell((function, args))
