"""NM-TRAN's abbreviated code, translated to a ``Model``. Nothing is executed: the code is followed on symbols.

A reading order:

1. ``abbreviations`` applies ``$ABBREVIATED``, and ``syntax`` parses each block into statements.
2. ``variables`` follows the statements in order, and leaves each variable as one expression in the ``leaves``.
3. ``compartments`` and ``kinetics`` add what PREDPP does. ``program`` puts the blocks together, with
   NONMEM's own variables from ``reserved``.
4. ``usage`` finds the records on which each part of the program matters, and ``inheritance`` the values that one
   individual leaves to the next.
5. ``residual``, ``effects``, ``pairing`` and ``shares`` turn EPS, ETA, THETA and ``$MIX`` into a model's parameters.
6. ``naming`` cuts the expressions into named equations again, and ``translation`` builds the model.
7. ``tables`` computes any variable on every record.
"""
