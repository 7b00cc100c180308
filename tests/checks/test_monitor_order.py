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
    kinds, declared = Monitor.__subclasses__(), _monitor_classes(Reporter())
    concrete = {each for kind in kinds for each in kind.__subclasses__() or [kind] if each.facts}
    assert concrete <= set(declared)
    assert len(declared) == len(set(declared))
