"""`python -m elaunch`."""

import sys

from elaunch.cli.main import main

sys.exit(main())
