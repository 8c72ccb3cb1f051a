"""The engine: numba kernels that know no model, and call one through its address."""
