from importlib import import_module
from pathlib import Path

from trainguard import checks
from trainguard.checks.monitor import Monitor
from trainguard.core.catalogue import families
from trainguard.engine.reporter import Reporter
from trainguard.runtime.monitor_set import _monitor_classes


def test_every_family_and_monitor_has_a_declared_place():
    root = Path(checks.__file__).parent
    for path in root.glob("*/monitors/*.py"):
        import_module(f"trainguard.checks.{path.parent.parent.name}.monitors.{path.stem}")
    assert sorted(checks.FAMILIES) == sorted(families())
    concrete = {kind for kind in Monitor.__subclasses__() if kind.facts}
    assert concrete <= set(_monitor_classes(Reporter()))
    assert len(_monitor_classes(Reporter())) == len(set(_monitor_classes(Reporter())))
