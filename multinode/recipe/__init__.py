"""What only our two scripts need: the flags, the run folder and the plan. Importing it imports no torch."""

from multinode.recipe.flags.checks import refuse_pipeline
from multinode.recipe.launch import Launch, start

__all__ = ["Launch", "refuse_pipeline", "start"]
