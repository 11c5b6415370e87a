"""python -m multinode is the multinode command."""

from multinode.tools import main

main()
