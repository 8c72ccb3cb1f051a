"""A quick part of the public NONMEM runs. ``python -m tests.benchmarks.corpus`` compares them all."""

import pytest

from pynlmeode.interface.nonmem.verification import verify
from tests.conftest import require
from tests.reference.nonmem import CORPUS

RUNS = {
    "acop10_map_prior": "a prior on THETAs",
    "babel_wang2007": "a local optimum with no variation between individuals",
    "bauer_402": "ADVAN3, and tables with a FORMAT",
    "bauer_mix_foce": "$MIX",
    "darwin_ex3_urine": "FO, and the output compartment",
    "ferx_tte_gompertz": "a likelihood",
    "ferx_warf_m3": "F_FLAG",
    "nlmixr_bolus1_ss": "steady states",
    "nm2rx_theo_named": "labels, and a block",
    "pharmpy_pheno": "the sandwich",
    "pharmpy_pheno_frem": "FREM",
    "psn_pheno_sdcorr": "SD and CORRELATION",
    "xpose_run001": "a lag, and a start whose typical curve is far from the data",
    "zetsu_date": "dates",
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_agrees_at_nonmems_estimates_and_from_its_initial_values(name):
    require(CORPUS.is_dir(), "../shared/nonmem")
    found = verify(CORPUS / name / "run.mod", progress=False)
    assert found.agrees, "\n".join(map(str, found.checks))
    agreeing = {check.subject for check in found.checks if check.agrees}
    assert {"objective from the initial values", "estimates"} <= agreeing
