"""Every race, by group. To add one, list a ``Race`` in a ``Group`` here or in a module beside this one."""

from r_compat.compare import against_jags, against_nlme, against_nlmixr2, against_pynlme, against_rxode2

GROUPS = [
    against_nlme.CLOSED,
    against_nlme.ODE,
    against_nlme.STACKED,
    *against_pynlme.GROUPS,
    against_rxode2.SIMULATE,
    *against_jags.GROUPS,
    against_nlmixr2.STARTUP,
    against_nlmixr2.FOCEI,
]
