"""The bootstrap: replicate data sets, their fits, and the tables of a study."""
