import sys

from torch_miconv.cli import main

sys.exit(main())
