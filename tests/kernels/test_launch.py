from pathlib import Path

import pytest


@pytest.fixture(scope="module")
def launches(run_without_interpreter):
    return run_without_interpreter(Path(__file__).with_name("launch_recorder.py"))


def test_the_driver_gets_the_kernel_stream_and_arguments_that_tritons_launcher_gives_it(launches):
    assert {launch["phase"] for launch in launches} == {"first", "again", "compiled ahead", "other device"}
    assert [launch for launch in launches if not launch["is_same"]] == []


@pytest.mark.parametrize("phase", ["again", "compiled ahead"])
def test_a_known_kernel_skips_tritons_launcher(launches, phase):
    assert {launch["is_direct"] for launch in launches if launch["phase"] == phase} == {True}
