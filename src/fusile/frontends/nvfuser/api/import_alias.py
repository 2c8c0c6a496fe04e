"""Makes `import nvfuser_direct` give Fusile, in this process."""

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

from fusile.errors import FusileError
from fusile.frontends.nvfuser.api import public
from fusile.frontends.nvfuser.api.namespaces import Ops, Sched

NAME = "nvfuser_direct"


class Version(str):
    """A `Version` is a string that compares by its numbers, and ignores what follows a plus sign."""

    def _against(self, other: object) -> int:
        """Return -1, 0 or 1, as this version is lower than, equal to or higher than the other."""
        ours, theirs = ([int(n) for n in str(v).partition("+")[0].split(".") if n.isdigit()] for v in (self, other))
        return (ours > theirs) - (ours < theirs)

    def __eq__(self, other: object) -> bool:
        return self._against(other) == 0

    def __ne__(self, other: object) -> bool:
        return self._against(other) != 0

    def __lt__(self, other: object) -> bool:
        return self._against(other) < 0

    def __le__(self, other: object) -> bool:
        return self._against(other) <= 0

    def __gt__(self, other: object) -> bool:
        return self._against(other) > 0

    def __ge__(self, other: object) -> bool:
        return self._against(other) >= 0

    __hash__ = str.__hash__


VERSION = Version("0.2.36+fusile")  # the release of nvFuser whose API this is


def install() -> None:
    if (present := sys.modules.get(NAME)) is not None:
        if getattr(present, "FusionDefinition", None) is public.FusionDefinition:
            return
        raise FusileError(f"{NAME} has been imported already; call install_as_nvfuser() before anything imports it")
    module = ModuleType(NAME, "Fusile, under nvFuser's name.")
    members = {name: getattr(public, name) for name in public.__all__}
    versions = ModuleType(f"{NAME}.nvfuser_direct_version")
    vars(versions).update(Version=Version, NvfuserVersion=Version, __version__=VERSION)
    members.update(ops=Ops(), schedule=Sched(), nvfuser_direct_version=versions)
    vars(module).update(members, version=lambda: VERSION, __version__=VERSION)
    module.__spec__, module.__path__ = ModuleSpec(NAME, None, is_package=True), []
    sys.modules[NAME] = module
    sys.modules.update({f"{NAME}.{name}": x for name, x in members.items() if isinstance(x, ModuleType)})
