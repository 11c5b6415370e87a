"""Going on: start the ranks again after a failure, requeue before the time limit, and keep their code."""
