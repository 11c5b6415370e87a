"""Restart the ranks after a failure, requeue before the time limit, and keep a copy of the job's code."""
