"""The benchmarks of docs/speed.md. Without this file, a package that FairScale installs takes their name."""
