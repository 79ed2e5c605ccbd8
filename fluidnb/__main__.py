"""`python -m fluidnb`, for where the `fluidnb` command is not on the PATH."""

import sys

from fluidnb.cli import main

sys.exit(main())
