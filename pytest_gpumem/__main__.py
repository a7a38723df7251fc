import sys

from pytest_gpumem.cli import main

sys.exit(main())
