"""The multinode command for a forked rank, which takes only flags. $COMMAND has the words before them."""

import os
import sys

from multinode.tools import main

sys.argv[1:1] = os.environ["COMMAND"].split()
main()
