import sys

from towline._cli import main

sys.exit(main())
