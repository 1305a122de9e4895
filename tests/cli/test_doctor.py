"""`vramgov doctor`"""

import json
import re

import pytest

from launch.test_hold import call, holding
from vramgov._cli.doctor import features
from vramgov._cli.main import main


@pytest.mark.whole_gpu
def test_the_features_of_a_card_work(gpu):
    names = [name for name in features.NAMES if name != "compact"]
    done = call("doctor", *names, "--device", "cuda", "--json", env=gpu.environ())
    found = json.loads(done.stdout)
    assert [(finding["feature"], finding["works"]) for finding in found["features"]] == [
        (name, True) for name in names
    ], found
    assert done.returncode == 0 and found["driver_cuda"] and found["devices"][0]["name"] == "gpu0"


def test_what_the_driver_lacks_is_found_by_trying(make_gpu):
    env = make_gpu(lacks=["virtual_memory"]).environ()
    done = call("doctor", "Limit", "reserve", "--device", "0", env=env)
    assert done.returncode == 1 and re.search(r"yes +cuda:0 +limit", done.stdout)
    assert re.search(r"NO +cuda:0 +reserve .*no virtual memory management", done.stdout)


def test_a_crash_fails_one_trial_and_not_the_rest(monkeypatch):
    def dies_at_spill(*words):
        names = words[3 : words.index("spill") if "spill" in words else None]
        lines = (json.dumps({"feature": name, "works": True, "detail": ""}) for name in names)
        return "\n".join(lines), "", "died" if "spill" in words else None

    monkeypatch.setattr(features, "_python", dies_at_spill)
    found = features.try_all(["limit", "spill", "reserve"], ["cpu"])
    assert [finding.works for finding in found] == [True, False, True]


@pytest.mark.whole_gpu
def test_it_leaves_a_hold_alone(gpu):
    with holding("1G", env=gpu.environ()) as holder:
        done = call("doctor", "run", "--device", "cuda", env=gpu.environ())
        assert re.search(r"N/A +cuda:0 +run", done.stdout) and holder.poll() is None


def test_an_unknown_feature_is_named(capsys):
    assert main(["doctor", "spil"]) == 2
    assert '"spil"' in capsys.readouterr().err
