"""`python -m tidegate`, which is the `tidegate` command."""

import sys

from tidegate._cli import main

if __name__ == "__main__":
    sys.exit(main())
