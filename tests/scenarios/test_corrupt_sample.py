from engine.records.spikes import Spike
from tests.support.processes import ROOT
from tests.support.watching import run_script

SCRIPT = ROOT / "scenarios/corrupt_sample.py"


def test_the_spike_names_the_corrupt_sample():
    run = run_script(SCRIPT, "--documents", "400", "--corrupt", "159", "--context", "12")
    assert run.findings == []
    assert [(spike.of, spike.samples) for spike in run.of(Spike)] == [("loss", [159])]
