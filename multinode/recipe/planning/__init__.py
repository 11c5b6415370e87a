"""Deciding how a job trains, from its flags, its ranks and its model. plan.py is the way in."""
