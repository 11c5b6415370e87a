"""Detect a rank that has died or hangs, name that rank, and record where the job's time goes."""
