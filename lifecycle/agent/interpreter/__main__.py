"""Run by path, with nothing installed: python3 lifecycle/agent/interpreter/__main__.py"""

import os
import sys

if __name__ == "__main__":
    _folder = os.path.dirname(os.path.abspath(__file__))
    _root = os.path.dirname(os.path.dirname(os.path.dirname(_folder)))
    sys.path[:] = [_root, *(path for path in sys.path if path != _folder)]

    if sys.argv[1:2] == ["--kernel"]:
        from lifecycle.agent.interpreter.kernel import main
    else:
        from lifecycle.agent.interpreter.server import main

    del sys.path[0]
    main(sys.argv[1:])
