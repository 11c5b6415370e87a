"""Run a script that does not use multinode. Each rank is a monitor process, with the script as its child."""
