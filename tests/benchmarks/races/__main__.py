"""Every race, by group. To add one, list a ``Race`` in a ``Group`` here or in a module beside this one."""

from r_compat.compare.running import main, restart_on_one_thread
from tests.benchmarks.races import (
    against_glmm,
    against_jags,
    against_nextstat,
    against_nlme,
    against_nlmixr2,
    against_pynlme,
    against_rxode2,
    against_saem,
)

GROUPS = [
    *against_nlme.GROUPS,
    *against_pynlme.GROUPS,
    *against_nextstat.GROUPS,
    against_rxode2.SIMULATE,
    *against_jags.GROUPS,
    against_nlmixr2.STARTUP,
    against_nlmixr2.FOCEI,
    *against_glmm.GROUPS,
    *against_saem.GROUPS,
]

if __name__ == "__main__":
    restart_on_one_thread()
    main(GROUPS, program="python -m tests.benchmarks.races")
