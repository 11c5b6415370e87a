"""Job start-up: find each process's rank, meet the other ranks, and choose a GPU and a network interface."""
