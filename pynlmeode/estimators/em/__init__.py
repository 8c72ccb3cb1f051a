"""Exact maximum likelihood: ``"imp"`` and ``"saem"``.

``importance`` maximises the importance-sampled likelihood from a point near its optimum. ``search`` gets there by a
conditional fit for ``"imp"``, and by ``saem`` for that method.
"""
