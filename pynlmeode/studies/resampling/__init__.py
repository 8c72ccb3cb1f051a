"""The bootstrap: replicate data sets, their fits on workers, checkpoints, and the tables of a study."""
