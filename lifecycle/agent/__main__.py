"""Run by path, with nothing installed: python3 -I -S lifecycle/agent/__main__.py --guest"""

import os
import sys

if __name__ == "__main__":
    _folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [os.path.dirname(os.path.dirname(_folder)), *(path for path in sys.path if path != _folder)]

    from lifecycle.agent.main import main

    main(sys.argv[1:])
