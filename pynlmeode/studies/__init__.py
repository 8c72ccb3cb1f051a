"""Studies built on fits: simulation, the bootstrap, predictive checks and sequential PKPD."""
