"""Watching: notice a rank that has died or hangs, name it, and keep track of where the time goes."""
