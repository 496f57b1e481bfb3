"""What a shell offers for the arguments that are not files."""

from contextlib import suppress

from ireefleet_jobs.base.errors import FleetError


def job_names(incomplete: str) -> list[str]:
    """The names and the ids of the latest jobs. With none, the shell offers files."""
    from ireefleet.client.fleet import Fleet

    with suppress(FleetError), Fleet() as fleet:
        jobs = fleet.jobs(200)
        # A shell may run what it is given here, and anybody can name a job on a server.
        names = (job.name for job in jobs if all(c.isalnum() or c in "._-/" for c in job.name))
        words = dict.fromkeys([*names, *(job.id for job in jobs if incomplete)])
        return [word for word in words if word.startswith(incomplete)]
    return []


def device_kinds(incomplete: str) -> list[str]:
    from ireefleet_jobs.iree.backends import BACKENDS

    return [kind for kind in BACKENDS if kind.startswith(incomplete)]
