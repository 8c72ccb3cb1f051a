"""What the kernels are written in: vectors of lanes, structs of arrays, and cached compilation."""
