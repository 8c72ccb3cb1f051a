"""NM-TRAN's abbreviated code, translated to a ``Model``. Nothing is executed: the code is followed on symbols.

A reading order:

1. ``abbreviations`` applies ``$ABBREVIATED``, and ``syntax`` parses each block into statements.
2. ``variables`` follows the statements in order, and leaves each variable as one expression in the ``leaves``.
3. ``predpp`` adds what PREDPP does, with ``compartments``, ``kinetics`` and ``events``. ``program`` puts the blocks
   together, with NONMEM's own variables from ``reserved``, and meanings for the ``unassigned`` ones.
4. ``usage`` finds the records on which each part of the program matters, and ``inheritance`` the values that one
   individual leaves to the next.
5. ``residual`` (with ``error_models`` and ``censoring``), ``effects``, ``pairing`` and ``shares`` turn EPS, ETA, THETA
   and ``$MIX`` into a model's parameters.
6. ``naming`` cuts the expressions into named equations again, and ``translation`` builds the model, with notes on
   its ``differences`` from NONMEM.
7. ``tables`` computes any variable on every record.
"""
