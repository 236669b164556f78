"""How a job runs: on a GPU, or emulated on a CPU."""
