"""Which version of each model answers the calls that name none."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Mapping

from convserve_models.bundle.promotion import change_of_classes, default_version
from convserve_server.repository import Repository
from convserve_server.repository.places import Key

log = logging.getLogger(__name__)


def choose_defaults(
    loaded: Iterable[Key], promoted: Mapping[str, int], before: Repository
) -> tuple[dict[str, int], list[str]]:
    """The defaults, and any problems. While a promoted version is missing, the default stays."""
    by_name, defaults, problems = defaultdict[str, list[int]](list), {}, []
    for name, version in loaded:
        by_name[name].append(version)
    for name, versions in by_name.items():
        wanted, current = promoted.get(name), before.defaults.get(name)
        defaults[name] = default_version(versions, wanted)
        if wanted is not None and wanted not in versions:
            if current and current.version in versions:
                defaults[name] = current.version
            if wanted:
                problems.append(f"Version {wanted} of {name} is promoted, but is not loaded.")
    return defaults, problems


def log_changes(old: Repository, new: Repository) -> None:
    for name, model in new.defaults.items():
        if (before := old.defaults.get(name, model)) is model:
            continue
        fields = {"event": "default", "model": name, "version": model.version}
        log.info("Version %d is now the default of %s.", model.version, name, extra=fields)
        if change := change_of_classes(before.labels, model.labels):
            log.warning(
                "Version %d of %s changes the classes: %s.",
                model.version,
                name,
                change,
                extra=fields,
            )
