"""Run a script that knows nothing of us. Each rank is a monitor, with the script as its child."""
